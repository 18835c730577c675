"""Does the held-out reward rise under `finetune train --scorer`? This runs that one command for several seeds.

The prompts are sums of two numbers up to 12. A reply is right if it ends in the sum.
"""

import argparse
import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from finetune.support.files import read_lines

_SETTINGS = "--lora_r 8 --learning_rate 4e-4 --num_generations 8 --max_new_tokens 16 --global_batch_size 4"


def is_right(record: dict[str, Any], reply: str) -> bool:
    return bool(re.search(rf"\b{record['expected']}\.?\s*$", reply))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=12)
    arguments = parser.parse_args()
    sums = itertools.product(range(1, 13), repeat=2)
    records = [{"prompt": f"What is {a} + {b}?", "expected": a + b} for a, b in sums]
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "prompts.jsonl"
        data.write_text("".join(json.dumps(record) + "\n" for record in records))
        for seed in arguments.seeds:
            run = Path(scratch) / f"run-{seed}"
            command = [sys.executable, "-m", "finetune", "train", "--model", arguments.model, "--data", str(data)]
            command += ["--scorer", "online_study:is_right", "--output_dir", str(run), "--validation_fraction", "0.15"]
            command += [*_SETTINGS.split(), "--seed", str(seed), "--max_steps", str(arguments.steps)]
            subprocess.run([*command, "--eval_steps", str(arguments.steps)], cwd=Path(__file__).parent, check=True)
            first, *_, last = (line for line in read_lines(run / "metrics.jsonl") if "eval_reward" in line)
            for name in ("eval_reward", "eval_cut_off_share"):
                print(f"Seed {seed}: {name} went from {first[name]:.2f} to {last[name]:.2f}", flush=True)


if __name__ == "__main__":
    main()
