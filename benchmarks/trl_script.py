"""One TRL script under both imports, on questions about shared documents, and what a LoRA's options cost in a step.

Both imports get the same model, records, adapter and arguments. A time is the median of the steps after the first.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import trl
from common import ON_GPU, SHAPES, Meter, claims, hardware, make_model
from compare import stand_in_tokenizer
from datasets import Dataset
from peft import LoraConfig

import finetune

QUESTIONS = 8


def script(library: Any, model: Path, folder: Path, records: list[dict[str, Any]]) -> float:
    """Return the seconds of one step."""
    meter = Meter()
    args = trl.SFTConfig(
        str(folder),
        max_length=None,
        per_device_train_batch_size=QUESTIONS,
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
        use_cpu=not ON_GPU,
        bf16=ON_GPU,
        disable_tqdm=True,
    )
    trainer = library.SFTTrainer(
        str(model),
        args,
        train_dataset=Dataset.from_list(records),
        processing_class=stand_in_tokenizer(),
        peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[meter],
    )
    trainer.train()
    return meter.seconds


def as_records(rows: list[Any]) -> list[dict[str, Any]]:
    return [{"input_ids": ids.tolist(), "labels": np.where(mask, ids, -100).tolist()} for ((ids, mask),) in rows]


def options(model: Path, layers: int, length: int, repeats: int) -> dict[str, float]:
    """Return the seconds of one example's forward and backward under each option. The options take turns."""
    variants: dict[str, dict[str, Any]] = {
        "plain": {},
        "lora_dropout 0.05": {"lora_dropout": 0.05},
        "the top quarter of the layers": {"layers_to_transform": list(range(layers * 3 // 4, layers))},
    }
    usual = {"lora_r": 16, "memory_level": "light", "bf16": ON_GPU}
    learners = {name: finetune.Learner(str(model), **usual, **own) for name, own in variants.items()}
    examples = as_records(claims(1, 1, length))
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(1 + repeats):
        for name, learner in learners.items():
            started = time.perf_counter()
            learner.forward_backward(examples)
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="gpu" if ON_GPU else "cpu")
    parser.add_argument("--document", type=int, default=1024, help="tokens in each of the script's documents")
    parser.add_argument("--book", type=int, default=4096, help="tokens in the example that times the options")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = make_model(folder / "model", arguments.shape)
        records = as_records(claims(1 + arguments.repeats, QUESTIONS, arguments.document))
        theirs, ours = (script(library, model, folder / library.__name__, records) for library in (trl, finetune))
        by_option = options(model, SHAPES[arguments.shape][0], arguments.book, arguments.repeats)
    print(hardware())
    print(f"The script's step: TRL {theirs:.2f} s, ours {ours:.2f} s, {theirs / ours:.1f}x as fast")
    for name, seconds in by_option.items():
        print(f"A LoRA step, {name}: {seconds:.2f} s, {seconds / by_option['plain']:.2f} of the plain one")


if __name__ == "__main__":
    main()
