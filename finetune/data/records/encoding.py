"""Records -> examples, on all the cores that the job may use, in order and with a bounded amount in flight."""

import collections
import multiprocessing
import os
import signal
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field, replace

from finetune.data.records.fields import Fields
from finetune.data.records.forms import conversations_of, examples_of
from finetune.data.records.keeping import Keeping, required
from finetune.data.records.record import BadRecord, Record
from finetune.data.records.tokens import ChatEncoder, Example
from finetune.support.errors import UserError
from finetune.support.host import when_orphaned
from finetune.support.limits import text_size

_BATCH_CHARACTERS = 2**18


@dataclass(frozen=True)
class Outcome:
    examples: list[Example] = field(default_factory=list)
    problem: str | None = None
    too_long: int = 0  # its length, if it is over the limit and was not cut
    was_cut: bool = False
    was_split: bool = False
    is_chat: bool = False
    group: str | None = None  # its value of --group_by
    instructions: float = 0.0  # the share of its text that is system text and tools
    reward: float | None = None
    is_below: bool = False  # its reward is, of --min_reward


@dataclass(frozen=True)
class Encoder:
    chat: ChatEncoder
    fields: Fields
    max_length: int
    too_long: str
    group_by: str | None = None
    keeping: Keeping = field(default_factory=Keeping)

    def _group(self, record: Record) -> str | None:
        if not self.group_by:
            return None
        value = required(record.value, self.group_by, "--group_by")
        return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()

    def _fitted(self, whole: Outcome) -> Outcome:
        limit, longest = self.max_length, max(len(example.ids) for example in whole.examples)
        is_plain = all(example.is_plain for example in whole.examples)
        if longest <= limit:
            return whole
        if self.too_long in ("error", "drop"):
            return Outcome(too_long=longest, is_chat=not is_plain)
        if any(example.columns for example in whole.examples) or whole.reward is not None:
            return Outcome(
                problem=f"it has {longest:,} tokens, and what has a rating is never cut. Use --too_long drop"
            )
        if self.too_long == "split":
            if not is_plain:
                return Outcome(problem=f"it has {longest:,} tokens, and only plain text can be split. Pack it apart")
            return replace(whole, examples=[x for e in whole.examples for x in e.pieces(limit)], was_split=True)
        shorter = [e if len(e.ids) <= limit else self.chat.cut_middle(e, limit) for e in whole.examples]
        if not all(shorter):
            why = (
                "since it is plain text, with no prompt. Use --too_long split"
                if is_plain
                else "without cutting an answer"
            )
            return Outcome(problem=f"its {longest:,} tokens cannot be cut to {limit:,} {why}")
        return replace(whole, examples=[example for example in shorter if example], was_cut=True)

    def _outcome(self, record: Record) -> Outcome:
        value, reward, least = record.value, self.keeping.reward_of(record.value), self.keeping.min_reward
        if reward is not None and least is not None and reward < least:
            return Outcome(is_below=True, reward=reward)
        chats = conversations_of(value, self.fields)
        examples, *rejected = examples_of(value, chats, self.fields, self.chat)
        if rejected and (self.keeping.reward or self.keeping.advantage):
            raise BadRecord("it is a pair, and a reward is for one answer. Leave the flags for rewards out")
        if rejected:
            sides = ((True, examples), (False, rejected[0]))
            examples = [replace(each, columns={"chosen": chosen}) for chosen, side in sides for each in side]
        if self.keeping.keep or self.keeping.is_for_rollouts:
            examples = self.keeping.with_columns(value, examples, is_tokens=not chats)
        whole = Outcome(examples, group=self._group(record), reward=reward if self.keeping.is_for_rollouts else None)
        if not chats:
            return self._fitted(whole)
        fixed = text_size([chats[0].tools, [m for m in chats[0].messages if m["role"] == "system"]])
        share = fixed / max(1, text_size([chats[0].tools, chats[0].messages]))
        return self._fitted(replace(whole, is_chat=chats[0].text is None, instructions=share))

    def __call__(self, record: Record) -> Outcome:
        try:
            return Outcome(problem=record.problem) if record.problem else self._outcome(record)
        except BadRecord as error:
            return Outcome(problem=str(error))


def problem_of_form(record: Record, fields: Fields) -> str | None:
    """What is wrong with a record under any tokenizer."""
    try:
        if not record.problem:
            conversations_of(record.value, fields)
    except BadRecord as error:
        return str(error)
    return record.problem


_encoder: Encoder


def _start_worker(encoder: Encoder) -> None:
    global _encoder
    _encoder = encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    when_orphaned(lambda: os._exit(1))


def _encode(batch: list[Record]) -> list[Outcome]:
    return [_encoder(record) for record in batch]


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        size += record.size + 200
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def encode_all(
    records: Iterable[Record], encoder: Encoder, workers: int
) -> Generator[tuple[Record, Outcome], None, None]:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the workers are the parallelism
    # Forked workers share the parent's tokenizer and libraries, where fresh ones would each load their own.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (encoder,))
    flying: collections.deque[tuple[list[Record], Future[list[Outcome]]]] = collections.deque()
    try:
        for batch in _batches(records):
            flying.append((batch, pool.submit(_encode, batch)))
            if len(flying) > 2 * workers:
                done, outcomes = flying.popleft()
                yield from zip(done, outcomes.result(), strict=True)
        for done, outcomes in flying:
            yield from zip(done, outcomes.result(), strict=True)
    except BrokenProcessPool:
        raise UserError("A tokenizer process was killed, most likely for lack of memory. Lower --workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)
