"""This module turns records into examples, on all the cores that the job may use.

An `Encoder` takes one record through every step, and gives its `Outcome`. `encode_all` runs the encoder in worker
processes. It keeps the records' order, and has a bounded amount of text in flight.
"""

import collections
import contextlib
import multiprocessing
import os
import signal
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import xxhash

from finetune.data.records.calls import sample_call_ending
from finetune.data.records.conversations import Conversation
from finetune.data.records.fields import Fields, listed
from finetune.data.records.forms import conversations_of, examples_of
from finetune.data.records.keeping import Keeping, required, temperature_of
from finetune.data.records.prompts import prompt_and_conversations, unanswered_conversations
from finetune.data.records.record import BadRecord, NoPair, Record
from finetune.data.records.teacher import with_teacher_prompt
from finetune.data.records.tokenized import CHECKSUM, SAMPLED_TURNS
from finetune.data.records.tokens import ChatEncoder, Example
from finetune.support.errors import UserError
from finetune.support.limits import levels, text_size
from finetune.support.workers import begin_as_worker, forking

_BATCH_CHARACTERS = 2**18  # A worker is sent about this much at a time.
_RECORD_OVERHEAD = 200  # Each record counts as this many characters more, so that a batch of tiny ones stays small.
_NAMED_DOCUMENT = 2**13  # A record that names a document counts as this many characters more.
# A batch grows up to this size while its records open alike, since each worker tokenizes such an opening only once.
_SHARING_BATCH_CHARACTERS = 2**24
_BATCHES_PER_WORKER = 2  # This bounds the batches in flight.


@dataclass(frozen=True)
class Outcome:
    """What became of one record.

    Attributes:
        examples: The record's examples. A record that was refused or left out has none.
        problem: Why the record was refused.
        too_long: The record's length in tokens, if that is over the limit and it was not shortened. Otherwise 0.
        was_shortened: True if the middle of a prompt was removed to fit the limit.
        was_split: True if a plain text was split into several examples to fit the limit.
        is_chat: True if the record is a chat.
        group: The record's value of the --group_by field.
        instructions: The fraction of the record's text that is system text and tools.
        reward: The record's reward, if it is a rollout or is below --min_reward.
        is_below_min_reward: True if the reward is below --min_reward.
        unpaired: Why a sound record gives no pair.
        prompt: A name for a rollout's prompt, if it is known. Only rollouts of one prompt are compared.
        temperature: The temperature of a rollout that brings its sampler's log-probabilities, if it states one.
        document: The file that the record names under --documents.
    """

    examples: list[Example] = field(default_factory=list)
    problem: str | None = None
    too_long: int = 0
    was_shortened: bool = False
    was_split: bool = False
    is_chat: bool = False
    group: str | None = None
    instructions: float = 0.0
    reward: float | None = None
    is_below_min_reward: bool = False
    unpaired: str | None = None
    prompt: int | None = None
    temperature: float | None = None
    document: Path | None = None


def group_of(value: Any, group_by: str) -> str:
    name = required(value, group_by, "--group_by")
    if isinstance(name, float) and name.is_integer():  # 7.0 and 7 name the same group.
        name = int(name)
    return str(name).strip()


def name_of_prompt(messages: list[dict[str, Any]]) -> int:
    """Return a hash of what some turns say, however they are spaced."""
    words = [(message["role"], message["content"].split()) for message in messages]
    return xxhash.xxh3_64_intdigest(repr(words).encode())


def _prompt_of(value: Any, chats: list[Conversation], first: Example) -> int | None:
    """Return a name for all that a rollout was given before its first answer. Plain text has no prompt."""
    if chats and chats[0].text is None:
        return name_of_prompt(chats[0].messages[: chats[0].trained_turns[0]])
    if isinstance(value, dict) and CHECKSUM in value and "messages" in value:
        # A line of `generate` may have its tokens or only its text, and both must get the same name.
        return name_of_prompt(listed(value["messages"], "'messages'")[: -int(value.get(SAMPLED_TURNS) or 1)])
    return None if first.is_plain else xxhash.xxh3_64_intdigest(first.ids[: first.mask.argmax()].tobytes())


def _instruction_fraction(chat: Conversation) -> float:
    """Return the fraction of a chat's text that is system text and tools."""
    system_turns = [message for message in chat.messages if message["role"] == "system"]
    return text_size([chat.tools, system_turns]) / max(1, text_size([chat.tools, chat.messages]))


def _about_the_chat(outcome: Outcome, chats: list[Conversation]) -> Outcome:
    if not chats:
        return outcome
    chat = chats[0]
    return replace(outcome, is_chat=chat.text is None, instructions=_instruction_fraction(chat), document=chat.document)


@dataclass(frozen=True)
class Encoder:
    """Calling an encoder with a record returns the record's `Outcome`, also if the record is bad."""

    chat: ChatEncoder
    fields: Fields
    max_length: int
    too_long: str  # The value of --too_long says what happens to a record of more than `max_length` tokens.
    group_by: str | None = None
    keeping: Keeping = field(default_factory=Keeping)
    asks: bool = False  # If True, each record is a prompt of an online run, and needs no answer.

    def _group(self, record: Record) -> str | None:
        return group_of(record.value, self.group_by) if self.group_by else None

    def _fitted(self, whole: Outcome) -> Outcome:
        """Apply the limit on length, in the way that --too_long asks for."""
        limit = self.max_length
        longest = max(len(example.ids) for example in whole.examples)
        is_plain = all(example.is_plain for example in whole.examples)
        if longest <= limit:
            return whole
        if self.too_long in ("error", "drop"):
            return replace(whole, examples=[], too_long=longest, is_chat=not is_plain)
        if any(example.columns for example in whole.examples) or whole.reward is not None:
            problem = f"it has {longest:,} tokens, and a record of its kind is never cut. Use --too_long drop"
            return replace(whole, examples=[], problem=problem)
        if self.too_long == "split":
            if not is_plain:
                return Outcome(problem=f"it has {longest:,} tokens, and only plain text can be split. Pack it apart")
            documents = [document for example in whole.examples for document in example.pieces(limit)]
            return replace(whole, examples=documents, was_split=True)

        shortened = []
        for example in whole.examples:
            fitting = example if len(example.ids) <= limit else self.chat.cut_middle(example, limit)
            if fitting is None:
                why = "without cutting an answer"
                if is_plain:
                    why = "since it is plain text, with no prompt. Use --too_long split"
                return Outcome(problem=f"its {longest:,} tokens cannot be cut to {limit:,} {why}")
            shortened.append(fitting)
        return replace(whole, examples=shortened, was_shortened=True)

    def _examples(self, record: Record, chats: list[Conversation]) -> list[Example]:
        """Return the record's examples, with their columns."""
        keeping = self.keeping
        sides = examples_of(record.value, chats, self.fields, self.chat)
        examples = sides[0]
        if len(sides) > 1:
            if keeping.reward or keeping.advantage:
                raise BadRecord("it is a pair, and a reward is for one answer. Leave the flags for rewards out")
            chosen, rejected = sides
            examples = [replace(example, columns={"chosen": True}) for example in chosen]
            examples += [replace(example, columns={"chosen": False}) for example in rejected]
        if keeping.keep or keeping.is_for_rollouts:
            examples = keeping.with_columns(record.value, examples, is_tokens=not chats)
        return with_teacher_prompt(record.value, chats, examples, self.fields, self.chat)

    def _outcome_of_prompt(self, record: Record) -> Outcome:
        prompt, chats = prompt_and_conversations(record, self.fields, self.chat)
        example = prompt.as_example()
        if "tools" in self.fields.options:
            example = replace(example, stop_ids=example.stop_ids | sample_call_ending(self.chat))
        whole = Outcome([example], group=self._group(record))
        return self._fitted(_about_the_chat(whole, chats))

    def _outcome(self, record: Record) -> Outcome:
        if self.asks:
            return self._outcome_of_prompt(record)
        reward = self.keeping.reward_of(record.value)
        min_reward = self.keeping.min_reward
        if reward is not None and min_reward is not None and reward < min_reward:
            return Outcome(is_below_min_reward=True, reward=reward)
        chats = conversations_of(record.value, self.fields)
        examples = self._examples(record, chats)
        whole = Outcome(examples, group=self._group(record), reward=reward if self.keeping.is_for_rollouts else None)
        whole = _about_the_chat(whole, chats)
        if whole.reward is not None:
            whole = replace(whole, prompt=_prompt_of(record.value, chats, examples[0]))
        if "sampler" in examples[0].columns:
            whole = replace(whole, temperature=temperature_of(record.value))
        return self._fitted(whole)

    def _refused(self, record: Record, problem: str) -> Outcome:
        """A rollout that is set aside keeps its reward, since the others of its group are still compared with it."""
        if self.keeping.is_for_rollouts:
            with contextlib.suppress(BadRecord):
                return Outcome(problem=problem, group=self._group(record), reward=self.keeping.reward_of(record.value))
        return Outcome(problem=problem)

    def __call__(self, record: Record) -> Outcome:
        if record.problem:
            return Outcome(problem=record.problem)
        if record.unpaired:
            return Outcome(unpaired=record.unpaired)
        try:
            return self._outcome(record)
        except NoPair as tie:
            return Outcome(unpaired=str(tie))
        except BadRecord as error:
            return self._refused(record, str(error))


def problem_of_form(record: Record, fields: Fields, is_prompt: bool = False) -> str | None:
    """Return what is wrong with a record under any tokenizer, or None."""
    try:
        if not record.problem:
            (unanswered_conversations if is_prompt else conversations_of)(record.value, fields)
    except NoPair:
        return None
    except BadRecord as error:
        return str(error)
    return record.problem


_encoder: Encoder  # Each worker process sets this as it starts.


def _start_worker(encoder: Encoder) -> None:
    global _encoder
    _encoder = encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    begin_as_worker()


def _encode(batch: list[Record]) -> list[Outcome]:
    return [_encoder(record) for record in batch]


def _excerpt(record: Record) -> str:
    """Return a few words from well inside a record's longest text, or nothing if that text is short."""
    texts = [item for level in levels(record.value) for item in level if isinstance(item, str)]
    return max(texts, key=len, default="")[4096:4160]


def _batches(records: Iterable[Record], overhead: int) -> Iterator[list[Record]]:
    batch: list[Record] = []
    size = 0
    for record in records:
        if size >= _BATCH_CHARACTERS:
            excerpt = _excerpt(record)
            opens_alike = excerpt and excerpt == _excerpt(batch[-1])
            if not opens_alike or size >= _SHARING_BATCH_CHARACTERS:
                yield batch
                batch = []
                size = 0
        batch.append(record)
        size += record.size + overhead
    if batch:
        yield batch


def encode_all(
    records: Iterable[Record], encoder: Encoder, workers: int
) -> Generator[tuple[Record, Outcome], None, None]:
    """Yield each record with its outcome, in the order of `records`."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The workers already use the cores.
    # Forked workers share the parent's tokenizer and libraries, where fresh ones would each load their own.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (encoder,))
    in_flight: collections.deque[tuple[list[Record], Future[list[Outcome]]]] = collections.deque()
    try:
        for batch in _batches(records, _NAMED_DOCUMENT if encoder.fields.documents else _RECORD_OVERHEAD):
            with forking():  # The first batch starts the workers.
                in_flight.append((batch, pool.submit(_encode, batch)))
            if len(in_flight) > _BATCHES_PER_WORKER * workers:
                done, outcomes = in_flight.popleft()
                yield from zip(done, outcomes.result(), strict=True)
        for done, outcomes in in_flight:
            yield from zip(done, outcomes.result(), strict=True)
    except BrokenProcessPool:
        raise UserError("A tokenizer process was killed, most likely for lack of memory. Lower --workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)
