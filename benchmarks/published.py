"""A published checkpoint: our first step's loss beside the stock model's, then two more steps and the export."""

import argparse
import tempfile
from pathlib import Path

import torch
from common import hardware
from transformers import AutoModelForCausalLM

from finetune import Trainer, cli, load_recipe
from finetune.data.shards.mixture import open_dataset
from finetune.data.stories import make_stories
from finetune.support.files import write_lines


@torch.no_grad()
def stock_loss(name: str | Path, folder: Path) -> float:
    model, data = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        open_dataset(f"{folder}/data", folder),
    )
    losses = []
    for ids, mask in (document for row in range(len(data.shards)) for document in data.documents(row)):
        tokens = torch.from_numpy(ids).long()
        each = torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
        losses.append(each[torch.from_numpy(mask[1:])])
    return float(torch.cat(losses).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="allenai/OLMo-2-0425-1B-Instruct")
    parser.add_argument("--lora_r", type=int, help="train an adapter, where all weights would not fit")
    parser.add_argument("--allow_untested_model", action="store_true")
    arguments = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_lines(folder / "chats.jsonl", make_stories(1, pairs=2)[:2])
        cli.main(
            [
                "pack",
                f"{folder}/chats.jsonl",
                "--tokenizer",
                arguments.model,
                "--max_length=512",
                f"--output_dir={folder}/data",
            ]
        )
        print(f"The stock model's loss: {stock_loss(arguments.model, folder):.6f}", flush=True)
        settings = {
            "model_name_or_path": arguments.model, "tokenized_mds_train": folder / "data", "output_dir": folder / "run",
            "cache_dir": folder, "max_steps": 3, "learning_rate": 1e-4, "save_steps": 0, "lora_r": arguments.lora_r,
            "allow_untested_model": arguments.allow_untested_model, "export_dtype": "float32",
        }  # fmt: skip
        trainer = Trainer(load_recipe(**settings))
        trainer.train()
        print("Our steps' losses:", ", ".join(f"{line['loss']:.6f}" for line in trainer.state.log_history))
        print(f"Ours after training: {trainer.evaluate(folder / 'data')['eval_loss']:.6f}")
        del trainer
        print(f"The export's, in transformers: {stock_loss(folder / 'run', folder):.6f}")


if __name__ == "__main__":
    main()
