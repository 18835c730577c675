"""Questions on sentences that are planted in a long text, after RULER (arXiv 2404.06654).

Every answer is a random number that stands only in the text, so no reply can be right without reading it. A haystack
holds the sentences of many questions, which then share it as their prefix.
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
_STRETCH = 0.2  # of the text, over which a question's sentences are spread
_PLANTED = 0.25  # of a haystack, at most, unless one question needs more
_SLACK = 2  # tokens, since a question may merge a little differently with the text before it


@dataclass(frozen=True)
class Probe:
    facts: list[str]  # in the order in which they stand, around the question's depth
    question: str
    answer: list[int]
    decoys: list[list[str]] = field(default_factory=list)  # each in order, anywhere


class _Draws:
    """Names and numbers that no other question of the haystack has."""

    def __init__(self, rng: random.Random, taken: set[str]) -> None:
        pairs = [f"{colour} {animal}" for colour in _COLOURS for animal in _ANIMALS]
        self.rng, self._taken = rng, taken
        self.subjects, self.names = rng.sample(_SUBJECTS, len(_SUBJECTS)), rng.sample(pairs, len(pairs))

    def _new(self, draw: Callable[[], str]) -> str:
        self._taken.add(word := next(word for word in iter(draw, None) if word not in self._taken))
        return word

    def number(self) -> int:
        return int(self._new(lambda: str(self.rng.randrange(10**5, 10**6))))

    def variable(self) -> str:
        return self._new(lambda: "".join(self.rng.choices("BCDFGHJKLMNPQRSTVWXZ", k=4)))


def _needle(draws: _Draws) -> Probe:
    subject, number = draws.subjects.pop(), draws.number()
    return Probe([f"Note that {subject} is {number}."], f"What is {subject}?", [number])


def _similar(draws: _Draws) -> Probe:
    names, numbers = [draws.names.pop() for _ in range(4)], [draws.number() for _ in range(4)]
    fact, *others = (f"The password of the {name} is {number}." for name, number in zip(names, numbers, strict=True))
    return Probe([fact], f"What is the password of the {names[0]}?", numbers[:1], [[other] for other in others])


def _values(draws: _Draws) -> Probe:
    name, numbers = draws.names.pop(), [draws.number() for _ in range(3)]
    *facts, decoy = (
        f"The {owner} rents locker {number}."
        for owner, number in zip([name] * 3 + [draws.names.pop()], [*numbers, draws.number()], strict=True)
    )
    return Probe(facts, f"Which lockers does the {name} rent? List them all.", numbers, [[decoy]])


def _trace(draws: _Draws) -> Probe:
    def chain() -> tuple[list[str], str, int]:
        number, names = draws.number(), [draws.variable() for _ in range(3)]
        return [f"Let {b} = {a}." for a, b in itertools.pairwise([str(number), *names])], names[-1], number

    facts, last, number = chain()
    return Probe(facts, f"Which number does the variable {last} hold?", [number], [chain()[0]])


TASKS = {"needle": _needle, "similar": _similar, "values": _values, "trace": _trace}
Asked = tuple[str, int, Probe]  # its task, and its depth in per cent


def _planted(text: str, sentences: list[tuple[float, str]]) -> str:
    """Each goes after the next full stop from its place, or else the next space."""
    parts, done = [], 0
    for place, sentence in sorted(sentences, key=lambda each: each[0]):
        at = max(done, round(place * len(text)))
        near = text[at : at + min(300, len(text) // 50)] if at > done else ""
        gap = re.search(r"[.!?]\W*\s|[。\n]", near) or re.search(r"\s", near)
        parts += [text[done : (done := at + (gap.end() if gap else 0))], f" {sentence} "]
    return "".join([*parts, text[done:]])


def _turns(haystack: str, probe: Probe) -> list[dict[str, Any]]:
    asked = f"{_OPENING}{haystack.strip()}\n\nQuestion: {probe.question} Answer in digits."
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": ", ".join(map(str, probe.answer))}]


@dataclass
class Haystacks:
    text: str
    encoder: ChatEncoder

    @cached_property
    def _ends(self) -> np.ndarray:
        """Where each token of the text ends."""
        return tokenize(self.encoder.backend, self.text)[:, 2]

    @cached_property
    def _in_the_text(self) -> set[str]:
        return set(re.findall(r"(?=(\d{6}))", self.text) + re.findall(r"\b[A-Z]{4}\b", self.text))

    def _tokens(self, haystack: str, probe: Probe) -> int:
        return len(self.encoder.encode(Conversation(_turns(haystack, probe)))[0].ids)

    def _size(self, probe: Probe) -> int:
        return len(tokenize(self.encoder.backend, " ".join(itertools.chain(probe.facts, *probe.decoys))))

    def check(self, length: int) -> None:
        if len(self._ends) < length:
            raise UserError(
                f"The haystack has {len(self._ends):,} tokens, which is too few for a length of {length:,}. It is "
                "never repeated. Give --haystack more text."
            )

    def _haystack(self, asked: list[Asked], length: int, rng: random.Random) -> str:
        sentences: list[tuple[float, str]] = []
        for _, depth, probe in asked:
            stretch = _STRETCH * (len(probe.facts) > 1)
            places = depth / 100 * (1 - stretch) + np.linspace(0, stretch, len(probe.facts))
            sentences += zip(places.tolist(), probe.facts, strict=True)
            for decoys in probe.decoys:
                sentences += zip(sorted(rng.random() for _ in decoys), decoys, strict=True)
        longest = max((probe for *_, probe in asked), key=lambda probe: self._tokens("a", probe))
        first, count, best = rng.randrange(len(self._ends) - length + 1), 0, None
        for _ in range(12):  # planting changes how the text around it is split, so its amount is found by trial
            haystack = _planted(
                self.text[self._ends[first] : self._ends[min(first + count, len(self._ends) - 1)]], sentences
            )
            room = length - _SLACK - self._tokens(haystack, longest)
            if room >= 0 and (best is None or room < best[0]):
                best = room, haystack
            if 0 <= room <= _SLACK or (count := count + room) < 0:
                break
        if best is None:
            raise UserError(f"A length of {length:,} tokens leaves no room for a text. Give --lengths longer ones.")
        return best[1]

    def records(self, length: int, sample: int, tasks: list[str], depths: list[int], seed: int) -> Iterator[Any]:
        """One for each task and depth. They share as few haystacks as have room for their sentences."""
        draws = _Draws(random.Random(f"{seed} {length} {sample}"), set(self._in_the_text))
        groups, used = list[list[Asked]](), 0
        for depth, task in itertools.product(depths, tasks):
            size = self._size(probe := TASKS[task](draws))
            if not groups or used + size > _PLANTED * length:
                groups.append([])
                used = 0
            groups[-1].append((task, depth, probe))
            used += size
        for number, asked in enumerate(groups):
            haystack = self._haystack(asked, length, draws.rng)
            for task, depth, probe in asked:
                about = {"task": task, "length": length, "depth": depth, "haystack_id": f"{length}-{sample}-{number}"}
                yield about | {"answer_kind": "numbers", "messages": _turns(haystack, probe)}
