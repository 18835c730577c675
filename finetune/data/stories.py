"""Little stories with claims that can be checked against them, in true and false pairs, for the demo."""

import random
from typing import Any

_PEOPLE = ["Mara", "Tom", "Ines", "Oscar", "Lena", "Hugo", "Nora", "Felix", "Ada", "Sam", "Rosa", "Ben"]
_THINGS = ["lantern", "map", "key", "violin", "letter", "compass", "ring", "kettle", "mirror", "rope", "coin", "bell"]
_PLACES = ["harbour", "mill", "orchard", "tower", "market", "chapel", "bridge", "forest", "library", "barn"]
_ASIDES = [
    "Rain fell all night.",
    "The road was long.",
    "Nobody spoke of it.",
    "A dog barked.",
    "The wind turned cold.",
]


def _story(rng: random.Random, number: int, pairs: int) -> list[dict[str, Any]]:
    people, things, places = (rng.sample(words, 2 * pairs) for words in (_PEOPLE, _THINGS, _PLACES))
    events = [
        f"At the {place}, {who} found the {thing}." for who, thing, place in zip(people, things, places, strict=True)
    ]
    story = " ".join(f"{event} {rng.choice(_ASIDES)}" for event in events)
    records = []
    for pair, person in enumerate(rng.sample(range(len(people)), pairs)):
        who, thing = people[person], things[person]
        opening = f"Read the story, then judge the claim as TRUE or FALSE.\n\n{story}\n\n"
        for claimed in (thing, rng.choice([other for other in _THINGS if other != thing])):
            question = f"{opening}Claim: {who} found the {claimed}."
            verdict = "matches. <answer>TRUE" if claimed == thing else "differs. <answer>FALSE"
            answer = f"{who} found the {thing}, and {claimed} {verdict}</answer>"
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            records.append({"messages": messages, "pair": f"{number}-{pair}"})
    return records


def make_stories(count: int, pairs: int = 3, seed: int = 0) -> list[dict[str, Any]]:
    rng = random.Random(seed)
    return [record for number in range(count) for record in _story(rng, number, pairs)]
