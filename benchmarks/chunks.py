"""What chunks cost and save, against the same step without them, in one run."""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from common import ON_GPU, SHAPES, Document, Meter, Results, claims, make_model, our_trainer, peak_bytes

Rows = list[list[Document]]
PARTS = ("memory", "tree", "row", "long")


def one_row(length: int) -> Rows:
    ((ids, mask),) = claims(1, 1, length)[0]
    return [[(ids[-length:], mask[-length:])]]


def long_answers(book: int) -> Rows:
    """16 answers, each an eighth of the book."""
    random, mask = np.random.default_rng(0), np.arange(book + book // 8) >= book
    trunk = random.integers(3, 4096, book)
    return [[(np.r_[trunk, 3 + n, random.integers(3, 4096, book // 8 - 1)], mask)] for n in range(16)]


def step(model: Path, rows: Rows, traced: bool = False, **settings: Any) -> dict[str, float]:
    meter, found = Meter(), dict[str, float]()
    with tempfile.TemporaryDirectory() as scratch:

        def train(*callbacks: Any) -> None:
            trainer = our_trainer(Path(scratch), model, rows, [meter, *callbacks], max_steps=1, **settings)
            found["planned"] = trainer._learner.expected_peak
            trainer.train()

        found["peak"] = peak_bytes(train).overall if traced else train() or 0
    return found | {"seconds": meter.seconds, "loss": meter.losses[0]}


def growth(model: Path, book: int) -> dict[str, Any]:
    """Bytes for each added token, from one book's length to two."""
    slopes, errors = {}, []
    for name, own in (("lean", {}), ("chunks", {"chunk_tokens": book // 4})):
        short, long = (step(model, one_row(n * book), True, memory_level="lean", **own) for n in (1, 2))
        slopes[name] = (long["peak"] - short["peak"]) / book
        errors += [round(each["planned"] / each["peak"] - 1, 3) for each in (short, long)]
    return slopes | {"ratio": slopes["chunks"] / slopes["lean"], "plan_errors": errors}


def timed(model: Path, rows: Rows, repeats: int, **ways: dict[str, Any]) -> dict[str, Any]:
    """Median seconds, and each repeat's time in chunks over that of the first way."""
    runs = [[step(model, rows, **settings) for settings in ways.values()] for _ in range(repeats)]
    losses = [run["loss"] for each in runs for run in each]
    np.testing.assert_allclose(losses, losses[0], rtol=2e-2 if ON_GPU else 1e-4)
    medians = {name: statistics.median(each[n]["seconds"] for each in runs) for n, name in enumerate(ways)}
    return medians | {"ratios": sorted(round(each[-1]["seconds"] / each[0]["seconds"], 2) for each in runs)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="gpu" if ON_GPU else "grouped")
    parser.add_argument("--book", type=int, default=32768 if ON_GPU else 4096, help="tokens in a book")
    parser.add_argument("--long", type=int, default=2**20 if ON_GPU else 2**18, help="tokens in the long row")
    parser.add_argument("--long_shape", choices=SHAPES, default="slice" if ON_GPU else "narrow")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    results, book, repeats = Results(arguments.json, book=arguments.book), arguments.book, arguments.repeats
    with tempfile.TemporaryDirectory() as scratch:
        model, lean = make_model(Path(scratch, "model"), arguments.shape), {"memory_level": "lean"}
        parts = {
            "memory": lambda: growth(model, book),
            # With room for the book and two answers, the planner chooses chunks by itself.
            "tree": lambda: timed(
                model,
                long_answers(book),
                repeats,
                whole={"memory_level": "light", "per_device_max_tokens": 3 * book},
                chunks={"memory_level": "light", "per_device_max_tokens": book + book // 4},
            ),
            "row": lambda: timed(
                model, one_row(2 * book), repeats, whole=lean, chunks=lean | {"chunk_tokens": book // 4}
            ),
            # The level `offload` sends the store through the host's pages.
            "long": lambda: step(
                make_model(Path(scratch, "long"), arguments.long_shape),
                one_row(arguments.long),
                True,
                chunk_tokens=arguments.long // 16,
                memory_level="offload" if ON_GPU else "lean",
            ),
        }
        for name in arguments.only:
            results.add(**{name: (found := parts[name]())})
            print(name, found, flush=True)


if __name__ == "__main__":
    main()
