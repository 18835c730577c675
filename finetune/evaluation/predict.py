"""Held-out records -> predictions, shared among ranks by book, and kept on disk as they come."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from tqdm import tqdm

from finetune.batching.order import members
from finetune.data.groups import join_marked, prefix_marks
from finetune.data.records.conversations import to_conversation
from finetune.data.records.fields import Fields, normal_name
from finetune.data.records.record import BadRecord, Record
from finetune.data.records.tokens import ChatEncoder, Example
from finetune.errors import UserError
from finetune.evaluation.models import Candidate
from finetune.evaluation.prefix_cache import PrefixCache
from finetune.parallel.world import World
from finetune.storage import append_line, digest, read_lines, write_lines

_SHORT = 500  # characters of a record's own field that a prediction repeats


@dataclass(frozen=True)
class Question:
    place: str
    prompt: np.ndarray
    examples: list[Example]
    reference: str
    fields: dict[str, Any]


def _question(record: Record, encoder: ChatEncoder, fields: Fields) -> Question:
    if record.problem:
        raise BadRecord(record.problem)
    chat = to_conversation(record.value, fields)
    if chat.text is not None:
        raise BadRecord("it is plain text, with no answer to judge")
    last = max(turn for turn, message in enumerate(chat.messages) if message["role"] == "assistant")
    own = record.value.items() if isinstance(record.value, dict) else ()
    short = {normal_name(k): v for k, v in own if isinstance(v, str | int | float) and len(str(v)) <= _SHORT}
    return Question(
        record.place, encoder.prompt(chat, last), encoder.encode(chat), chat.messages[last]["content"], short
    )


def read_questions(records: Iterable[Record], encoder: ChatEncoder, fields: Fields) -> list[Question]:
    questions = []
    for record in records:
        try:
            questions.append(_question(record, encoder, fields))
        except BadRecord as error:
            raise UserError(f"{record.place}: {error}. Mend or remove the record.") from None
    if not questions:
        raise UserError("The data holds no record. Check --data.")
    return questions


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


def predict(
    candidate: Candidate,
    encoder: ChatEncoder,
    questions: list[Question],
    limit: int,
    dtype: torch.dtype,
    folder: Path,
    world: World,
) -> list[dict[str, Any]]:
    """Return a prediction for each question. Those on disk are named by all that decides them, and are used again."""
    content = xxhash.xxh3_64()
    for question in questions:
        for array in (question.prompt, *(part for e in question.examples for part in (e.ids, e.mask))):
            content.update(array.tobytes())
    key = digest([candidate.saved.fingerprint(), content.hexdigest(), limit, str(dtype)])

    def on_disk() -> dict[int, dict[str, Any]]:
        return {line["index"]: line for path in folder.glob(f"{key}-*.jsonl") for line in read_lines(path)}

    done = world.first(on_disk)
    mine, part = (
        _share(questions, [n for n in range(len(questions)) if n not in done], world),
        folder / f"{key}-{world.rank}.jsonl",
    )

    def work() -> list[dict[str, Any]]:
        if not mine:
            return []
        lines, cache, stops = (
            read_lines(part),
            PrefixCache(candidate.load(world.device, dtype), candidate.saved.spec.marker),
            candidate.stop_ids(),
        )
        write_lines(part, lines)  # without any line that a kill has torn
        for number in tqdm(mine, "Evaluating", unit="example", disable=True if world.rank else None):
            question = questions[number]
            loss = sum(float(cache.losses(example).sum()) for example in question.examples)
            reply, cut_off = cache.generate(
                question.prompt, stops.union(*(e.stop_ids - e.inner_ids for e in question.examples)), limit
            )
            targets, text = sum(int(e.mask.sum()) for e in question.examples), encoder.backend.decode(reply, False)
            lines.append(
                {"index": number, "reply": text, "cut_off": cut_off, "loss_sum": loss, "target_tokens": targets}
            )
            append_line(part, lines[-1])
        return lines

    done |= {line["index"]: line for lines in world.each(work) for line in lines}
    return [done[number] for number in range(len(questions))]
