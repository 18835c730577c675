"""finetune demo: the main job in small, by the same commands that a user would type."""

import os
import shlex
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune import cli
from finetune.cli.flags import count
from finetune.cli.schema import Parser, flag
from finetune.support.console import say
from finetune.support.errors import RunError, UserError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT_STORIES, CLAIMS = 4, 6


@dataclass(frozen=True, kw_only=True)
class Options:
    output_dir: Path = flag("where everything goes", Path("runs/demo"), read=Path)
    model: str = flag("the model to fine-tune", MODEL)
    steps: int = flag("optimizer steps, of one story each", 24, read=count)


def _bf16_is_fast() -> bool:
    import torch

    def seconds(dtype: torch.dtype) -> float:
        x, times = torch.ones(384, 384, dtype=dtype), []
        for _ in range(4):
            started = time.perf_counter()
            x @ x.T, x.T @ x, x @ x
            times.append(time.perf_counter() - started)
        return min(times)

    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return seconds(torch.bfloat16) < seconds(torch.float32)


def _command(*words: Any) -> None:
    argv = [str(word) for word in words]
    say(f"\n$ finetune {shlex.join(argv)}")
    if cli.main(argv):
        raise RunError(f"The demo stopped at `finetune {argv[0]}`. `finetune doctor` checks the installation.")


def main(argv: list[str]) -> None:
    more = "Writes stories with checkable claims, packs them, trains, and evaluates the result."
    options = Parser("demo", Options, more).parse(argv)
    import torch

    from finetune.cluster.launch import train_command
    from finetune.config.files import dump_recipe
    from finetune.data.stories import make_stories
    from finetune.support.files import read_json, read_lines, write_lines, write_text

    folder, started = options.output_dir, time.time()
    stories, shards, run, recipe = (folder / name for name in ("stories.jsonl", "shards", "run", "demo.yaml"))
    if folder.exists() and not stories.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} holds other files. Give --output_dir a new folder.")
    total = options.steps + HELD_OUT_STORIES
    write_lines(stories, make_stories(total))
    say(f"Wrote {total} stories with {CLAIMS} claims each to {stories}")
    _command(
        "pack", stories, "--tokenizer", options.model, "--max_length", 256, "--output_dir", shards,
        "--validation_fraction", round(HELD_OUT_STORIES / total, 3), "--overwrite",
    )  # fmt: skip

    ranks, bf16 = torch.cuda.device_count() or 2, _bf16_is_fast()
    settings = {
        "model_name_or_path": options.model, "tokenized_mds_train": str(shards), "output_dir": str(run),
        "tokenized_mds_validation": str(shards / "validation"), "global_batch_size": CLAIMS,
        "prefix_group_size": CLAIMS,
        "learning_rate": 3e-4, "adam_beta2": 0.95, "warmup_steps": 2, "min_lr_ratio": 0.1, "seq_parallel_size": ranks,
        "fsdp": "shard_grad_op", "bf16": bf16, "save_steps": 0,
    }  # fmt: skip
    write_text(recipe, dump_recipe(settings))
    say(f"\n$ torchrun --nproc-per-node {ranks} -m finetune train --recipe {recipe}")
    if subprocess.run(train_command(recipe, ranks), env={"OMP_NUM_THREADS": "1", **os.environ}).returncode:
        raise RunError("The demo stopped in training. `finetune doctor` checks the installation.")

    held_out = ["--data", shards / "validation.jsonl", "--base_model", options.model, "--max_new_tokens", 24]
    _command("eval", run, *held_out, "--dtype", "bfloat16" if bf16 else "float32")
    _command("report", run, "--html", folder / "report.html")

    results = run / "eval" / "validation"
    summary, sample = read_json(results / "summary.json"), read_lines(shards / "validation.jsonl")[1]["messages"]
    say(f"\nA held-out example:\n{sample[0]['content']}\n")
    for when, name in (("Before", "base_predictions"), ("After", "predictions")):
        say(f"{when + ':':<8}{read_lines(results / f'{name}.jsonl')[1]['reply']!r}")
    before, after = summary["base_model"], summary["model"]
    say(f"\nHeld-out loss:     {before['loss']:.2f} before, {after['loss']:.2f} after")
    say(
        f"Held-out accuracy: {before['accuracy']:.0%} before, {after['accuracy']:.0%} after, on "
        f"{after['examples']} claims"
    )
    say(f"That took {time.time() - started:.0f} s. The report is {folder / 'report.html'}")
