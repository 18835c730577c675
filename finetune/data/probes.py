"""This module makes questions on sentences that are planted in a long text, after RULER (arXiv 2404.06654).

Every answer is a random number that stands only in the text, so no reply can be right without reading the text. A
*haystack* is a text with the sentences of many questions in it. Those questions then share the haystack as a prefix.
"""

import itertools
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from finetune.data.records.conversations import Conversation
from finetune.data.records.tokens import ChatEncoder
from finetune.data.windows import tokenize
from finetune.support.errors import UserError

_OPENING = "Some facts are hidden in this text. A question on them follows it.\n\n"
_COLOURS = "amber azure coral crimson golden indigo ivory jade olive scarlet silver violet".split()  # noqa: SIM905
_ANIMALS = "badger beetle falcon ferret gecko heron lemur lynx marten otter walrus wombat".split()  # noqa: SIM905
# Each single needle of a haystack is of another kind, so that nothing there resembles it.
_SUBJECTS = (
    "the combination of the vault", "the serial number of the telescope", "the population of the island",
    "the weight of the meteorite in grams", "the winning lottery ticket", "the price of the painting in crowns",
    "the number of bricks in the lighthouse", "the membership number of the beekeeper", "the mileage of the ambulance",
    "the batch number of the vaccine", "the attendance at the kite festival",
)  # fmt: skip
MOST_DEPTHS = len(_SUBJECTS)
_STRETCH = 0.2  # A question's sentences are spread over this fraction of the text.
_PLANTED = 0.25  # At most this fraction of a haystack is planted, unless one question needs more.
_SLACK = 2  # This many tokens stay free, since a question may merge a little differently with the text before it.
_FITTING_TRIES = 12
_FURTHEST_MOVE = 300  # A sentence moves at most this many characters to reach a gap in the text.


@dataclass(frozen=True)
class Probe:
    """A question, with the sentences that are planted for it."""

    facts: list[str]  # These stand in this order, around the question's depth.
    question: str
    answer: list[int]
    decoys: list[list[str]] = field(default_factory=list)  # Each list stands in its order, anywhere in the text.


class _Draws:
    """This draws names and numbers that no other question of the haystack has."""

    def __init__(self, rng: random.Random, taken: set[str]) -> None:
        pairs = [f"{colour} {animal}" for colour in _COLOURS for animal in _ANIMALS]
        self.rng = rng
        self._taken = taken
        self.subjects = rng.sample(_SUBJECTS, len(_SUBJECTS))
        self.names = rng.sample(pairs, len(pairs))

    def _new(self, draw: Callable[[], str]) -> str:
        word = draw()
        while word in self._taken:
            word = draw()
        self._taken.add(word)
        return word

    def number(self) -> int:
        return int(self._new(lambda: str(self.rng.randrange(10**5, 10**6))))

    def variable(self) -> str:
        return self._new(lambda: "".join(self.rng.choices("BCDFGHJKLMNPQRSTVWXZ", k=4)))


def _needle(draws: _Draws) -> Probe:
    """Ask for one fact that nothing else in the haystack resembles."""
    subject = draws.subjects.pop()
    number = draws.number()
    return Probe([f"Note that {subject} is {number}."], f"What is {subject}?", [number])


def _similar(draws: _Draws) -> Probe:
    """Ask for one of four facts that look alike."""
    names = [draws.names.pop() for _ in range(4)]
    numbers = [draws.number() for _ in range(4)]
    fact, *others = (f"The password of the {name} is {number}." for name, number in zip(names, numbers, strict=True))
    decoys = [[other] for other in others]
    return Probe([fact], f"What is the password of the {names[0]}?", numbers[:1], decoys)


def _values(draws: _Draws) -> Probe:
    """Ask for all three numbers that belong to one name."""
    name = draws.names.pop()
    numbers = [draws.number() for _ in range(3)]
    facts = [f"The {name} rents locker {number}." for number in numbers]
    other_name = draws.names.pop()
    other_number = draws.number()
    decoy = f"The {other_name} rents locker {other_number}."
    return Probe(facts, f"Which lockers does the {name} rent? List them all.", numbers, [[decoy]])


def _assignments(draws: _Draws) -> tuple[list[str], str, int]:
    """Return sentences that hand a number along three variables, the last of those variables, and the number."""
    number = draws.number()
    variables = [draws.variable() for _ in range(3)]
    sentences = [f"Let {target} = {source}." for source, target in itertools.pairwise([str(number), *variables])]
    return sentences, variables[-1], number


def _trace(draws: _Draws) -> Probe:
    """Ask for the number at the end of a chain of assignments. A second chain is the decoy."""
    facts, last_variable, number = _assignments(draws)
    decoy, _, _ = _assignments(draws)
    return Probe(facts, f"Which number does the variable {last_variable} hold?", [number], [decoy])


TASKS = {"needle": _needle, "similar": _similar, "values": _values, "trace": _trace}
Asked = tuple[str, int, Probe]  # These are a question's task, its depth in per cent, and the question.
_Placed = tuple[float, str]  # These are a sentence's place, as a fraction of the text, and the sentence.


def _planted(text: str, sentences: list[_Placed]) -> str:
    """Insert each sentence after the next full stop from its place, or else after the next space."""
    parts = []
    copied = 0
    reach = min(_FURTHEST_MOVE, len(text) // 50)
    for place, sentence in sorted(sentences, key=lambda placed: placed[0]):
        position = max(copied, round(place * len(text)))
        nearby = text[position : position + reach] if position > copied else ""
        gap = re.search(r"[.!?]\W*\s|[。\n]", nearby) or re.search(r"\s", nearby)
        if gap:
            position += gap.end()
        parts += [text[copied:position], f" {sentence} "]
        copied = position
    return "".join([*parts, text[copied:]])


def _place_sentences(asked: list[Asked], rng: random.Random) -> list[_Placed]:
    """Place each question's facts around its depth, and its decoys at random."""
    sentences: list[_Placed] = []
    for _, depth, probe in asked:
        stretch = _STRETCH if len(probe.facts) > 1 else 0.0
        places = depth / 100 * (1 - stretch) + np.linspace(0, stretch, len(probe.facts))
        sentences += zip(places.tolist(), probe.facts, strict=True)
        for decoys in probe.decoys:
            decoy_places = sorted(rng.random() for _ in decoys)
            sentences += zip(decoy_places, decoys, strict=True)
    return sentences


def _turns(haystack: str, probe: Probe) -> list[dict[str, Any]]:
    question = f"{_OPENING}{haystack.strip()}\n\nQuestion: {probe.question} Answer in digits."
    answer = ", ".join(map(str, probe.answer))
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@dataclass
class Haystacks:
    """This makes chats of a wanted length in tokens, from stretches of one long text."""

    text: str
    encoder: ChatEncoder

    @cached_property
    def _ends(self) -> np.ndarray:
        """This is the position in the text at which each token ends."""
        return tokenize(self.encoder.backend, self.text)[:, 2]

    @cached_property
    def _in_the_text(self) -> set[str]:
        """These are the numbers and variable names that the text has already, which no question may draw."""
        return set(re.findall(r"(?=(\d{6}))", self.text) + re.findall(r"\b[A-Z]{4}\b", self.text))

    def _chat_length(self, haystack: str, probe: Probe) -> int:
        examples = self.encoder.encode(Conversation(_turns(haystack, probe)))
        return len(examples[0].ids)

    def _planted_length(self, probe: Probe) -> int:
        sentences = " ".join(itertools.chain(probe.facts, *probe.decoys))
        return len(tokenize(self.encoder.backend, sentences))

    def check(self, length: int) -> None:
        """Refuse a length that the text is too short for."""
        if len(self._ends) < length:
            raise UserError(
                f"The haystack has {len(self._ends):,} tokens, which is too few for a length of {length:,}. It is "
                "never repeated. Give --haystack more text."
            )

    def _haystack(self, asked: list[Asked], length: int, rng: random.Random) -> str:
        """Return a haystack with which the longest question's chat comes near to `length` tokens, but not past it."""
        sentences = _place_sentences(asked, rng)
        probes = [probe for _, _, probe in asked]
        longest = max(probes, key=lambda probe: self._chat_length("a", probe))
        first_token = rng.randrange(len(self._ends) - length + 1)

        # Planting a sentence changes how the text around it is tokenized, so the amount of text is found by trial.
        text_tokens = 0
        best = None
        best_room = 0
        for _ in range(_FITTING_TRIES):
            last_token = min(first_token + text_tokens, len(self._ends) - 1)
            haystack = _planted(self.text[self._ends[first_token] : self._ends[last_token]], sentences)
            room = length - _SLACK - self._chat_length(haystack, longest)
            if room >= 0 and (best is None or room < best_room):
                best = haystack
                best_room = room
            text_tokens += room
            if 0 <= room <= _SLACK or text_tokens < 0:
                break
        if best is None:
            raise UserError(f"A length of {length:,} tokens leaves no room for a text. Give --lengths longer ones.")
        return best

    def records(self, length: int, sample: int, tasks: list[str], depths: list[int], seed: int) -> Iterator[Any]:
        """Yield a record for each task and depth. The records share as few haystacks as have room for their sentences.

        Args:
            sample: The number of this repetition. Each number draws other questions and another stretch of text.
            depths: Where the facts stand, in per cent of the text.
        """
        rng = random.Random(f"{seed} {length} {sample}")
        draws = _Draws(rng, set(self._in_the_text))
        by_haystack: list[list[Asked]] = []
        planted = 0
        for depth, task in itertools.product(depths, tasks):
            probe = TASKS[task](draws)
            size = self._planted_length(probe)
            if not by_haystack or planted + size > _PLANTED * length:
                by_haystack.append([])
                planted = 0
            by_haystack[-1].append((task, depth, probe))
            planted += size
        for number, asked in enumerate(by_haystack):
            haystack = self._haystack(asked, length, rng)
            for task, depth, probe in asked:
                yield {
                    "task": task,
                    "length": length,
                    "depth": depth,
                    "haystack_id": f"{length}-{sample}-{number}",
                    "answer_kind": "numbers",
                    "messages": _turns(haystack, probe),
                }
