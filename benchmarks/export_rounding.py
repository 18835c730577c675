"""How much of a fine-tune survives a bf16 export under each rounding, with real bf16 weights and real text."""

import argparse
import json
import tempfile
from pathlib import Path

from common import hardware

from finetune import Trainer, cli, load_recipe
from finetune.data.stories import make_stories
from finetune.storage import write_lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning_rate", type=float, default=1e-6)
    arguments = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_lines(folder / "chats.jsonl", make_stories(arguments.steps + 8, pairs=1))
        options = ["--tokenizer", arguments.model, "--max_length", "160", "--validation_fraction", "0.25"]
        cli.main(["pack", f"{folder}/chats.jsonl", "--output_dir", f"{folder}/data", *options])
        settings = {
            "tokenized_mds_train": folder / "data", "tokenized_mds_validation": folder / "data/validation",
            "cache_dir": folder, "max_steps": arguments.steps, "learning_rate": arguments.learning_rate,
            "lr_scheduler_type": "constant", "adam_beta2": 0.95, "weight_decay": 0.1, "log_level": "error",
        }  # fmt: skip

        def trainer(model: str | Path, run: str) -> Trainer:
            return Trainer(load_recipe(model_name_or_path=model, output_dir=folder / run, **settings))

        first = trainer(arguments.model, "run")
        print(f"Held-out loss before: {first.evaluate()['eval_loss']:.4f}")
        first.train()
        print(f"After {arguments.steps} steps, in fp32: {first.evaluate()['eval_loss']:.4f}")
        for rounding in ("nearest", "stochastic"):
            options = ["--export_dtype", "bfloat16", "--export_rounding", rounding]
            cli.main(["export", f"{folder}/run", "--output_dir", f"{folder}/{rounding}", *options])
            print(
                f"Rounded, {rounding}: {trainer(folder / rounding, 'unused').evaluate()['eval_loss']:.4f}", flush=True
            )
        print("The run's own export:", json.loads((folder / "run/metadata.json").read_text())["exported_update"])


if __name__ == "__main__":
    main()
