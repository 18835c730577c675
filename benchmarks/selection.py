"""Does selective learning keep bad answers out? A small study, from scratch.

An answer is the first four tokens of a question, each through one fixed substitution. In the training set, 30% of the
answers are replaced by random tokens. The teacher trains on a clean set of its own, and the held-out set is clean.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from common import SHAPES, Document, hardware, make_model, our_trainer, write_rows

VOCABULARY, QUESTION, ANSWER, EXAMPLES, CORRUPTED = 32, 8, 4, 512, 0.3
SUBSTITUTION = np.random.default_rng(0).permutation(VOCABULARY)


def make_examples(seed: int, corrupted: int = 0) -> list[list[Document]]:
    """The first `corrupted` have random answers."""
    random = np.random.default_rng(seed)
    questions = random.integers(VOCABULARY, size=(EXAMPLES, QUESTION))
    answers = SUBSTITUTION[questions[:, :ANSWER]]
    answers[:corrupted] = random.integers(VOCABULARY, size=(corrupted, ANSWER))
    return [[(ids, np.arange(len(ids)) >= QUESTION)] for ids in np.c_[questions, answers].astype(np.int32)]


def train(folder: Path, seed: int, rows: list[list[Document]], corrupted: int, **own: Any) -> tuple[float, float]:
    """The held-out loss, and the share of the corrupted answers' targets that were trained on."""
    held_out = write_rows(folder / "held-out", make_examples(1000))
    settings = {
        "tokenized_mds_validation": str(held_out), "seed": seed, "global_batch_size": 32, "learning_rate": 3e-3,
        "lr_scheduler_type": "cosine", "warmup_ratio": 0.05, "dataloader_num_workers": 0, "logging_steps": 100,
    }  # fmt: skip
    trainer = our_trainer(folder, make_model(folder / "model", "study", seed), rows, [], **settings | own)
    bad, kept, training_step = {ids.tobytes() for ((ids, _),) in rows[:corrupted]}, [], trainer.training_step

    def counting(model: Any, step: Any) -> Any:
        kept.extend(len(document.targets) for document in step.documents if document.ids.tobytes() in bad)
        return training_step(model, step)

    trainer.training_step = counting
    trainer.train()
    return trainer.state.log_history[-1]["eval_loss"], sum(kept) / max(1, corrupted * ANSWER * own["num_train_epochs"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--ratio", type=float, default=0.6)
    arguments = parser.parse_args()
    SHAPES["study"] = (2, 64, 128, 4, 2, VOCABULARY)
    print(hardware())
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in ("teacher", "plain", "token", "batch")}
    for seed in range(3):
        with tempfile.TemporaryDirectory() as scratch:
            folder, count, length = Path(scratch), round(CORRUPTED * EXAMPLES), {"num_train_epochs": arguments.epochs}
            results["teacher"].append(train(folder / "teacher", seed + 10, make_examples(seed + 100), 0, **length))
            teacher = {"teacher_name_or_path": folder / "teacher/run", "selection_ratio": arguments.ratio}
            for name in ("plain", "token", "batch"):
                own = {} if name == "plain" else teacher | {"selection_scheme": name}
                results[name].append(train(folder / name, seed, make_examples(seed, count), count, **length, **own))
    for name, found in results.items():
        losses, shares = zip(*found, strict=True)
        print(
            f"{name}: held-out loss {statistics.mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f}); "
            f"corrupted targets kept {statistics.mean(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"
        )


if __name__ == "__main__":
    main()
