"""The time from the command to the start of the first step, for `finetune train --data` and for a TRL script.

    python benchmarks/first_step.py fairytales/short.csv fairytales/stories

Each trainer is a new process with an empty cache, and trains a LoRA on the same questions with no validation.
The model's files are at hand already. The process ends as its first step begins.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from story_records import trl_records

RANK = 16


def _leave_at_first_step() -> Any:
    from transformers import TrainerCallback

    class Leave(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            os._exit(0)

    return Leave()


def ours(model: str, table: Path, stories: Path, folder: Path) -> None:
    from finetune import cli
    from finetune.cli.ranks import importing

    with importing():  # The command imports this in the same way.
        from finetune.run.progress import Progress
    Progress.on_step_begin = lambda *_, **__: os._exit(0)  # type: ignore[method-assign]
    flags = {"model": model, "data": table, "documents": stories, "output_dir": folder / "run", "lora_r": RANK}
    flags |= {"cache_dir": folder / "cache", "validation_fraction": 0}
    cli.main(["train", *(word for key, value in flags.items() for word in (f"--{key}", str(value)))])


def of_trl(model: str, table: Path, stories: Path, folder: Path) -> None:
    import torch
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    on_gpu = torch.cuda.is_available()
    config = trl.SFTConfig(str(folder), max_length=None, use_cpu=not on_gpu, bf16=on_gpu, report_to=[])
    adapter = LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    data = Dataset.from_list(trl_records(table, stories))
    trl.SFTTrainer(model, config, train_dataset=data, peft_config=adapter, callbacks=[_leave_at_first_step()]).train()


def main() -> None:
    trainers = {"ours": ours, "TRL": of_trl}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("stories", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--child", choices=trainers, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        trainers[arguments.child](arguments.model, arguments.table, arguments.stories, arguments.folder)
        sys.exit("The trainer never began a step.")
    seconds: dict[str, list[float]] = {name: [] for name in trainers}
    for name in list(trainers) * arguments.repeats:
        with tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, *sys.argv, "--child", name, "--folder", scratch]
            started = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            seconds[name].append(time.perf_counter() - started)
    for name, times in seconds.items():
        print(f"{name}: {statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f})")


if __name__ == "__main__":
    main()
