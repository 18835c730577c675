"""How much of a fine-tune at lr 1e-6 survives a bf16 export, with real bf16 weights and real text."""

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
    parser.add_argument("--steps", nargs="+", type=int, default=[1, 50])
    arguments = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_lines(folder / "chats.jsonl", make_stories(max(arguments.steps), pairs=1))
        cli.main(
            [
                "pack",
                f"{folder}/chats.jsonl",
                "--tokenizer",
                arguments.model,
                "--max_length",
                "256",
                "--output_dir",
                f"{folder}/data",
            ]
        )
        for steps in arguments.steps:
            settings = {
                "model_name_or_path": arguments.model, "tokenized_mds_train": folder / "data",
                "output_dir": folder / str(steps),
                "cache_dir": folder, "max_steps": steps, "learning_rate": 1e-6, "lr_scheduler_type": "constant",
                "adam_beta2": 0.95, "weight_decay": 0.1, "save_steps": 0, "export_dtype": "bfloat16",
                "log_level": "error",
            }  # fmt: skip
            Trainer(load_recipe(**settings)).train()
            kept = json.loads((folder / str(steps) / "metadata.json").read_text())["exported_update"]
            print(f"{steps} step(s): " + ", ".join(f"{key} {value:.1%}" for key, value in kept.items()), flush=True)


if __name__ == "__main__":
    main()
