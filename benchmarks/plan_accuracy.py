"""The memory model behind `finetune plan` and `memory_level: auto`, against measured peak tensor memory."""

import argparse
import itertools
import tempfile
from pathlib import Path
from typing import Any

from common import KINDS, SHAPES, claims, hardware, make_adapter, make_model, our_trainer, peak_bytes


def measure(folder: Path, model: Path, length: int, level: str) -> tuple[int, int]:
    expected = []

    def train(stop: Any) -> None:
        # Two micro-batches, so that the second runs with gradients already held, as in a real step.
        settings = {"max_steps": 1, "memory_level": level, "per_device_max_tokens": length + 200}
        settings["init_from_adapter"] = next(model.glob("adapter"), None)
        trainer = our_trainer(folder, model, claims(2, 1, length), [stop], **settings)
        expected.append(trainer._learner.expected_peak)
        trainer.train()

    return peak_bytes(train).overall, expected[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["cpu", "wide", "wordy"])
    parser.add_argument("--kind", choices=KINDS, default="llama")
    parser.add_argument("--adapter", choices=["lora", "alora"])
    parser.add_argument("--lengths", nargs="+", type=int, default=[1024, 2048, 4096, 8192])
    parser.add_argument("--levels", nargs="+", default=["none", "light", "lean", "sparse"])
    arguments = parser.parse_args()
    print(hardware())
    errors = []
    for shape in arguments.shapes:
        with tempfile.TemporaryDirectory() as scratch:
            model = make_model(Path(scratch) / "model", shape, kind=arguments.kind)
            if arguments.adapter:
                make_adapter(model, activated=arguments.adapter == "alora")
            for length, level in itertools.product(arguments.lengths, arguments.levels):
                measured, planned = measure(Path(scratch) / f"{length}-{level}", model, length, level)
                errors.append(planned / measured - 1)
                print(
                    f"{shape:6}{length:7} {level:6} measured {measured / 2**20:7.1f} MiB, planned {errors[-1]:+.1%}",
                    flush=True,
                )
    print(f"From {min(errors):+.1%} to {max(errors):+.1%} over {len(errors)} cases")


if __name__ == "__main__":
    main()
