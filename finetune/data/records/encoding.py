"""Records -> examples, on all the cores that the job may use, in order and with a bounded amount in flight."""

import collections
import multiprocessing
import os
import signal
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field, replace

from finetune.data.records.conversations import to_conversation
from finetune.data.records.fields import Fields, is_empty, lowered
from finetune.data.records.record import BadRecord, Record
from finetune.data.records.tokenized import is_tokenized, read_tokenized
from finetune.data.records.tokens import ChatEncoder, Example
from finetune.errors import UserError
from finetune.host import when_orphaned
from finetune.limits import text_size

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


@dataclass(frozen=True)
class Encoder:
    chat: ChatEncoder
    fields: Fields
    max_length: int
    too_long: str
    group_by: str | None = None

    def _group(self, record: Record) -> str | None:
        """The record's value of `group_by`, which may name a field inside another, as `meta.task` does."""
        if not self.group_by:
            return None
        value = record.value
        fields = lowered(value, "a record") if isinstance(value, dict) else {}
        for name in [self.group_by] if self.group_by in fields else self.group_by.split("."):
            value = lowered(value, "a record").get(name) if isinstance(value, dict) else None
        if is_empty(value):
            raise BadRecord(f"it has no '{self.group_by}' for --group_by. Its fields: {', '.join(fields) or 'none'}")
        return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()

    def _fitted(self, whole: Outcome) -> Outcome:
        limit, longest = self.max_length, max(len(example.ids) for example in whole.examples)
        is_plain = all(example.is_plain for example in whole.examples)
        if longest <= limit:
            return whole
        if self.too_long in ("error", "drop"):
            return Outcome(too_long=longest, is_chat=not is_plain)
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

    def __call__(self, record: Record) -> Outcome:
        if record.problem:
            return Outcome(problem=record.problem)
        try:
            if is_tokenized(record.value, self.fields):
                return self._fitted(
                    Outcome(read_tokenized(record.value, self.fields, self.chat), group=self._group(record))
                )
            chat = to_conversation(record.value, self.fields)
            fixed = text_size([chat.tools, [m for m in chat.messages if m["role"] == "system"]])
            share = fixed / max(1, text_size([chat.tools, chat.messages]))
            return self._fitted(
                Outcome(
                    self.chat.encode(chat), is_chat=chat.text is None, group=self._group(record), instructions=share
                )
            )
        except BadRecord as error:
            return Outcome(problem=str(error))


def problem_of_form(record: Record, fields: Fields) -> str | None:
    """What is wrong with a record under any tokenizer."""
    try:
        if not record.problem and not is_tokenized(record.value, fields):
            to_conversation(record.value, fields)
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
