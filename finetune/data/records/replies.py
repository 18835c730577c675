"""This module has the one rule for masks.

For each assistant turn, the prompt is the template's rendering of what came before, with its generation prompt. That is
what a server gives the model. The reply is all that the model must then write, up to and including the token that hands
over. Turns share an example only as far as its text is each one's prompt and reply, character for character:

    <user>Hi<end><assistant>Hello<end><user>Bye<end><assistant>Bye<end>
    '-- first prompt ------''-reply--'
    '-- second prompt ----------------------------------------''reply-'

Some templates rewrite an answer once a later turn follows, for example to drop its reasoning. Such an answer gets a
separate example, which ends with that answer.
"""

import os
import re
from dataclasses import dataclass, replace

from finetune.data.records.accounting import ignoring
from finetune.data.records.pieces import TAG, last_mark, marks_of, unmark
from finetune.data.records.record import BadRecord
from finetune.data.records.rendering import Rendering
from finetune.data.records.template import Message

_FEW_TURNS = 16  # In a chat with more answers, most replies are located without rendering all the turns before them.
_ASK = {"role": "user", "content": "?"}
# These two patterns are for the text of one tag.
_NAMES_A_THOUGHT = re.compile("think|thought|reason", re.IGNORECASE)
_OPENS_A_THOUGHT = re.compile(r"(?!.*(/|end|close)).*(think|thought|reason)", re.IGNORECASE)
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z")


@dataclass(frozen=True)
class Span:
    """The range of a reply's characters in an example's text."""

    start: int
    end: int
    ends: bool  # True if the reply's last token is the one that hands over.


@dataclass(frozen=True)
class Reply:
    """What the model is given before one turn, and what it must then write."""

    prompt: str
    text: str
    ends: bool  # True if the text ends with the token that hands over.
    rest: str  # The template adds this after the text, such as a newline.

    @property
    def span(self) -> Span:
        return Span(len(self.prompt), len(self.prompt) + len(self.text), self.ends)

    def opens(self, example: str) -> bool:
        """Return whether an example's text begins with this prompt and reply."""
        return example.startswith(self.prompt) and example.startswith(self.text, len(self.prompt))


@dataclass
class _Draft:
    """The text of one example, and the replies that have been placed in it so far, from last to first."""

    text: str
    spans: list[Span]


def _common_prefix(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (These are not paths.)


def _after_last(text: str, separator: str) -> str:
    return text.rpartition(separator)[2]


class Replies:
    """The replies of a rendered chat. `reply` gives one turn's, and `examples` shares them out among texts."""

    def __init__(self, whole: Rendering) -> None:
        self.whole = whole
        self.chat = whole.chat
        self.template = whole.template
        self._marks: dict[int, list[int]] = {}  # For each turn, these are the marks in what the assistant writes.
        for number, piece in enumerate(whole.marked.pieces):
            if piece.by_assistant:
                self._marks.setdefault(piece.turn, []).extend(marks_of(number))

    def _offsets(self, turn: int, places: dict[int, int]) -> list[int]:
        """Return the offsets of those marks of an answer that a rendering shows."""
        return [places[number] for number in self._marks.get(turn, ()) if number in places]

    def _handing_over(self, turn: int, tail: str) -> tuple[str, str]:
        """Split `tail`, the text after a turn's last piece, just after the token that hands over."""
        template = self.template
        tokens = list(template.control.finditer(tail)) if template.closes_turns else []
        ending = next((token for token in tokens if token[0] in template.endings), None)
        if not ending and tokens and "tool_calls" in self.chat.messages[turn]:
            ending = tokens[-1]  # A call may end with another token than a plain answer does.
        if ending:
            return tail[: ending.end()], tail[ending.end() :]
        if not template.endings:
            raise BadRecord(
                "the chat template ends an answer with no special token, so the model would never learn to stop. "
                "Give a --chat_template that puts {{ eos_token }} after each answer"
            )
        return self._through_next_turn_token(turn, tail), ""

    def _through_next_turn_token(self, turn: int, tail: str) -> str:
        """Extend a tail that has no end token, up to and including the token with which the next turn would begin."""
        following: Message = _ASK
        if calls := self.chat.messages[turn].get("tool_calls"):
            following = {"role": "tool", "content": "?", "tool_call_id": calls[0].get("id", "")}
        longer = self.whole.render([_ASK, self.whole.marked.messages[turn], following])
        longer_tail, _ = unmark(_after_last(longer, last_mark(longer)))
        known = tail.rstrip()
        if longer_tail.startswith(known) and (token := self.template.control.search(longer_tail, len(known))):
            return longer_tail[: token.end()]
        return tail + self.template.endings[0]

    def _spliced(self, turn: int, marked_prompt: str, marked: str) -> str:
        """Return the marked reply, for a template that writes a finished turn differently from how it prompts for it.

        Args:
            marked_prompt: The marked turns before this one, rendered with the generation prompt.
            marked: The marked turns up to and including this one, rendered.
        """
        # Compare the two texts from the prompt's last mark on, since the template may have rewritten earlier turns.
        anchor = last_mark(marked_prompt)
        header = _after_last(marked_prompt, anchor) if anchor else marked_prompt
        written = _after_last(marked, anchor) if anchor else marked
        common = _UNFINISHED_TAG.sub("", _common_prefix(header, written))
        only_prompted = header[len(common) :]
        reply = written[len(common) :]
        for tag in re.findall(TAG, only_prompted):  # The model does not repeat the tags that the prompt has given.
            if reply.lstrip().startswith(tag):
                reply = reply.lstrip().removeprefix(tag)

        has_reasoning = any(piece.turn == turn and piece.kind == "reasoning" for piece in self.whole.marked.pieces)
        if has_reasoning and only_prompted.strip():
            problem = "has reasoning, but its prompt turns thinking off. Turn that on, or go ahead without"
            raise BadRecord(f"turn {turn + 1} {problem}: {ignoring('reasoning')}")
        plain_reply, _ = unmark(reply)
        thoughts = [tag for tag in re.findall(TAG, header + plain_reply) if _NAMES_A_THOUGHT.search(tag)]
        if thoughts and _OPENS_A_THOUGHT.match(thoughts[-1]):
            raise BadRecord(
                f"the chat template's prompt opens a thought with {thoughts[-1]}, which turn {turn + 1} never closes. "
                f"Give a --chat_template that does, or train on its text as it is: {ignoring('generation_prompt')}"
            )
        return reply

    def reply(self, turn: int, before: list[Message] | None = None) -> Reply:
        """Return an assistant turn's prompt and reply. `before` replaces the turns that really come before it."""
        whole = self.whole
        history = before or self.chat.messages[:turn]
        marked_history = before or whole.marked.messages[:turn]
        if not before and turn == len(self.chat.messages) - 1:
            marked = whole.marked_text
            text = whole.text
            places = whole.places
        else:
            marked = whole.render([*marked_history, whole.marked.messages[turn]])
            text, places = unmark(marked)
        offsets = self._offsets(turn, places)
        if not offsets:
            raise BadRecord(f"the chat template shows nothing of turn {turn + 1}, so there is nothing to train")
        answer_start = min(offsets)
        answer_end = max(offsets)
        tail = text[answer_end:]

        prompt = whole.render(history, prompt=True) if history else text[:answer_start]
        if "generation_prompt" in self.chat.ignored:
            prompt = _common_prefix(prompt, text[:answer_start])
        if text.startswith(prompt) and len(prompt) <= answer_end:
            body = text[len(prompt) : answer_end]
        else:
            marked_prompt = whole.render(marked_history, prompt=True)
            spliced, _ = unmark(self._spliced(turn, marked_prompt, marked))
            body = spliced[: len(spliced) - len(tail)]
        ending, rest = self._handing_over(turn, tail)
        if turn in self.chat.cut_off:  # The model would have gone on, so it must not learn to stop here.
            return Reply(prompt, body, ends=False, rest="")
        return Reply(prompt, body + ending, ends=True, rest=rest)

    def after(self, turn: int) -> str:
        """Return the text from the token that ends a turn, through all later turns, to the generation prompt's end."""
        text, places = unmark(self.whole.render(self.whole.marked.messages, prompt=True))
        tail = text[max(self._offsets(turn, places), default=len(text)) :]
        control = self.template.control
        endings = {*self.template.endings, *control.findall(self.reply(turn).text)[-1:]}
        for token in control.finditer(tail):
            if token[0] in endings:
                return tail[token.start() :]
        raise BadRecord("the chat template shows no token that ends a reply before a later turn")

    def trained_spans(self, turn: int, reply: Reply) -> list[Span]:
        """Return the stretches of a reply that are targets. That is all of it, unless some of its entries are masked.

        An entry ends where the reply, rendered only up to that entry, parts from the whole reply.
        """
        parts = self.chat.parts.get(turn)
        if not parts:
            return [reply.span]
        spans = []
        start = len(reply.prompt)
        for number, (message, is_trained) in enumerate(parts, 1):
            is_last = number == len(parts)
            end = reply.span.end if is_last else len(reply.prompt) + self._length_so_far(turn, message, reply)
            if is_trained and end > start:
                spans.append(Span(start, end, is_last and reply.ends))
            start = max(start, end)
        return spans

    def _length_so_far(self, turn: int, message: Message, reply: Reply) -> int:
        if not (message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"}):
            return 0
        so_far = replace(self.chat.up_to(turn), messages=[*self.chat.messages[:turn], message], cut_off=frozenset())
        shorter = Replies(Rendering(self.template, so_far)).reply(turn).text
        common = _common_prefix(shorter, reply.text)
        is_in_own_text = "tool_calls" not in message and common.endswith(message["content"].strip())
        return len(common if is_in_own_text else _UNFINISHED_TAG.sub("", common))

    def _guess_span(self, turn: int) -> Span | None:
        """Make the reply that a turn would be in a chat of two turns, and look for it in the whole chat's text."""
        try:
            reply = self.reply(turn, [_ASK])
        except BadRecord:
            return None
        near = min(self._offsets(turn, self.whole.places), default=0)
        length = len(reply.text)
        start = self.whole.text.rfind(reply.text, max(0, near - length), near + length)
        if start < 0:
            return None
        return Span(start, start + length, reply.ends)

    def _situation(self, turn: int, last_question: int) -> str:
        """Return a key that is the same for turns which a template is likely to treat alike."""
        neighbours = self.chat.messages[max(0, turn - 1) : turn + 2]
        outlines = [(message["role"], sorted(message), not message["content"]) for message in neighbours]
        return repr([outlines, turn > last_question])

    def examples(self, turns: list[int]) -> list[tuple[str, list[Span]]]:
        """Return the texts that train these turns, each with the spans of its replies.

        Rendering every turn's prompt takes quadratic time. So in a long chat, `_guess_span` is checked against the
        exact reply once for each situation, and is then trusted wherever it was right.
        """
        questions = [turn for turn, message in enumerate(self.chat.messages) if message["role"] == "user"]
        last_question = max(questions, default=0)
        whole_chat = _Draft(self.whole.text, [])
        drafts = [whole_chat]
        guess_was_right: dict[str, bool] = {}
        for turn in reversed(turns):
            situation = self._situation(turn, last_question)
            may_guess = len(turns) > _FEW_TURNS and not self.chat.parts and guess_was_right.get(situation, True)
            guess = self._guess_span(turn) if may_guess else None
            if guess and situation in guess_was_right:
                whole_chat.spans.append(guess)
                continue

            reply = self.reply(turn)
            is_first_placed = not any(draft.spans for draft in drafts)
            if is_first_placed and (reply.prompt + reply.text).startswith(self.whole.text):
                # This adds the last end token, which a template may leave to the next turn.
                whole_chat.text = reply.prompt + reply.text
            home = next((draft for draft in (whole_chat, drafts[-1]) if reply.opens(draft.text)), None)
            if home is None:
                home = _Draft(reply.prompt + reply.text + reply.rest, [])
                drafts.append(home)
            home.spans.extend(reversed(self.trained_spans(turn, reply)))
            guess_was_right.setdefault(situation, guess == reply.span and home is whole_chat)

        used = [draft for draft in drafts if draft.spans]
        used.sort(key=lambda draft: draft.spans[0].end)  # That is where the draft's last reply ends.
        return [(draft.text, draft.spans[::-1]) for draft in used]
