"""A tiny Llama on rows of up to 131,072 tokens: memory against length, and the share of a step that planning takes."""

import tempfile
import time
from pathlib import Path
from typing import Any

from common import Document, Meter, chats, claims, hardware, make_model, our_trainer, peak_bytes


def measure(model: Path, title: str, rows: list[list[Document]], with_memory: bool) -> None:
    meter, trainers = Meter(), []
    with tempfile.TemporaryDirectory() as scratch:

        def train(*callbacks: Any) -> None:
            trainers.append(
                our_trainer(Path(scratch), model, rows, [meter, *callbacks], max_steps=1, memory_level="lean")
            )
            trainers[0].train()

        memory = f"{peak_bytes(train).overall / 2**20:.0f} MiB, " if with_memory else train() or ""
        steps, started = trainers[0].get_train_dataloader().dataset, time.perf_counter()
        steps.plan(0)
        planning = time.perf_counter() - started
    seconds = trainers[0].state.log_history[0]["step_seconds"]
    print(
        f"{title}: {memory}step {seconds:.1f} s, planning {1000 * planning:.0f} ms ({planning / seconds:.2%})",
        flush=True,
    )


def main() -> None:
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        tiny, deep = (make_model(Path(scratch) / shape, shape) for shape in ("tiny", "cpu"))
        for length in (32768, 65536, 131072):
            ((ids, mask),) = claims(1, 1, length)[0]
            measure(tiny, f"2 layers, one document of {length:,} tokens", [[(ids[-length:], mask[-length:])]], True)
        for name, model in (("2", tiny), ("16", deep)):
            measure(model, f"{name} layers, 2,000 documents in a row of about 131,000", chats(1, 2000, 30, 102), False)


if __name__ == "__main__":
    main()
