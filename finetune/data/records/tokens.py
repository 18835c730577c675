"""A conversation -> the chat template's exact tokens, and which of them are targets."""

import bisect
import re
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np

from finetune.data.records.conversations import Conversation
from finetune.data.records.record import BadRecord
from finetune.data.records.rendering import Rendering, Span
from finetune.data.records.template import TEMPLATE_DATE, Template, template_text
from finetune.limits import levels

_BREAK = "\ufdd0"  # a non-character. Inside a special token, it keeps the tokenizer from seeing one


@dataclass(frozen=True)
class Example:
    ids: np.ndarray
    mask: np.ndarray
    stop_ids: frozenset[int] = frozenset()  # the tokens that end its trained turns
    inner_ids: frozenset[int] = frozenset()  # special tokens in mid-answer, which must never be stop ids
    unused: frozenset[str] = frozenset()  # fields of its record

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
        if origin > 4096:
            end = self._mark_by_offsets(text[origin:], [Span(s.start - origin, s.end - origin, s.ends) for s in spans])
            ids = np.array(self._backend_for(text).encode_batch_fast([text], add_special_tokens=False)[0].ids, np.int32)
            count = len(end.ids) - int(end.mask.argmax())
            if np.array_equal(ids[-count:], end.ids[-count:]):
                return replace(end, ids=ids, mask=np.r_[np.zeros(len(ids) - count, bool), end.mask[-count:]])
        return self._mark_by_offsets(text, spans)

    def _mark_by_offsets(self, text: str, spans: list[Span]) -> Example:
        (encoding,) = self._backend_for(text).encode_batch([text], add_special_tokens=False)
        ids, offsets = np.array(encoding.ids, np.int32), encoding.offsets
        mask, endings = np.zeros(len(ids), bool), []
        for span in spans:
            first = bisect.bisect_right(offsets, span.start, key=lambda pair: pair[1])
            stop = bisect.bisect_left(offsets, span.end, key=lambda pair: pair[0])
            mask[first:stop] = True
            endings += [stop - 1] if span.ends else []
        mask[0] = False
        inner = mask.copy()
        inner[endings] = False
        return Example(
            ids, mask, frozenset(ids[endings].tolist()), frozenset(self.control.intersection(ids[inner].tolist()))
        )

    def _plain(self, text: str) -> Example:
        ids, end = self.backend.encode_batch([text], add_special_tokens=True)[0].ids, self.tokenizer.eos_token_id
        if end is not None and ids[-1:] != [end]:
            ids.append(end)
        return Example(np.array(ids, np.int32), np.arange(len(ids)) > 0)

    def encode(self, chat: Conversation) -> list[Example]:
        """One example, and with `split_turns` one more for each turn that the template later rewrites."""
        if chat.text is not None:
            return [replace(self._plain(chat.text), unused=chat.unused)]
        return self._encode(self._guarded(chat))

    def _encode(self, chat: Conversation) -> list[Example]:
        rendering = Rendering(self.template(bool(chat.tools)), chat)
        unused = chat.unused | rendering.check_context()
        turns = [n for n, m in enumerate(chat.messages) if m["role"] == "assistant" and n not in chat.untrained]
        trained = set(turns[-1:] if self.last_turn_only else turns)
        missing, examples = rendering.missing_from_answers(trained), []
        for turn, refusal in sorted(missing.items()):
            if turn == len(chat.messages) - 1 or turn not in trained:
                raise refusal
            examples += self._encode(chat.up_to(turn))  # refused if the template does not show it even then
            if not self.split_turns:
                raise BadRecord(
                    f"the chat template leaves out part of turn {turn + 1}, such as its reasoning, once a later turn "
                    "follows. Add --split_turns to train such a turn as an example of its own, or --last_turn_only"
                )
        spans = [span for turn in sorted(trained - missing.keys()) for span in rendering.spans(turn)]
        return examples + ([replace(self._mark(rendering.text, spans), unused=unused)] if spans else [])

    def prompt(self, chat: Conversation, turn: int) -> np.ndarray:
        """What a model is given before it writes a turn, with whatever training gave it, such as an empty thought."""
        rendering = Rendering(self.template(bool(chat.tools)), self._guarded(chat).up_to(turn))
        asked = rendering.render(rendering.chat.messages[:turn], prompt=True)
        given = rendering.text[: rendering.start(turn)]
        text = given if given.startswith(asked) and given[len(asked) :].strip() else asked
        return np.array(self._backend_for(text).encode(text, add_special_tokens=False).ids, np.int32)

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
