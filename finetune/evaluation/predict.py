"""Questions -> predictions, kept on disk as they come.

Where replies are wanted, each rank holds the whole model and takes some of the books, and one reading of a book gives
both its losses and its replies. Where only losses are, the ranks are one Learner, which may shard model and row.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from finetune.config.layout import resolve_layout
from finetune.config.recipe import Recipe
from finetune.data.records.tokens import ChatEncoder
from finetune.engine.decoding.prefix_cache import PrefixCache
from finetune.engine.decoding.sampler import Request, Sampler, Sampling
from finetune.engine.parallel.apply import compute_dtype
from finetune.evaluation.journal import Journal, Line, fingerprint, share_of
from finetune.evaluation.questions import Question
from finetune.learner.learner import Learner
from finetune.models.model import Model
from finetune.models.rounding import precision_name
from finetune.support.files import digest
from finetune.support.world import World

_AT_ONCE = 64  # questions
FIRST_BIN = 64  # positions. Each later bin is as long as all before it


def _of_losses(question: Question, each: list[np.ndarray]) -> Line:
    """`each` has those of `question.scored`."""
    count = len(question.examples)
    losses, others = (np.concatenate([np.zeros(0), *part]) for part in (each[:count], each[count:]))
    line: Line = {"reply": None, "cut_off": False, "loss_sum": float(losses.sum()), "target_tokens": len(losses)}
    if question.rejected:
        return line | {"rejected_loss_sum": float(others.sum())}
    if question.cut:
        full = sum(float(losses[where].sum()) for where in question.cut_targets)
        line["cut_context"] = {"tokens": len(others), "full_loss_sum": full, "cut_loss_sum": float(others.sum())}
    if question.reference is None:
        positions = np.concatenate([np.zeros(0, int), *(np.flatnonzero(e.mask) for e in question.examples)])
        bins = np.searchsorted(FIRST_BIN << np.arange(24), positions, "right")
        line |= {"loss_by_bin": np.bincount(bins, losses).tolist(), "tokens_by_bin": np.bincount(bins).tolist()}
    return line


@dataclass(frozen=True)
class Predictor:
    """Predictions on disk are named by all that decides them, and are used again."""

    model: Model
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
        def parts() -> Iterator[np.ndarray | bytes]:
            for question in self.questions:
                yield question.prompt
                yield from (part for example in question.scored for part in (example.ids, example.mask))
                yield b"text" if question.reference is None else b"chat"

        return digest([self.model.fingerprint, fingerprint(parts()), self.limit, precision_name(self.dtype)])

    def _in_order(self, numbers: list[int]) -> list[int]:
        return sorted(numbers, key=lambda number: self.questions[number].prompt.tobytes())

    def _alone(self, mine: list[int], world: World) -> Iterator[Line]:
        backend = self.encoder.backend
        lines: dict[int, Line] = {}
        cache = PrefixCache(self.model.load(world.device, self.dtype), self.model.spec.marker)

        def find_losses(number: int) -> None:
            question = self.questions[number]
            lines[number] = {"index": number, **_of_losses(question, list(map(cache.losses, question.scored)))}

        asked = [number for number in mine if self.questions[number].reference is not None]
        for number in self._in_order(sorted({*mine} - {*asked})):
            find_losses(number)
            yield lines.pop(number)
        requests = [
            Request(self.questions[n].prompt, self.questions[n].stop_ids.union(self.model.stop_ids)) for n in asked
        ]
        for batch in Sampler(cache, Sampling(self.limit, vocabulary=backend.get_vocab_size())).replies(
            requests, lambda n: find_losses(asked[n])
        ):
            for n, reply in batch.items():
                yield lines.pop(asked[n]) | {"reply": reply.text(backend), "cut_off": reply.cut_off}

    def _together(self, todo: list[int], world: World) -> Iterator[Line]:
        layout = resolve_layout(self.recipe, world.size, world.launch.local_ranks, 1)
        todo = self._in_order(todo)
        learner = Learner.build(self.model, self.recipe, world, layout, trains=False)
        learner.load_weights()
        for at in range(0, len(todo), _AT_ONCE):
            asked = {number: self.questions[number] for number in todo[at : at + _AT_ONCE]}
            examples = [each for question in asked.values() for each in question.scored]
            found = iter(learner.forward([{"input_ids": each.ids, "mask": each.mask} for each in examples]))
            for number, question in asked.items():
                yield {
                    "index": number,
                    **_of_losses(question, [-next(found).double().numpy() for _ in question.scored]),
                }
        learner.release()

    def predict(self, world: World) -> list[Line]:
        """Return a prediction for each question."""
        journal = Journal(self.folder, self.key)
        done, numbers = world.first(journal.read), range(len(self.questions))
        todo, spec = [number for number in numbers if number not in done], self.model.spec
        is_sharded = self.recipe.seq_parallel_size > 1 or bool(self.recipe.fsdp)
        # The cache takes more untested families than training does, and targets before an adapter's marker.
        suits = spec.is_tested and not spec.marker and all(question.reference is None for question in self.questions)
        if is_sharded or suits:
            lines = self._together(todo, world)
            found = list(lines) if world.rank and todo else journal.record(lines, len(todo), 0, "Evaluating")
        else:
            mine = share_of([question.prompt for question in self.questions], todo, world.rank, world.size)
            each = world.each(lambda: journal.record(self._alone(mine, world), len(mine), world.rank, "Evaluating"))
            found = [line for own in each for line in own]
        done |= {line["index"]: line for line in found}
        return [done[number] for number in numbers]
