"""A conversation -> the chat template's exact tokens, and which of them are targets."""

import bisect
import re
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np

from finetune.data.records.conversations import Conversation
from finetune.data.records.record import BadRecord
from finetune.data.records.rendering import Rendering
from finetune.data.records.replies import Replies, Span
from finetune.data.records.template import TEMPLATE_DATE, Template, template_text
from finetune.data.windows import WINDOW, tokenize
from finetune.support.limits import levels

_BREAK = "\ufdd0"  # a non-character. Inside a special token, it keeps the tokenizer from seeing one


@dataclass(frozen=True)
class Example:
    ids: np.ndarray
    mask: np.ndarray
    stop_ids: frozenset[int] = frozenset()  # the tokens that end its trained turns
    inner_ids: frozenset[int] = frozenset()  # special tokens in mid-answer, which must never be stop ids
    unused: frozenset[str] = frozenset()  # fields of its record
    columns: dict[str, Any] = field(default_factory=dict)  # each is one value, or a list with one for each target
    start: int = 0  # in its record's `input_ids`

    @property
    def is_plain(self) -> bool:
        """Whether every token that can be a target is one."""
        return bool(self.mask[1:].all())

    def pieces(self, length: int) -> list["Example"]:
        """Consecutive documents that hold all of a plain example's tokens."""
        parts = (self.ids[start : start + length] for start in range(0, len(self.ids), length))
        return [replace(self, ids=ids, mask=np.arange(len(ids)) > 0) for ids in parts]


def _broken(value: Any, tokens: re.Pattern[str]) -> Any:
    if isinstance(value, dict):
        return {key: _broken(item, tokens) for key, item in value.items()}
    if isinstance(value, list):
        return [_broken(item, tokens) for item in value]
    return tokens.sub(lambda token: token[0][0] + _BREAK + token[0][1:], value) if isinstance(value, str) else value


class ChatEncoder:
    def __init__(
        self,
        tokenizer: Any,
        template: str | dict[str, str] | None = None,
        today: date = TEMPLATE_DATE,
        last_turn_only: bool = False,
        split_turns: bool = False,
        special_tokens: str = "refuse",
    ) -> None:
        self.tokenizer, self.given, self.today = tokenizer, template, today
        self.last_turn_only, self.split_turns, self.special_tokens = last_turn_only, split_turns, special_tokens
        self.backend = tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.control = {n for n, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self._templates: dict[bool, Template] = {}

    def template(self, with_tools: bool) -> Template:
        if with_tools not in self._templates:
            text = template_text(self.tokenizer, self.given, with_tools)
            self._templates[with_tools] = Template(self.tokenizer, text, self.today)
        return self._templates[with_tools]

    @cached_property
    def _mending_backend(self) -> Any:
        """A copy of the tokenizer that drops each `_BREAK`, after it has looked for special tokens."""
        from tokenizers import Tokenizer, normalizers

        backend = Tokenizer.from_str(self.backend.to_str())
        backend.normalizer = normalizers.Sequence(
            [normalizers.Replace(_BREAK, ""), *filter(None, [backend.normalizer])]
        )
        return backend

    def _backend_for(self, text: str) -> Any:
        return self._mending_backend if self.special_tokens == "text" and _BREAK in text else self.backend

    def _guarded(self, chat: Conversation) -> Conversation:
        """Deal with text that spells one of the template's turn tokens."""
        if self.special_tokens == "token":
            return chat
        tokens = self.template(bool(chat.tools)).turn_tokens
        texts = (
            x for level in levels([chat.messages, chat.tools, chat.options, [*chat.extras.values()]]) for x in level
        )
        found = {token for text in texts if isinstance(text, str) for token in tokens.findall(text)}
        for token in sorted(found):
            as_text = _broken(token, tokens)
            if self.special_tokens != "text":
                raise BadRecord(
                    f"its text holds {token}, which would become the real token, and so forge a turn or stop an "
                    "answer. "
                    "Remove it, or add --special_tokens text to keep it as plain text, or --special_tokens token"
                )
            if self.backend.token_to_id(token) in self._mending_backend.encode(as_text, add_special_tokens=False).ids:
                raise BadRecord(f"this tokenizer cannot spell {token} as plain text. Remove it")
        parts = ("messages", "tools", "options", "extras") if found else ()
        return replace(chat, **{name: _broken(getattr(chat, name), tokens) for name in parts})

    def _mark(self, text: str, spans: list[Span]) -> Example:
        """Tracking offsets slows the tokenizer, so after a long prompt they come from the end of the text alone."""
        origin = spans[0].start - 256
        if origin > 4096 and len(text) < WINDOW:
            end = self._mark_by_offsets(text[origin:], [Span(s.start - origin, s.end - origin, s.ends) for s in spans])
            ids = np.array(self._backend_for(text).encode_batch_fast([text], add_special_tokens=False)[0].ids, np.int32)
            count = len(end.ids) - int(end.mask.argmax())
            if np.array_equal(ids[-count:], end.ids[-count:]):
                return replace(end, ids=ids, mask=np.r_[np.zeros(len(ids) - count, bool), end.mask[-count:]])
        return self._mark_by_offsets(text, spans)

    def _mark_by_offsets(self, text: str, spans: list[Span]) -> Example:
        ids, starts, ends = tokenize(self._backend_for(text), text).T.copy()
        mask, endings = np.zeros(len(ids), bool), []
        for span in spans:
            stop = bisect.bisect_left(starts, span.end)
            mask[bisect.bisect_right(ends, span.start) : stop] = True
            endings += [stop - 1] if span.ends else []
        mask[0] = False
        inner = mask.copy()
        inner[endings] = False
        return Example(
            ids, mask, frozenset(ids[endings].tolist()), frozenset(self.control.intersection(ids[inner].tolist()))
        )

    def _plain(self, text: str) -> Example:
        probe, end = self.backend.encode("a", add_special_tokens=True), self.tokenizer.eos_token_id
        own = [n for n, part in enumerate(probe.sequence_ids) if part is not None]
        ids = np.r_[probe.ids[: own[0]], tokenize(self.backend, text)[:, 0], probe.ids[own[-1] + 1 :]]
        ids = (ids if end in (None, ids[-1]) else np.r_[ids, end]).astype(np.int32)
        return Example(ids, np.arange(len(ids)) > 0)

    def encode(self, chat: Conversation) -> list[Example]:
        """One example, and one more wherever the template later rewrites a turn or its prompt."""
        if chat.text is not None:
            return [replace(self._plain(chat.text), unused=chat.unused)]
        rendering = Rendering(self.template(bool(chat.tools)), chat := self._guarded(chat))
        unused = chat.unused | rendering.check_context()
        turns = chat.trained_turns[-1:] if self.last_turn_only else chat.trained_turns
        for turn, refusal in sorted(rendering.missing_from_answers(set(turns)).items()):
            if turn == len(chat.messages) - 1 or turn not in turns:
                raise refusal
            if even_then := Rendering(rendering.template, chat.up_to(turn)).missing_from_answers({turn}).get(turn):
                raise even_then
            if not self.split_turns:
                raise BadRecord(
                    f"the chat template leaves out part of turn {turn + 1}, such as its reasoning, once a later turn "
                    "follows. Add --split_turns to train such a turn as an example of its own, or --last_turn_only"
                )
        return [replace(self._mark(*each), unused=unused) for each in Replies(rendering).examples(turns)]

    def prompt(self, chat: Conversation, turn: int) -> np.ndarray:
        """What a model is given before it writes a turn."""
        text = Replies(Rendering(self.template(bool(chat.tools)), self._guarded(chat).up_to(turn))).reply(turn).prompt
        return tokenize(self._backend_for(text), text)[:, 0].copy()

    def cut_middle(self, example: Example, limit: int) -> Example | None:
        """Shorten the longest stretch of prompt text. None if that is not enough.

        The cut is rounded to a 128th of the limit, so that the claims about one book mostly get the same cut and still
        share it.
        """
        fixed = example.mask | np.isin(example.ids, list(self.control))
        edges = np.flatnonzero(np.r_[True, fixed, True])
        longest = int(np.diff(edges).argmax())
        start, room = int(edges[longest]), int(edges[longest + 1] - edges[longest] - 1)
        unit, excess = max(1, limit // 128), len(example.ids) - limit
        if excess > room - 2:
            return None
        cut = min(room - 2, -(-excess // unit) * unit)
        head = max(1, min(limit // 2 if room - cut > limit * 3 // 4 else (room - cut) // 2, room - cut - 1))
        remaining = np.r_[: start + head, start + head + cut : len(example.ids)]
        return replace(example, ids=example.ids[remaining], mask=example.mask[remaining])
