"""Questions -> predictions, kept on disk as they come.

Where replies are wanted, each rank holds the whole model and takes some of the books, and one reading of a book gives
both its losses and its replies. Where only losses are, the ranks are one Learner, which may shard model and row.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from tqdm import tqdm

from finetune.batching.order import members
from finetune.config.layout import resolve_layout
from finetune.config.recipe import Recipe
from finetune.data.groups import join_marked, prefix_marks
from finetune.data.records.tokens import ChatEncoder
from finetune.evaluation.models import Candidate
from finetune.evaluation.prefix_cache import PrefixCache
from finetune.evaluation.questions import Question
from finetune.learner.blueprint import Blueprint
from finetune.learner.learner import Learner
from finetune.parallel.apply import compute_dtype
from finetune.parallel.mesh import Mesh
from finetune.parallel.world import World
from finetune.system.storage import append_line, digest, read_lines, write_lines

_AT_ONCE = 64  # questions
FIRST_BIN = 64  # positions. Each later bin is as long as all before it


def _share(questions: list[Question], todo: list[int], world: World) -> list[int]:
    """Whole books go to the least busy rank. A book is divided only when there are fewer books than ranks."""
    groups = join_marked(prefix_marks(questions[number].prompt) for number in todo)
    books = [[todo[i] for i in group] for group in members(groups)]
    parts = -(-world.size // max(1, len(books)))
    pieces = sorted((book[part::parts] for book in books for part in range(parts)), key=len, reverse=True)
    shares: list[list[int]] = [[] for _ in range(world.size)]
    for piece in pieces:
        min(shares, key=len).extend(sorted(piece, key=lambda number: questions[number].prompt.tobytes()))
    return shares[world.rank]


def _of_losses(question: Question, each: list[np.ndarray]) -> dict[str, Any]:
    """`each` has those of its examples, and then of its rejected ones."""
    losses = np.concatenate([np.zeros(0), *each[: len(question.examples)]])
    line = {"reply": None, "cut_off": False, "loss_sum": float(losses.sum()), "target_tokens": len(losses)}
    if question.rejected:
        return line | {"rejected_loss_sum": float(np.concatenate(each[len(question.examples) :]).sum(dtype=float))}
    if question.reference is None:
        positions = np.concatenate([np.zeros(0, int), *(np.flatnonzero(e.mask) for e in question.examples)])
        bins = np.searchsorted(FIRST_BIN << np.arange(24), positions, "right")
        return line | {"loss_by_bin": np.bincount(bins, losses).tolist(), "tokens_by_bin": np.bincount(bins).tolist()}
    return line


def _prediction(
    question: Question, cache: PrefixCache, encoder: ChatEncoder, stops: set[int], limit: int
) -> dict[str, Any]:
    line = _of_losses(question, list(map(cache.losses, (*question.examples, *question.rejected))))
    if question.reference is None:
        return line
    stops = stops.union(*(example.stop_ids - example.inner_ids for example in question.examples))
    reply, cut_off = cache.generate(question.prompt, stops, limit)
    return line | {"reply": encoder.backend.decode(reply, False), "cut_off": cut_off}


@dataclass(frozen=True)
class Predictor:
    """Predictions on disk are named by all that decides them, and are used again."""

    candidate: Candidate
    encoder: ChatEncoder
    questions: list[Question]
    limit: int
    recipe: Recipe  # the compute type and the layout
    folder: Path

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(self.recipe)

    @cached_property
    def key(self) -> str:
        content = xxhash.xxh3_64()
        for question in self.questions:
            for array in (
                question.prompt,
                *(part for e in (*question.examples, *question.rejected) for part in (e.ids, e.mask)),
            ):
                content.update(len(array).to_bytes(8, "little") + array.tobytes())
            content.update(b"text" if question.reference is None else b"chat")
        return digest([self.candidate.saved.fingerprint(), content.hexdigest(), self.limit, str(self.dtype)])

    def on_disk(self) -> dict[int, dict[str, Any]]:
        return {line["index"]: line for path in self.folder.glob(f"{self.key}-*.jsonl") for line in read_lines(path)}

    def _work(self, mine: list[int], world: World) -> list[dict[str, Any]]:
        if not mine:
            return []
        part, stops = self.folder / f"{self.key}-{world.rank}.jsonl", self.candidate.saved.stop_ids
        cache = PrefixCache(self.candidate.load(world.device, self.dtype), self.candidate.saved.spec.marker)
        write_lines(part, lines := read_lines(part))  # without any line that a kill has torn
        for number in tqdm(mine, "Evaluating", unit="example", disable=True if world.rank else None):
            lines.append(
                {"index": number, **_prediction(self.questions[number], cache, self.encoder, stops, self.limit)}
            )
            append_line(part, lines[-1])
        return lines

    def _work_together(self, todo: list[int], world: World) -> list[dict[str, Any]]:
        layout = resolve_layout(self.recipe, world.size, world.launch.local_ranks, 1)
        saved = self.candidate.saved
        learner = Learner(Blueprint(self.recipe, saved.spec, Mesh(world, layout), saved.stored, trains=False))
        learner.load(self.candidate.reader(self.dtype))
        part, todo = self.folder / f"{self.key}-0.jsonl", sorted(todo, key=lambda n: self.questions[n].prompt.tobytes())
        world.first(lambda: write_lines(part, read_lines(part)))  # without any line that a kill has torn
        lines: list[dict[str, Any]] = []
        for at in tqdm(range(0, len(todo), _AT_ONCE), "Evaluating", unit="batch", disable=True if world.rank else None):
            asked = {number: self.questions[number] for number in todo[at : at + _AT_ONCE]}
            examples = [each for question in asked.values() for each in (*question.examples, *question.rejected)]
            found = iter(learner.forward([{"input_ids": each.ids, "mask": each.mask} for each in examples]))
            for number, question in asked.items():
                losses = [-next(found).double().numpy() for _ in (*question.examples, *question.rejected)]
                lines.append({"index": number, **_of_losses(question, losses)})
                world.first(lambda: append_line(part, lines[-1]))
        learner.engine.release()
        return lines

    def predict(self, world: World) -> list[dict[str, Any]]:
        """Return a prediction for each question."""
        done, numbers = world.first(self.on_disk), range(len(self.questions))
        todo, spec = [number for number in numbers if number not in done], self.candidate.saved.spec
        is_sharded = self.recipe.seq_parallel_size > 1 or bool(self.recipe.fsdp)
        # The cache takes more untested families than training does, and targets before an adapter's marker.
        suits = spec.is_tested and not spec.marker and all(question.reference is None for question in self.questions)
        if todo and (is_sharded or suits):
            found = self._work_together(todo, world)
        else:
            mine = _share(self.questions, todo, world)
            found = [line for lines in world.each(lambda: self._work(mine, world)) for line in lines]
        done |= {line["index"]: line for line in found}
        return [done[number] for number in numbers]
