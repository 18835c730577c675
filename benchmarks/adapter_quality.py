"""Do LoRA and activated LoRA learn as well as full fine-tuning? A small trial from a real pretrained model.

The task is the demo's: judge a claim about a short story. The marker is the header of the answer, so both the story
and the claim lie before it. Each method takes the best of three learning rates on one set of held-out stories, and is
judged on another: after the same examples, and after as many steps as fit into the time of full fine-tuning.
"""

import argparse
import contextlib
import io
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from common import hardware

from finetune import Trainer, cli, load_recipe
from finetune.data.stories import make_stories
from finetune.support.files import write_lines

CLAIMS = 6  # about each story, which is one step
LORA = {"lora_r": 16}
METHODS = {
    "full": ({}, (1e-4, 3e-4, 1e-3)),
    "LoRA": (LORA, (1e-3, 3e-3, 1e-2)),
    "activated LoRA": (LORA | {"alora_invocation_string": "<|im_start|>assistant"}, (1e-3, 3e-3, 1e-2)),
}


def quietly(*words: Any) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main([str(word) for word in words]) == 0
    return output.getvalue()


def train(folder: Path, model: str, steps: int, rate: float, method: dict[str, Any]) -> tuple[float, float, Path]:
    """The loss on the first held-out set, the seconds of training, and the run."""
    run = Path(tempfile.mkdtemp(dir=folder))
    settings = {
        "model_name_or_path": model, "tokenized_mds_train": folder / "train", "output_dir": run, "cache_dir": folder,
        "tokenized_mds_validation": folder / "choice", "global_batch_size": CLAIMS, "prefix_group_size": CLAIMS,
        "max_steps": steps, "learning_rate": rate, "adam_beta2": 0.95, "warmup_steps": 2, "min_lr_ratio": 0.1,
        "save_steps": 0, "export_dtype": "float32", "log_level": "error",
    }  # fmt: skip
    trainer = Trainer(load_recipe(**settings | method))
    trainer.train()
    *lines, last = trainer.state.log_history
    return last["eval_loss"], sum(line["step_seconds"] for line in lines), run


def judge(folder: Path, model: Path | str) -> str:
    options = "--data", folder / "test.jsonl", "--max_new_tokens", 20, "--output_dir", folder / "eval", "--json"
    found = json.loads(quietly("eval", model, *options))["model"]
    shutil.rmtree(folder / "eval")
    return f"test loss {found['loss']:.3f}, accuracy {found['accuracy']:.0%} of {found['examples']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=16)
    arguments = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        folder, budget = Path(scratch), 0.0
        for seed, (name, stories) in enumerate({"train": 8 * arguments.steps, "choice": 4, "test": 8}.items()):
            write_lines(path := folder / f"{name}.jsonl", make_stories(stories, seed=seed))
            quietly("pack", path, "--tokenizer", arguments.model, "--max_length", 256, "--output_dir", folder / name)
        for name, (method, rates) in METHODS.items():
            tried = {rate: train(folder, arguments.model, arguments.steps, rate, method) for rate in rates}
            rate = min(tried, key=tried.__getitem__)
            _, seconds, run = tried[rate]
            print(f"{name}: " + ", ".join(f"{loss:.3f} at {each:g}" for each, (loss, *_) in tried.items()))
            print(f"  {arguments.steps} steps in {seconds:.0f} s: {judge(folder, run)}", flush=True)
            if budget:
                steps = round(arguments.steps * budget / seconds)
                _, seconds, run = train(folder, arguments.model, steps, rate, method)
                print(f"  {steps} steps in {seconds:.0f} s: {judge(folder, run)}", flush=True)
            budget = budget or seconds


if __name__ == "__main__":
    main()
