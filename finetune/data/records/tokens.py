"""A conversation -> the chat template's exact tokens, and which of them are targets.

To find a turn in the rendered text, the conversation is rendered again with a marker in place of that turn. What comes
before and after the marker brackets it. That needs no generation tags, and no search for words that the user may also
have said.
"""

import bisect
import json
import os
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np

from finetune.data.records.conversations import BadRecord, Conversation
from finetune.errors import UserError, first_line

TEMPLATE_DATE = date(2024, 7, 26)  # what Llama 3.1's template says when it is given no date
_MARKER = "\ue000turn\ue001"


@dataclass(frozen=True)
class Example:
    ids: np.ndarray
    mask: np.ndarray
    stop_ids: frozenset[int] = frozenset()


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _common_start(a: str, b: str) -> int:
    return len(b) if a.startswith(b) else len(os.path.commonprefix([a, b]))  # noqa: RUF071 (not paths)


def _stopped_clock(today: date) -> str:
    """Jinja that shadows the template's `strftime_now`. transformers 5 lets no function be passed in its place."""
    codes = [f"%{code}" for code in (*"aAbBdeFHIjmMpSuwyY", "-d", "-m")]
    values = json.dumps([[code, today.strftime(code)] for code in codes])
    return (
        "{% macro strftime_now(format) %}{% set out = namespace(text=format) %}{% for code, value in " + values + " %}"
        "{% set out.text = out.text | replace(code, value) %}{% endfor %}{{ out.text }}{% endmacro %}{{ '' }}"
    )


class _Rewritten(BadRecord):
    """The template leaves out part of an assistant turn."""


class ChatEncoder:
    def __init__(
        self,
        tokenizer: Any,
        template: str | None = None,
        today: date = TEMPLATE_DATE,
        last_turn_only: bool = False,
        split_turns: bool = False,
    ) -> None:
        self.tokenizer, self.template, self.clock = tokenizer, template, _stopped_clock(today)
        self.last_turn_only, self.split_turns = last_turn_only, split_turns
        self.backend = tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.control = {n for n, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}

    def render(self, messages: list[dict[str, Any]], tools: Any, prompt: bool = False) -> str:
        if not (self.template or self.tokenizer.chat_template):
            raise UserError(
                "The tokenizer has no chat template, as is usual for a base model. Give --chat_template FILE."
            )
        try:
            template = self.tokenizer.get_chat_template(self.template, tools)
            template = self.clock * ("strftime_now" in template) + template
            options = {"tools": tools, "chat_template": template, "add_generation_prompt": prompt}
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRecord(f"the chat template refuses it: {first_line(error)}") from None

    def _around(self, chat: Conversation, turn: int) -> tuple[str, str]:
        message = {
            key: value for key, value in chat.messages[turn].items() if key not in ("tool_calls", "reasoning_content")
        }
        messages = [*chat.messages[:turn], {**message, "content": _MARKER}, *chat.messages[turn + 1 :]]
        before, found, after = self.render(messages, chat.tools).partition(_MARKER)
        if not found:
            raise BadRecord(
                f"the chat template leaves out turn {turn + 1} ({message['role']}). "
                "Move its text to another turn, or give a --chat_template that shows it"
            )
        return before, after

    def _call_span(self, chat: Conversation, text: str, turn: int) -> tuple[int, int]:
        """For templates such as Mistral's, which refuse an ordinary answer where a tool call must stand."""
        users = [n for n, message in enumerate(chat.messages) if n > turn and message["role"] == "user"]
        rest = chat.messages[users[0] :] if users else []
        before, after = self._around(Conversation([*chat.messages[: turn + 1], *rest], chat.tools), turn)
        start, closing = _common_start(text, before), self.backend.encode(after.lstrip(), add_special_tokens=False)
        end = text.find(after.lstrip()[: closing.offsets[0][1]], start) if closing.ids else -1
        return start, len(text) if end < 0 else end

    def _span(self, chat: Conversation, text: str, turn: int) -> tuple[int, int]:
        """Where an assistant turn's own text lies."""
        message = chat.messages[turn]
        try:
            before, after = self._around(chat, turn)
        except BadRecord:
            if "tool_calls" not in message:
                raise
            start, end = self._call_span(chat, text, turn)
        else:
            start = _common_start(text, before)
            if start < len(before) and turn:  # the template treats reasoning or a tool call in its own way
                prompt = self.render(chat.messages[:turn], chat.tools, prompt=True)
                start = len(prompt) if text.startswith(prompt) else start
            end = len(text) - _common_start(text[start:][::-1], after[::-1])
        shown = _squeezed(text[start:end])
        for call in message.get("tool_calls", ()):
            if _squeezed(call["function"]["name"]) not in shown:
                raise BadRecord(
                    f"the chat template leaves out the tool call in turn {turn + 1}. Give one that shows it"
                )
        # A prompt that ends by opening the reasoning, or an empty reasoning block, may have taken the first tag.
        said = (_squeezed(message.get(key, "")) for key in ("content", "reasoning_content"))
        if not all(part.removeprefix("<think>").removeprefix("</think>") in shown for part in said):
            raise _Rewritten(f"the chat template leaves out part of turn {turn + 1}, such as its reasoning")
        return start, end

    def _mark(self, text: str, spans: list[tuple[int, int]]) -> Example:
        """Tracking offsets slows the tokenizer, so after a long prompt they come from the end of the text alone."""
        origin = spans[0][0] - 256
        if origin > 4096:
            end = self._mark_by_offsets(text[origin:], [(start - origin, stop - origin) for start, stop in spans])
            ids = np.array(self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids, np.int32)
            count = len(end.ids) - int(end.mask.argmax())
            if np.array_equal(ids[-count:], end.ids[-count:]):
                return Example(ids, np.r_[np.zeros(len(ids) - count, bool), end.mask[-count:]], end.stop_ids)
        return self._mark_by_offsets(text, spans)

    def _mark_by_offsets(self, text: str, spans: list[tuple[int, int]]) -> Example:
        (encoding,) = self.backend.encode_batch([text], add_special_tokens=False)
        ids = np.array(encoding.ids, np.int32)
        mask, stops, tokens = np.zeros(len(ids), bool), set(), range(len(ids))
        for start, end in spans:
            first = bisect.bisect_right(tokens, start, key=lambda i: encoding.token_to_chars(i)[1])
            last = bisect.bisect_left(tokens, end, key=lambda i: encoding.token_to_chars(i)[0])
            closing = last
            while closing < len(ids) and ids[closing] not in self.control:
                if text[slice(*encoding.token_to_chars(closing))].strip():
                    break
                closing += 1
            cut_into = last > first and encoding.token_to_chars(last - 1)[1] > end
            if cut_into and ids[last - 1] in self.control:  # the turn ends in another way than the marker's did
                closing = last - 1
            if closing == len(ids) or ids[closing] not in self.control:
                raise BadRecord(
                    "the chat template ends an answer with no special token, so the model would never learn to stop. "
                    "Give a --chat_template that puts {{ eos_token }} after each answer"
                )
            mask[first : closing + 1] = True
            stops.add(int(ids[closing]))
        mask[0] = False
        return Example(ids, mask, frozenset(stops))

    def _plain(self, text: str) -> Example:
        ids, end = self.backend.encode_batch([text], add_special_tokens=True)[0].ids, self.tokenizer.eos_token_id
        if end is not None and ids[-1:] != [end]:
            ids.append(end)
        return Example(np.array(ids, np.int32), np.arange(len(ids)) > 0)

    def encode(self, chat: Conversation) -> list[Example]:
        """One example, and with `split_turns` one more for each turn that the template later rewrites."""
        if chat.text is not None:
            return [self._plain(chat.text)]
        text = self.render(chat.messages, chat.tools)
        for turn, message in enumerate(chat.messages):
            if message["role"] != "assistant" and message["content"].strip() not in text:
                self._around(chat, turn)  # it may only have been escaped
        turns = [n for n, m in enumerate(chat.messages) if m["role"] == "assistant" and n not in chat.untrained]
        spans, examples = [], []
        for turn in turns[-1:] if self.last_turn_only else turns:
            try:
                spans.append(self._span(chat, text, turn))
            except _Rewritten as error:
                if turn == len(chat.messages) - 1:
                    raise BadRecord(f"{error}. Give a --chat_template that shows it") from None
                if not self.split_turns:
                    raise BadRecord(
                        f"{error}, once a later turn follows. "
                        "Add --split_turns to train such a turn as an example of its own, or --last_turn_only"
                    ) from None
                examples += self.encode(Conversation(chat.messages[: turn + 1], chat.tools, frozenset(range(turn))))
        return examples + ([self._mark(text, spans)] if spans else [])

    def prompt(self, chat: Conversation, turn: int) -> np.ndarray:
        """What a model is given before it writes a turn, with whatever training gave it, such as an empty thought."""
        asked, text = (
            self.render(chat.messages[:turn], chat.tools, prompt=True),
            self.render(chat.messages[: turn + 1], chat.tools),
        )
        given = text[: self._span(Conversation(chat.messages[: turn + 1], chat.tools), text, turn)[0]]
        longer = given.startswith(asked) and given[len(asked) :].strip()
        return np.array(self.backend.encode(given if longer else asked, add_special_tokens=False).ids, np.int32)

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
        kept = np.r_[: start + head, start + head + cut : len(example.ids)]
        return Example(example.ids[kept], example.mask[kept], example.stop_ids)
