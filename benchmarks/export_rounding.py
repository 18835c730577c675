"""What rounding to bf16 does to a fine-tune, in its export and while it trains, with real weights and real text."""

import argparse
import json
import tempfile
from pathlib import Path

from common import hardware

from finetune import Trainer, cli, load_recipe
from finetune.data.stories import make_stories
from finetune.support.files import write_lines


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

        def trainer(model: str | Path, run: str, **own: object) -> Trainer:
            return Trainer(load_recipe(model_name_or_path=model, output_dir=folder / run, **settings, **own))

        print(f"Held-out loss before: {trainer(arguments.model, 'unused').evaluate()['eval_loss']:.4f}")
        for run, bf16 in (("fp32", False), ("bf16", True)):
            trained = trainer(arguments.model, run, bf16=bf16)
            trained.train()
            print(f"Computing in {run}, its own validation: {trained.state.log_history[-1]['eval_loss']:.4f}")
            for dtype, rounding in (("float32", "nearest"), ("bfloat16", "stochastic"), ("bfloat16", "nearest")):
                exported = folder / f"{run}-{dtype}-{rounding}"
                options = ["--export_dtype", dtype, "--export_rounding", rounding, "--output_dir", str(exported)]
                cli.main(["export", f"{folder}/{run}", *options])
                print(f"  {dtype}, {rounding}: {trainer(exported, 'unused').evaluate()['eval_loss']:.4f}", flush=True)
            print("  Its own export:", json.loads((folder / run / "metadata.json").read_text())["exported_update"])


if __name__ == "__main__":
    main()
