"""`finetune demo` packs, trains and evaluates at a small scale, with the same commands that a user would type."""

import os
import shlex
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune import cli
from finetune.cli.schema import Parser
from finetune.config.flags import count, flag
from finetune.support.console import say
from finetune.support.errors import RunError, UserError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT_STORIES = 4
CLAIMS = 6  # Each story has this many claims.


@dataclass(frozen=True, kw_only=True)
class Options:
    output_dir: Path = flag("where everything goes", Path("runs/demo"), read=Path)
    model: str = flag("the model to fine-tune", MODEL)
    steps: int = flag("optimizer steps, of one story each", 24, read=count)


def _bf16_is_fast() -> bool:
    """Return whether the GPU has native bf16 or, with no GPU, whether the CPU multiplies faster in bf16 than fp32."""
    import torch

    def seconds(dtype: torch.dtype) -> float:
        matrix = torch.ones(384, 384, dtype=dtype)
        times = []
        for _ in range(4):
            started = time.perf_counter()
            matrix @ matrix.T, matrix.T @ matrix, matrix @ matrix
            times.append(time.perf_counter() - started)
        return min(times)

    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return seconds(torch.bfloat16) < seconds(torch.float32)


def _command(*words: Any) -> None:
    """Show a `finetune` command, and run it in this process."""
    argv = [str(word) for word in words]
    say(f"\n$ finetune {shlex.join(argv)}")
    if cli.main(argv):
        raise RunError(f"The demo stopped at `finetune {argv[0]}`. `finetune doctor` checks the installation.")


def _settings(model: str, shards: Path, run: Path, ranks: int, bf16: bool) -> dict[str, Any]:
    """Return the demo's recipe. Each step takes the claims of one story."""
    return {
        "model_name_or_path": model,
        "tokenized_mds_train": str(shards),
        "output_dir": str(run),
        "tokenized_mds_validation": str(shards / "validation"),
        "global_batch_size": CLAIMS,
        "prefix_group_size": CLAIMS,
        "learning_rate": 3e-4,
        "adam_beta2": 0.95,
        "warmup_steps": 2,
        "min_lr_ratio": 0.1,
        "seq_parallel_size": ranks,
        "fsdp": "shard_grad_op",
        "bf16": bf16,
        "save_steps": 0,
    }


def _show_results(results: Path, held_out: Path) -> None:
    """Print one held-out example, the loss and the accuracy, before and after training."""
    from finetune.support.files import read_json, read_lines

    shown_line = 1
    summary = read_json(results / "summary.json")
    messages = read_lines(held_out)[shown_line]["messages"]
    say(f"\nA held-out example:\n{messages[0]['content']}\n")
    for label, name in (("Before:", "base_predictions"), ("After:", "predictions")):
        reply = read_lines(results / f"{name}.jsonl")[shown_line]["reply"]
        say(f"{label:<8}{reply!r}")
    before = summary["base_model"]
    after = summary["model"]
    say(f"\nHeld-out loss:     {before['loss']:.2f} before, {after['loss']:.2f} after")
    say(
        f"Held-out accuracy: {before['accuracy']:.0%} before, {after['accuracy']:.0%} after, on "
        f"{after['examples']} claims"
    )


def main(argv: list[str]) -> None:
    more = "Writes stories with checkable claims, packs them, trains, and evaluates the result."
    options = Parser("demo", Options, more).parse(argv)
    import torch

    from finetune.cluster.launch import train_command
    from finetune.config.files import dump_recipe
    from finetune.data.stories import make_stories
    from finetune.support.files import write_lines, write_text

    started = time.time()
    folder = options.output_dir
    stories = folder / "stories.jsonl"
    shards = folder / "shards"
    run = folder / "run"
    recipe = folder / "demo.yaml"
    if folder.exists() and not stories.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} holds other files. Give --output_dir a new folder.")
    total = options.steps + HELD_OUT_STORIES
    write_lines(stories, make_stories(total))
    say(f"Wrote {total} stories with {CLAIMS} claims each to {stories}")
    _command(
        "pack", stories, "--tokenizer", options.model, "--max_length", 256, "--output_dir", shards,
        "--validation_fraction", round(HELD_OUT_STORIES / total, 3), "--overwrite",
    )  # fmt: skip

    ranks = torch.cuda.device_count() or 2
    bf16 = _bf16_is_fast()
    write_text(recipe, dump_recipe(_settings(options.model, shards, run, ranks, bf16)))
    say(f"\n$ torchrun --nproc-per-node {ranks} -m finetune train --recipe {recipe}")
    training = subprocess.run(train_command(recipe, ranks), env={"OMP_NUM_THREADS": "1", **os.environ})
    if training.returncode:
        raise RunError("The demo stopped in training. `finetune doctor` checks the installation.")

    held_out = shards / "validation.jsonl"
    eval_flags = ["--data", held_out, "--base_model", options.model, "--max_new_tokens", 24]
    _command("eval", run, *eval_flags, "--dtype", "bfloat16" if bf16 else "float32")
    _command("report", run, "--html", folder / "report.html")

    _show_results(run / "eval" / "validation", held_out)
    say(f"That took {time.time() - started:.0f} s. The report is {folder / 'report.html'}")
