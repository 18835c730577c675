"""The one rule for masks.

For each assistant turn, the prompt is the template's rendering of what came before, with its generation prompt. That is
what a server gives the model. The reply is all that the model must then write, up to and including the token that hands
over. Turns share an example only as far as its text is each one's prompt and reply, character for character:

    <user>Hi<end><assistant>Hello<end><user>Bye<end><assistant>Bye<end>
    '-- first prompt ------''-reply--'
    '-- second prompt ----------------------------------------''reply-'
"""

import os
import re
from dataclasses import dataclass

from finetune.data.records.accounting import ignoring
from finetune.data.records.pieces import TAG, last_mark, unmark
from finetune.data.records.record import BadRecord
from finetune.data.records.rendering import Rendering
from finetune.data.records.template import Message

_FEW_TURNS = 16  # in a chat with more answers, those that stand alike are found without rendering all before them
_ASK = {"role": "user", "content": "?"}
_OPENS_A_THOUGHT = re.compile(r"(?!.*(/|end|close)).*(think|thought|reason)", re.IGNORECASE)  # a tag


@dataclass(frozen=True)
class Span:
    """A reply's characters in an example. If `ends`, its last token is the one that hands over."""

    start: int
    end: int
    ends: bool


@dataclass(frozen=True)
class Reply:
    prompt: str
    text: str
    ends: bool
    rest: str  # what the template adds after it

    @property
    def span(self) -> Span:
        return Span(len(self.prompt), len(self.prompt) + len(self.text), self.ends)

    def opens(self, example: str) -> bool:
        return example.startswith(self.prompt) and example.startswith(self.text, len(self.prompt))


class Replies:
    def __init__(self, whole: Rendering) -> None:
        self.whole, self.chat, self.template = whole, whole.chat, whole.template
        self.own: dict[int, list[int]] = {}  # turn -> the numbers of the marks in what the assistant produces
        for number, piece in enumerate(whole.marked.pieces):
            if piece.own:
                self.own.setdefault(piece.turn, []).extend((2 * number, 2 * number + 1))

    def _handing_over(self, turn: int, tail: str) -> tuple[str, str]:
        """Split what follows a turn's last piece just after the token that hands over."""
        template, message = self.template, self.chat.messages[turn]
        tokens = list(template.control.finditer(tail)) if template.closes_turns else []
        ending = next((token for token in tokens if token[0] in template.endings), None)
        if ending := ending or (tokens[-1] if tokens and "tool_calls" in message else None):
            return tail[: ending.end()], tail[ending.end() :]
        if not template.endings:
            raise BadRecord(
                "the chat template ends an answer with no special token, so the model would never learn to stop. "
                "Give a --chat_template that puts {{ eos_token }} after each answer"
            )
        # It is the token with which the next turn begins.
        following: Message = _ASK
        if calls := message.get("tool_calls"):
            following = {"role": "tool", "content": "?", "tool_call_id": calls[0].get("id", "")}
        longer = self.whole.render([_ASK, self.whole.marked.messages[turn], following])
        after = unmark(longer.rpartition(last_mark(longer))[2])[0]
        token = template.control.search(after, len(tail.rstrip())) if after.startswith(tail.rstrip()) else None
        return after[: token.end()] if token else tail + template.endings[0], ""

    def _spliced(self, turn: int, marked_prompt: str, marked: str) -> str:
        """The marked reply, where the template writes a finished turn otherwise than it prompts for it."""
        known = last_mark(marked_prompt)
        header = marked_prompt.rpartition(known)[2] if known else marked_prompt
        written = marked.rpartition(known)[2] if known else marked
        common = re.sub(r"<[^<>\s]*\Z", "", os.path.commonprefix([header, written]))  # noqa: RUF071 (not paths)
        only_prompted, reply = header[len(common) :], written[len(common) :]
        for tag in re.findall(TAG, only_prompted):
            reply = reply.lstrip().removeprefix(tag) if reply.lstrip().startswith(tag) else reply
        reasons = any(piece.turn == turn and piece.kind == "reasoning" for piece in self.whole.marked.pieces)
        tags = re.findall(TAG, header + unmark(reply)[0])
        thoughts = [tag for tag in tags if re.search("think|thought|reason", tag, re.IGNORECASE)]
        if reasons and only_prompted.strip():
            problem = "has reasoning, but its prompt turns thinking off. Turn that on, or go ahead without"
            raise BadRecord(f"turn {turn + 1} {problem}: {ignoring('reasoning')}")
        if thoughts and _OPENS_A_THOUGHT.match(thoughts[-1]):
            raise BadRecord(
                f"the chat template's prompt opens a thought with {thoughts[-1]}, which turn {turn + 1} never closes. "
                f"Give a --chat_template that does, or train on its text as it is: {ignoring('generation_prompt')}"
            )
        return reply

    def reply(self, turn: int, before: list[Message] | None = None) -> Reply:
        """With `before`, after those turns in place of the real ones."""
        whole, messages, marked_messages = self.whole, self.chat.messages, self.whole.marked.messages
        history, marked_history = (before, before) if before else (messages[:turn], marked_messages[:turn])
        is_whole = not before and turn == len(messages) - 1
        marked = whole.marked_text if is_whole else whole.render([*marked_history, marked_messages[turn]])
        text, places = (whole.text, whole.places) if is_whole else unmark(marked)
        if not (shown := [number for number in self.own.get(turn, ()) if number in places]):
            raise BadRecord(f"the chat template shows nothing of turn {turn + 1}, so there is nothing to train")
        first, last = min(map(places.__getitem__, shown)), max(map(places.__getitem__, shown))
        prompt = whole.render(history, prompt=True) if history else text[:first]
        if "generation_prompt" in self.chat.ignored:
            prompt = os.path.commonprefix([prompt, text[:first]])  # noqa: RUF071 (not paths)
        if text.startswith(prompt) and len(prompt) <= last:
            body = text[len(prompt) : last]
        else:
            spliced = unmark(self._spliced(turn, whole.render(marked_history, prompt=True), marked))[0]
            body = spliced[: len(spliced) - len(text) + last]
        ending, rest = self._handing_over(turn, text[last:])
        if turn in self.chat.cut_off:  # the model would have gone on
            return Reply(prompt, body, False, "")
        return Reply(prompt, body + ending, True, rest)

    def _found(self, turn: int) -> Span | None:
        """Where the reply that the turn would be in a short chat lies in the whole one."""
        firsts = [self.whole.places[number] for number in self.own.get(turn, ()) if number in self.whole.places]
        try:
            reply = self.reply(turn, [_ASK])
        except BadRecord:
            return None
        at = min(firsts, default=0)
        start = self.whole.text.rfind(reply.text, max(0, at - len(reply.text)), at + len(reply.text))
        return Span(start, start + len(reply.text), reply.ends) if start >= 0 else None

    def examples(self, turns: list[int]) -> list[tuple[str, list[Span]]]:
        """The texts that train these turns, each with its replies."""
        messages, made = self.chat.messages, [(self.whole.text, list[Span]())]
        last_question = max((n for n, message in enumerate(messages) if message["role"] == "user"), default=0)
        findable: dict[str, bool] = {}  # by how a turn stands
        for turn in reversed(turns):
            around = [(x["role"], sorted(x), not x["content"]) for x in messages[max(0, turn - 1) : turn + 2]]
            stands = repr([around, turn > last_question])
            found = self._found(turn) if len(turns) > _FEW_TURNS and findable.get(stands, True) else None
            if found and stands in findable:
                made[0][1].append(found)
                continue
            reply = self.reply(turn)
            if not any(spans for _, spans in made) and (reply.prompt + reply.text).startswith(self.whole.text):
                made[0] = (
                    reply.prompt + reply.text,
                    [],
                )  # with its end token, which a template may leave to the next turn
            home = next((spans for text, spans in (made[0], made[-1]) if reply.opens(text)), None)
            if home is None:
                made.append((reply.prompt + reply.text + reply.rest, home := []))
            home.append(reply.span)
            findable.setdefault(stands, found == reply.span and home is made[0][1])
        return sorted(((text, spans[::-1]) for text, spans in made if spans), key=lambda made: made[1][-1].end)
