"""A step of DPO, of a policy gradient and of distillation, beside TRL and the stock Trainer, in one run.

All recompute every layer, and their losses must agree. A reference or a sampler is scored beforehand on both sides, and
is not timed. The teacher, of the student's size, is timed on both sides.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import objective_peers as peers
import torch
import transformers
from common import ON_GPU, SHAPES, Document, Meter, Results, claims, make_model

from finetune import Learner, Trainer, load_recipe
from finetune.data.shards.mds import write_shards
from finetune.support import host


def _answers(book: int, prompts: int, each: int) -> list[Document]:
    """Several answers to each claim about one book."""
    rows = [row[0] for row in claims(1, prompts * each, book)]
    whole = [(rows[n - n % each][0][~rows[n - n % each][1]], ids[mask]) for n, (ids, mask) in enumerate(rows)]
    return [(ids := np.r_[prompt, answer], np.arange(len(ids)) >= len(prompt)) for prompt, answer in whole]


def _ours(folder: Path, model: Path, documents: list[Document], columns: list[Any], steps: int, **own: Any) -> Meter:
    rows = (
        (ids, np.array([[0, len(ids)]]), mask, np.array([3]), [x])
        for (ids, mask), x in zip(documents, columns, strict=True)
    )
    write_shards(folder / "data", rows, optional=2)
    recipe = load_recipe(
        model_name_or_path=model, tokenized_mds_train=folder / "data", output_dir=folder / "run", cache_dir=folder,
        global_batch_size=len(documents), max_steps=steps, bf16=ON_GPU, learning_rate=1e-4, memory_level="light",
        lr_scheduler_type="constant", save_steps=0, log_level="error", disable_tqdm=True, **own,
    )  # fmt: skip
    trainer, started = Trainer(recipe, [meter := Meter()]), time.perf_counter()
    trainer.train()
    if "teacher_name_or_path" in own:  # with its loading, its pass and its files
        meter.ends[0] = started
    return meter


def make_cases(model: Path, other: Path, book: int) -> dict[str, Callable[[Path, bool], Meter]]:
    """Each trains in a folder, as ours or as the peer."""

    def peer(make: Callable[..., Any], *arguments: Any, after: tuple[int, ...] = (), **own: Any) -> Meter:
        make(*arguments, meter := Meter(), *after, **own).train()
        return meter

    def pairs(count: int, steps: int) -> Callable[[Path, bool], Meter]:
        documents = _answers(book, count, 2)
        columns = [{"pair": n // 2, "chosen": n % 2 == 0} for n in range(2 * count)]
        return lambda folder, is_ours: (
            _ours(folder, model, documents, columns, steps, objective="dpo", reference_name_or_path=other)
            if is_ours
            else peer(peers.dpo_trainer, folder, model, other, documents, after=(2,), max_steps=steps)
        )

    def rollouts(folder: Path, is_ours: bool) -> Meter:
        documents = _answers(book, 1, 8)
        sampled = Learner(model, bf16=ON_GPU).forward([{"input_ids": ids, "mask": mask} for ids, mask in documents])
        columns = [{"advantage": n - 2.5, "sampler": each.tolist()} for n, each in enumerate(sampled)]
        if is_ours:
            return _ours(folder, model, documents, columns, 1, objective="policy_gradient")
        return peer(peers.dapo_trainer, folder, model, documents, columns)

    def distill(folder: Path, is_ours: bool) -> Meter:
        documents = _answers(book, 16, 1)
        if is_ours:
            return _ours(folder, model, documents, [{}] * 16, 1, objective="distill", teacher_name_or_path=other)
        return peer(peers.gkd_trainer, folder, model, other, documents, after=(1,))

    return {"pair": pairs(1, 2), "pairs": pairs(8, 1), "rollouts": rollouts, "distill": distill}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="gpu" if ON_GPU else "cpu")
    parser.add_argument("--book", type=int, default=16384 if ON_GPU else 4096, help="tokens in a book")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=["pair", "pairs", "rollouts", "distill"])
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    results = Results(arguments.json, book=arguments.book, shape=arguments.shape)
    with tempfile.TemporaryDirectory() as scratch:
        model, other = (make_model(Path(scratch, str(seed)), arguments.shape, seed) for seed in (0, 1))
        cases = make_cases(model, other, arguments.book)
        for name in arguments.only:
            meters = []
            for is_ours in [True, False] * arguments.repeats:
                torch.set_num_threads(host.cores())
                meters.append(cases[name](Path(tempfile.mkdtemp(dir=scratch)), is_ours))
                np.testing.assert_allclose(meters[-1].losses, meters[0].losses, rtol=2e-2 if ON_GPU else 1e-3)
            ours, theirs = ([meter.seconds for meter in meters[side::2]] for side in (0, 1))
            ratios = sorted(b / a for a, b in zip(ours, theirs, strict=True))
            ours, theirs = statistics.median(ours), statistics.median(theirs)
            print(
                f"{name}: {ours:.1f} s, the peer {theirs:.1f}: {theirs / ours:.2f}x "
                f"({ratios[0]:.2f} to {ratios[-1]:.2f})",
                flush=True,
            )
            results.add(**{name: {"ours": ours, "peer": theirs, "ratios": ratios}})


if __name__ == "__main__":
    main()
