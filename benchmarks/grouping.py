"""Does putting many claims of one book in a step cost quality? A small study, from scratch, on synthetic books.

A book states where each of 8 people is, among filler, and has a true and a false claim about each. The answer is the
true place and a verdict.

Validation books are new, so only reading the book helps. Each group size trains on the same data with the same
schedule: once for the same number of examples, and once for the same compute, by taking more epochs.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from common import SHAPES, Document, hardware, make_model, our_trainer, write_rows
from matplotlib.figure import Figure

from finetune.data.steps import estimate_work
from finetune.engine.flops import needed_flops

PEOPLE, PLACES, BOOK, BATCH, BOOKS = 8, 4, 96, 16, 400
FACT, PERSON, PLACE, VERDICT, FILLER, VOCABULARY = 3, 35, 43, 47, 49, 64
GROUPS, SEEDS = (1, 4, 16), (0, 1, 2)


def make_books(count: int, seed: int) -> list[list[Document]]:
    random, rows = np.random.default_rng(seed), []
    for _ in range(count):
        places, book = random.integers(PLACES, size=PEOPLE), random.integers(FILLER, VOCABULARY, BOOK)
        facts = np.tile(FACT + PLACES * np.arange(PEOPLE) + places, 3)
        book[random.choice(BOOK, len(facts), replace=False)] = facts
        for (person, place), true in itertools.product(enumerate(places), (True, False)):
            claimed = place if true else (place + random.integers(1, PLACES)) % PLACES
            ids = np.r_[book, PLACE + claimed, PERSON + person, PLACE + place, VERDICT + (claimed == place)]
            rows.append([(ids, np.arange(len(ids)) >= BOOK + 2)])
    return rows


def train(folder: Path, group: int, seed: int, budget: float | None) -> dict[str, Any]:
    """One epoch, or as many steps as the budget of FLOPs buys."""
    model, rows = make_model(folder / "model", "study", seed), make_books(BOOKS, seed)
    settings = {
        "tokenized_mds_validation": [str(write_rows(folder / "held-out", make_books(64, 1000)))], "seed": seed,
        "global_batch_size": BATCH, "prefix_group_size": group, "learning_rate": 3e-3, "lr_scheduler_type": "cosine",
        "warmup_ratio": 0.05, "min_lr_ratio": 0.1, "adam_beta2": 0.95, "weight_decay": 0.1, "logging_steps": 100,
        "dataloader_num_workers": 0,
    }  # fmt: skip
    run = our_trainer(folder, model, rows, [], **settings)._run
    per_step = needed_flops(run.shape, estimate_work(run.train, run.order, run.planner, BOOKS)) / BOOKS
    steps = round(budget / per_step) if budget else BOOKS
    trainer = our_trainer(folder, model, rows, [], max_steps=steps, **settings)
    trainer.train()
    return {
        "group": group,
        "seed": seed,
        "steps": steps,
        "flops": steps * per_step,
        "loss": trainer.state.log_history[-1]["eval_loss"],
    }


def plot(results: dict[str, list[dict[str, Any]]], path: Path) -> None:
    figure = Figure((7.5, 3), layout="constrained")
    for axes, (title, runs) in zip(figure.subplots(1, 2, sharey=True), results.items(), strict=True):
        for place, group in enumerate(GROUPS):
            own = [run for run in runs if run["group"] == group]
            axes.scatter(place + np.linspace(-0.08, 0.08, len(own)), [run["loss"] for run in own], color="tab:blue")
        steps = {run["group"]: run["steps"] for run in runs}
        axes.set_xticks(range(len(GROUPS)), [f"{group}\n{steps[group]:,} steps" for group in GROUPS])
        axes.set(title=title, xlabel="prefix_group_size", ylim=(-0.05, 1.1), xlim=(-0.5, len(GROUPS) - 0.5))
        axes.grid(axis="y", alpha=0.3)
    figure.axes[0].set_ylabel("held-out loss (a dot per seed)")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("docs/grouping.png"))
    arguments = parser.parse_args()
    SHAPES["study"] = (2, 64, 128, 4, 2, VOCABULARY)
    print(hardware())

    def run(group: int, seed: int, budget: float | None = None) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as scratch:
            result = train(Path(scratch), group, seed, budget)
        print(json.dumps(result), flush=True)
        return result

    examples = [run(group, seed) for group in GROUPS for seed in SEEDS]
    ungrouped = examples[: len(SEEDS)]
    compute = ungrouped + [run(group, base["seed"], base["flops"]) for group in GROUPS[1:] for base in ungrouped]
    plot({"Equal examples": examples, "Equal compute": compute}, arguments.plot)


if __name__ == "__main__":
    main()
