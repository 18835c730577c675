"""This module gets a model's losses and replies for questions, and keeps these predictions on disk as they come.

Where replies are wanted, each rank holds the whole model and takes some of the books. One reading of a book then gives
both its losses and its replies. Where only losses are wanted, the ranks form one Learner, which may shard both the
model and the sequence.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from finetune.config.layout import resolve_layout
from finetune.config.recipe import Recipe
from finetune.data.groups import prompts_of_rank
from finetune.data.records.tokens import ChatEncoder
from finetune.engine.decoding.prefix_cache import PrefixCache
from finetune.engine.decoding.sampler import Request, Sampler, Sampling, not_a_number
from finetune.engine.parallel.apply import compute_dtype
from finetune.evaluation.journal import Journal, Line, fingerprint
from finetune.evaluation.questions import Question
from finetune.learner.learner import Learner
from finetune.models.model import Model
from finetune.models.rounding import precision_name
from finetune.sampling.server import Refused, Server
from finetune.support.errors import UserError
from finetune.support.files import digest
from finetune.support.secrets import redact
from finetune.support.world import World

_QUESTIONS_AT_ONCE = 64
# Losses on plain text are binned by position. The first bin has this many positions, and each later bin is as long as
# all the bins before it.
FIRST_BIN = 64
_BIN_ENDS = FIRST_BIN * 2 ** np.arange(24)


def _joined(arrays: list[np.ndarray], dtype: type = float) -> np.ndarray:
    """Concatenate one-dimensional arrays, of which there may be none."""
    return np.concatenate([np.zeros(0, dtype), *arrays])


def _loss_fields(question: Question, scored_losses: list[np.ndarray]) -> Line:
    """Return a prediction without a reply. `scored_losses` has a [targets] array for each of `question.scored`."""
    count = len(question.examples)
    losses = _joined(scored_losses[:count])
    other_losses = _joined(scored_losses[count:])  # These belong to the rejected side, or to the cut contexts.
    if not (np.isfinite(losses).all() and np.isfinite(other_losses).all()):
        raise not_a_number()
    line: Line = {"reply": None, "cut_off": False, "loss_sum": float(losses.sum()), "target_tokens": len(losses)}
    if question.rejected:
        return line | {"rejected_loss_sum": float(other_losses.sum())}
    if question.cut_examples:
        line["cut_context"] = {
            "tokens": len(other_losses),
            "full_loss_sum": sum(float(losses[stretch].sum()) for stretch in question.cut_targets),
            "cut_loss_sum": float(other_losses.sum()),
        }
    if question.reference is None:
        positions = _joined([np.flatnonzero(example.mask) for example in question.examples], int)
        bins = np.searchsorted(_BIN_ENDS, positions, "right")
        line["loss_by_bin"] = np.bincount(bins, losses).tolist()
        line["tokens_by_bin"] = np.bincount(bins).tolist()
    return line


@dataclass(frozen=True)
class Predictor:
    """A predictor asks one model its questions. Predictions that `folder` holds under the same `key` are used again."""

    model: Model
    encoder: ChatEncoder
    questions: list[Question]
    limit: int  # A reply has at most this many tokens.
    recipe: Recipe  # The recipe gives the compute type and the layout.
    folder: Path

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(self.recipe)

    @cached_property
    def key(self) -> str:
        """Return a digest of all that decides the predictions."""

        def parts() -> Iterator[np.ndarray | bytes]:
            for question in self.questions:
                yield question.prompt
                for example in question.scored:
                    yield example.ids
                    yield example.mask
                yield b"text" if question.reference is None else b"chat"

        decoding = [self.limit, precision_name(self.dtype), *self.model.stop_strings]
        return digest([self.model.fingerprint, fingerprint(parts()), *decoding])

    @property
    def _greedy(self) -> Sampling:
        vocabulary = self.encoder.backend.get_vocab_size()
        return Sampling(self.limit, vocabulary=vocabulary, stop_strings=self.model.stop_strings)

    def _sorted_by_prompt(self, numbers: list[int]) -> list[int]:
        """Order questions so that those with a shared prefix follow each other."""
        return sorted(numbers, key=lambda number: self.questions[number].prompt.tobytes())

    def _request(self, number: int) -> Request:
        question = self.questions[number]
        return Request(question.prompt, question.stop_ids.union(self.model.stop_ids))

    def _alone(self, mine: list[int], world: World) -> Iterator[Line]:
        """Yield predictions for this rank's questions, from a whole copy of the model."""
        backend = self.encoder.backend
        cache = PrefixCache(self.model.load(world.device, self.dtype), self.model.spec.marker)

        def losses_of(number: int) -> Line:
            question = self.questions[number]
            losses = [cache.losses(example) for example in question.scored]
            return {"index": number, **_loss_fields(question, losses)}

        asked = [number for number in mine if self.questions[number].reference is not None]
        loss_only = sorted(set(mine) - set(asked))
        for number in self._sorted_by_prompt(loss_only):
            yield losses_of(number)

        awaiting_reply: dict[int, Line] = {}

        def before_prompt(position: int) -> None:
            """Take a question's losses just before its prompt is read, so that both use one reading of the book."""
            awaiting_reply[position] = losses_of(asked[position])

        requests = [self._request(number) for number in asked]
        sampler = Sampler(cache, self._greedy, backend)
        for batch in sampler.replies(requests, before_prompt):
            for position, reply in batch.items():
                yield awaiting_reply.pop(position) | {"reply": reply.text(backend), "cut_off": reply.cut_off}

    def _together(self, todo: list[int], world: World) -> Iterator[Line]:
        """Yield losses from one Learner over all ranks. Every rank must run through all of them."""
        layout = resolve_layout(self.recipe, world.size, world.launch.local_ranks, 1)
        todo = self._sorted_by_prompt(todo)
        learner = Learner.build(self.model, self.recipe, world, layout, trains=False)
        learner.load_weights()
        for start in range(0, len(todo), _QUESTIONS_AT_ONCE):
            asked = {number: self.questions[number] for number in todo[start : start + _QUESTIONS_AT_ONCE]}
            examples = [example for question in asked.values() for example in question.scored]
            logprobs = iter(learner.forward([{"input_ids": example.ids, "mask": example.mask} for example in examples]))
            for number, question in asked.items():
                losses = [-next(logprobs).double().numpy() for _ in question.scored]
                yield {"index": number, **_loss_fields(question, losses)}
        learner.release()

    def from_server(self, url: str, name: str | None) -> list[Line]:
        """Return a prediction with no loss for each question, from a server that knows the model by `name`."""
        for question in self.questions:
            if question.reference is None:
                raise UserError(
                    f"{question.place} is judged by its loss, which a server does not give. Remove --server."
                )
        server = Server(url, name or self.model.name, self._greedy, self.encoder.backend)
        server.hide_credentials()
        if self.model.spec.adapter and not name:
            server.refuse_unlisted_adapter()
        answers = dict(server.replies([self._request(number) for number in range(len(self.questions))], False))
        lines = []
        for number, question in enumerate(self.questions):
            answer = answers[number]
            if isinstance(answer, Refused):
                raise UserError(f"{redact(url)} gave no reply to {question.place}: {answer}")
            targets = sum(int(example.mask.sum()) for example in question.examples)
            lines.append(
                {"index": number, "reply": answer["text"], "cut_off": answer["cut_off"], "target_tokens": targets}
            )
        self.folder.mkdir(parents=True, exist_ok=True)  # This marks the results' folder as one of ours.
        return lines

    def _uses_learner(self) -> bool:
        is_sharded = self.recipe.seq_parallel_size > 1 or bool(self.recipe.fsdp)
        is_loss_only = all(question.reference is None for question in self.questions)
        # The prefix cache takes more untested families than training does, and targets before an adapter's marker.
        spec = self.model.spec
        return is_sharded or (is_loss_only and spec.is_tested and not spec.marker)

    def predict(self, world: World) -> list[Line]:
        """Return a prediction for each question. Every rank must call this."""
        journal = Journal(self.folder, self.key)
        done = world.first(journal.read)
        numbers = range(len(self.questions))
        todo = [number for number in numbers if number not in done]
        if self._uses_learner():
            lines = self._together(todo, world)
            # Every rank gets the same lines, and rank 0 writes them. With nothing to do, no rank loads the model.
            new = list(lines) if world.rank and todo else journal.record(lines, len(todo), 0, "Evaluating")
        else:
            mine = prompts_of_rank([question.prompt for question in self.questions], todo, world.rank, world.size)
            by_rank = world.each(lambda: journal.record(self._alone(mine, world), len(mine), world.rank, "Evaluating"))
            new = [line for of_rank in by_rank for line in of_rank]
        done |= {line["index"]: line for line in new}
        return [done[number] for number in numbers]
