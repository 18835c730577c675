"""This module turns a conversation into the chat template's exact tokens, and says which of them are targets.

An example has the tokens of its whole text, as a server would make them. `replies` gives the characters of each
reply, and every token that overlaps such a range is a target.
"""

import bisect
import re
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np

from finetune.data.openings import Openings
from finetune.data.records.conversations import Conversation
from finetune.data.records.record import BadRecord
from finetune.data.records.rendering import Rendering
from finetune.data.records.replies import Replies, Span
from finetune.data.records.template import TEMPLATE_DATE, Template, template_text
from finetune.data.windows import WINDOW, tokenize
from finetune.support.limits import levels

# This is a Unicode non-character. Put inside a special token's text, it keeps the tokenizer from seeing that token.
_BREAK = "\ufdd0"
# This non-character stands in for an empty answer while a chat is rendered, so that the answer's place can be found.
_NOTHING = "\ufdd1"
_LONG_PROMPT = 4096  # Offsets are not tracked through a prompt if that saves more than this many characters.
_LEAD_IN = 256  # Tracking then starts this many characters before the first reply.
_ROUNDING_STEPS = 128  # `cut_middle` removes a multiple of the limit divided by this.


@dataclass(frozen=True)
class Example:
    """One sequence of tokens to train on.

    Attributes:
        ids: The tokens, as int32 [tokens].
        mask: True for each token that is a target, as bool [tokens]. The first token never is one.
        stop_ids: The tokens that end the trained turns.
        inner_ids: The special tokens in the middle of answers, which must never be stop ids.
        unused: The names of the record's fields that were left out.
        columns: The kept fields. Each is one value, or a list with a value for each target.
        start: The position of the first token in the record's `input_ids`, if the record was tokens.
    """

    ids: np.ndarray
    mask: np.ndarray
    stop_ids: frozenset[int] = frozenset()
    inner_ids: frozenset[int] = frozenset()
    unused: frozenset[str] = frozenset()
    columns: dict[str, Any] = field(default_factory=dict)
    start: int = 0

    @property
    def is_plain(self) -> bool:
        """True if every token that can be a target is one."""
        return bool(self.mask[1:].all())

    def pieces(self, length: int) -> list["Example"]:
        """Split a plain example into consecutive documents of at most `length` tokens."""
        parts = (self.ids[start : start + length] for start in range(0, len(self.ids), length))
        return [replace(self, ids=ids, mask=np.arange(len(ids)) > 0) for ids in parts]


def _broken(value: Any, tokens: re.Pattern[str]) -> Any:
    """Return a JSON value with a `_BREAK` after the first character of each of the tokens in its texts."""
    if isinstance(value, dict):
        return {key: _broken(item, tokens) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_broken(item, tokens) for item in value)
    if isinstance(value, str):
        return tokens.sub(lambda match: match[0][0] + _BREAK + match[0][1:], value)
    return value


def _tokens_spelt_in(chat: Conversation, tokens: re.Pattern[str]) -> set[str]:
    """Return the tokens that occur in any text of a chat."""
    spelt: set[str] = set()
    for level in levels([chat.messages, chat.tools, chat.options, [*chat.extras.values()]]):
        for value in level:
            if isinstance(value, str):
                spelt.update(tokens.findall(value))
    return spelt


def _is_empty_answer(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and not message["content"].strip() and "tool_calls" not in message


def _with_stand_ins(chat: Conversation) -> Conversation:
    messages = [
        each | {"content": each["content"] + _NOTHING} if _is_empty_answer(each) else each for each in chat.messages
    ]
    return replace(chat, messages=messages)


def _without_stand_ins(text: str, spans: list[Span]) -> tuple[str, list[Span]]:
    def moved(offset: int) -> int:
        return offset - text.count(_NOTHING, 0, offset)

    return text.replace(_NOTHING, ""), [Span(moved(span.start), moved(span.end), span.ends) for span in spans]


class ChatEncoder:
    """A tokenizer and a chat template, which together turn conversations into examples.

    Args:
        tokenizer: A fast tokenizer of transformers. Its truncation and padding are turned off.
        template: The text of a template, or several by name, in place of the tokenizer's.
        today: The date that the template is told.
        last_turn_only: Train only the last answer of each chat.
        split_turns: Allow a separate example for an answer that the template shortens once a later turn follows.
        special_tokens: What to do with text that spells a turn token: "refuse" it, keep it as "text", or let it become
            the "token".
    """

    def __init__(
        self,
        tokenizer: Any,
        template: str | dict[str, str] | None = None,
        today: date = TEMPLATE_DATE,
        last_turn_only: bool = False,
        split_turns: bool = False,
        special_tokens: str = "refuse",
    ) -> None:
        self.tokenizer = tokenizer
        self.given = template
        self.today = today
        self.last_turn_only = last_turn_only
        self.split_turns = split_turns
        self.special_tokens = special_tokens
        self.backend = tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        # These are the ids of the added tokens that are not white space.
        self.control = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self.openings = Openings()
        self._templates: dict[bool, Template] = {}

    def template(self, with_tools: bool) -> Template:
        """Return the template for chats with tools, or the one for chats without."""
        if with_tools not in self._templates:
            text = template_text(self.tokenizer, self.given, with_tools)
            self._templates[with_tools] = Template(self.tokenizer, text, self.today)
        return self._templates[with_tools]

    @cached_property
    def _mending_backend(self) -> Any:
        """A copy of the tokenizer that drops each `_BREAK`, after it has looked for special tokens."""
        from tokenizers import Tokenizer, normalizers

        backend = Tokenizer.from_str(self.backend.to_str())
        steps = [normalizers.Replace(_BREAK, "")]
        if backend.normalizer:
            steps.append(backend.normalizer)
        backend.normalizer = normalizers.Sequence(steps)
        return backend

    def _backend_for(self, text: str) -> Any:
        return self._mending_backend if self.special_tokens == "text" and _BREAK in text else self.backend

    def _guarded(self, chat: Conversation) -> Conversation:
        """Apply the `special_tokens` setting to any text in a chat that spells one of the template's turn tokens."""
        if self.special_tokens == "token":
            return chat
        turn_tokens = self.template(bool(chat.tools)).turn_tokens
        spelt = _tokens_spelt_in(chat, turn_tokens)
        if not spelt:
            return chat
        for token in sorted(spelt):
            if self.special_tokens != "text":
                raise BadRecord(
                    f"its text holds {token}, which would become the real token, and so forge a turn or stop an "
                    "answer. "
                    "Remove it, or add --special_tokens text to keep it as plain text, or --special_tokens token"
                )
            as_text = self._mending_backend.encode(_broken(token, turn_tokens), add_special_tokens=False)
            if self.backend.token_to_id(token) in as_text.ids:
                raise BadRecord(f"this tokenizer cannot spell {token} as plain text. Remove it")
        return replace(
            chat,
            messages=_broken(chat.messages, turn_tokens),
            tools=_broken(chat.tools, turn_tokens),
            options=_broken(chat.options, turn_tokens),
            extras=_broken(chat.extras, turn_tokens),
            parts=_broken(chat.parts, turn_tokens),
        )

    def _mark(self, text: str, spans: list[Span]) -> Example:
        """Tokenize a text, and make the tokens that overlap the spans its targets.

        Tracking offsets slows the tokenizer. So after a long prompt, the mask comes from the end of the text alone,
        provided that the end gives the same tokens by itself as it does within the whole.
        """
        skipped = spans[0].start - _LEAD_IN
        if skipped > _LONG_PROMPT and len(text) - skipped < WINDOW:
            shifted = [Span(span.start - skipped, span.end - skipped, span.ends) for span in spans]
            tail = self._mark_by_offsets(text[skipped:], shifted)
            ids = self.openings.tokenize(self._backend_for(text), text)
            first_target = int(tail.mask.argmax())
            count = len(tail.ids) - first_target
            if np.array_equal(ids[-count:], tail.ids[-count:]):
                prompt_mask = np.zeros(len(ids) - count, bool)
                return replace(tail, ids=ids, mask=np.r_[prompt_mask, tail.mask[-count:]])
        return self._mark_by_offsets(text, spans)

    def _mark_by_offsets(self, text: str, spans: list[Span]) -> Example:
        # Each array is [tokens]. `starts` and `ends` give each token's characters.
        ids, starts, ends = tokenize(self._backend_for(text), text).T.copy()
        mask = np.zeros(len(ids), bool)
        endings = []
        for span in spans:
            first = bisect.bisect_right(ends, span.start)
            stop = bisect.bisect_left(starts, span.end)
            mask[first:stop] = True
            if span.ends:
                endings.append(stop - 1)
        mask[0] = False  # Nothing predicts the first token.
        inner = mask.copy()
        inner[endings] = False
        stop_ids = frozenset(ids[endings].tolist())
        inner_ids = frozenset(self.control.intersection(ids[inner].tolist()))
        return Example(ids, mask, stop_ids, inner_ids)

    def _plain(self, text: str) -> Example:
        """Tokenize plain text, with the tokens that the tokenizer adds around any text, and with an end token."""
        probe = self.backend.encode("a", add_special_tokens=True)
        text_positions = [position for position, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        added_before = probe.ids[: text_positions[0]]
        added_after = probe.ids[text_positions[-1] + 1 :]
        own_ids = tokenize(self.backend, text)[:, 0]
        if own_ids[: len(added_before)].tolist() == added_before:  # The text spells its start token itself.
            added_before = []
        if added_after and own_ids[-len(added_after) :].tolist() == added_after:
            added_after = []
        ids = np.r_[added_before, own_ids, added_after]
        if self.tokenizer.eos_token_id not in (None, ids[-1]):
            ids = np.r_[ids, self.tokenizer.eos_token_id]
        ids = ids.astype(np.int32)
        return Example(ids, np.arange(len(ids)) > 0)

    def _check_answers(self, rendering: Rendering, chat: Conversation, turns: list[int]) -> None:
        """Refuse a chat whose template drops part of an answer, unless a separate example can and may train it."""
        for turn, refusal in sorted(rendering.missing_from_answers(set(turns)).items()):
            if turn == len(chat.messages) - 1 or turn not in turns:
                raise refusal
            as_last_turn = Rendering(rendering.template, chat.up_to(turn))
            if refusal_even_then := as_last_turn.missing_from_answers({turn}).get(turn):
                raise refusal_even_then
            if not self.split_turns:
                raise BadRecord(
                    f"the chat template leaves out part of turn {turn + 1}, such as its reasoning, once a later turn "
                    "follows. Add --split_turns to train such a turn as an example of its own, or --last_turn_only"
                )

    def _rendered_already(self, chat: Conversation) -> str | None:
        """Return the whole prompt if the chat's one question is text that the template has made, and else None."""
        template = self.template(bool(chat.tools))
        *context, answer = chat.messages
        question = context[-1] if context else answer
        if self.special_tokens == "text" or question["role"] != "user":
            return None
        if not template.has_made(question["content"], answer["content"]):
            return None
        if len(context) > 1 or chat.tools or answer.keys() != {"role", "content"}:
            raise BadRecord(
                "its question already has the chat template, so no other turn, tool or reasoning can go with it. "
                "Give the question as the user wrote it"
            )
        return template.with_start_token(question["content"])

    def _after_rendered_prompt(self, prompt: str, chat: Conversation) -> Example:
        """Tokenize a prompt that the template has made, and its answer, which gets an end token unless it has one."""
        endings = self.template(with_tools=False).endings or [self.tokenizer.eos_token]
        answer = chat.messages[-1]["content"]
        ends = 1 not in chat.cut_off
        if answer.rstrip().endswith((*endings, self.tokenizer.eos_token or endings[0])):
            answer = answer.rstrip()
        elif ends:
            answer += endings[0]
        example = self._mark(prompt + answer, [Span(len(prompt), len(prompt) + len(answer), ends)])
        return replace(example, unused=chat.unused)

    def encode(self, chat: Conversation) -> list[Example]:
        """Return a conversation's example, and one more wherever the template later rewrites a turn or its prompt."""
        if chat.text is not None:
            return [replace(self._plain(chat.text), unused=chat.unused)]
        if prompt := self._rendered_already(chat):
            return [self._after_rendered_prompt(prompt, chat)]
        template = self.template(bool(chat.tools))
        has_empty_answer = any(map(_is_empty_answer, chat.messages))
        chat = self._guarded(_with_stand_ins(chat) if has_empty_answer else chat)
        rendering = Rendering(template, chat)
        unused = chat.unused | rendering.check_context()
        turns = chat.trained_turns[-1:] if self.last_turn_only else chat.trained_turns
        self._check_answers(rendering, chat, turns)
        texts = Replies(rendering).examples(turns)
        if has_empty_answer:
            texts = [_without_stand_ins(text, spans) for text, spans in texts]
        if not texts:
            raise BadRecord("all of its answer is masked, so there is nothing to train")
        return [replace(self._mark(text, spans), unused=unused) for text, spans in texts]

    def prompt(self, chat: Conversation, turn: int) -> np.ndarray:
        """Return the ids [tokens] that a model is given before it writes a turn, with any masked start of that turn."""
        so_far = chat.up_to(turn)
        text = self._rendered_already(so_far)
        if text is None:
            replies = Replies(Rendering(self.template(bool(chat.tools)), self._guarded(_with_stand_ins(so_far))))
            reply = replies.reply(turn)
            first_target = min((span.start for span in replies.trained_spans(turn, reply)), default=len(reply.prompt))
            text = (reply.prompt + reply.text)[:first_target].replace(_NOTHING, "")
        return tokenize(self._backend_for(text), text)[:, 0].copy()

    def after_answer(self, chat: Conversation, turn: int) -> np.ndarray:
        """Return the ids from the token that ends an answer, through the later turns, to the next reply's start."""
        rendering = Rendering(self.template(bool(chat.tools)), self._guarded(chat))
        rendering.check_context()
        text = Replies(rendering).after(turn)
        return tokenize(self._backend_for(text), text)[:, 0].copy()

    def cut_middle(self, example: Example, limit: int) -> Example | None:
        """Fit an example into `limit` tokens by removing the middle of its longest stretch of prompt text.

        Returns None if that stretch is too short. The number of removed tokens is rounded up to a 128th of the limit,
        so that the claims about one book mostly lose the same tokens, and still share the book as a prefix.
        """
        is_protected = example.mask | np.isin(example.ids, list(self.control))
        # A protected token is imagined at each end, so each edge is the position just after a protected token.
        edges = np.flatnonzero(np.r_[True, is_protected, True])
        longest = int(np.diff(edges).argmax())
        start = int(edges[longest])
        length = int(edges[longest + 1]) - start - 1

        removable = length - 2  # One token stays at each end of the stretch.
        excess = len(example.ids) - limit
        if excess > removable:
            return None
        step = max(1, limit // _ROUNDING_STEPS)
        rounded_up = (excess + step - 1) // step * step
        removed = min(removable, rounded_up)

        # Where the stretch fills most of the example, the head's length depends on the limit alone.
        kept = length - removed
        head = limit // 2 if kept > limit * 3 // 4 else kept // 2
        head = max(1, min(head, kept - 1))
        gap_start = start + head
        remaining = np.r_[:gap_start, gap_start + removed : len(example.ids)]
        return replace(example, ids=example.ids[remaining], mask=example.mask[remaining])
