"""This module makes the demo's data: little stories, with pairs of a true and a false claim about each."""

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
    """Return the records of one story. Each of its `pairs` pairs has a true claim and then a false one."""
    people = rng.sample(_PEOPLE, 2 * pairs)
    things = rng.sample(_THINGS, 2 * pairs)
    places = rng.sample(_PLACES, 2 * pairs)
    events = [
        f"At the {place}, {who} found the {thing}." for who, thing, place in zip(people, things, places, strict=True)
    ]
    story = " ".join(f"{event} {rng.choice(_ASIDES)}" for event in events)
    opening = f"Read the story, then judge the claim as TRUE or FALSE.\n\n{story}\n\n"
    records = []
    for pair, person in enumerate(rng.sample(range(len(people)), pairs)):
        who = people[person]
        thing = things[person]
        wrong_thing = rng.choice([other for other in _THINGS if other != thing])
        for claimed in (thing, wrong_thing):
            question = f"{opening}Claim: {who} found the {claimed}."
            verdict = "matches. <answer>TRUE" if claimed == thing else "differs. <answer>FALSE"
            answer = f"{who} found the {thing}, and {claimed} {verdict}</answer>"
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            records.append({"messages": messages, "pair": f"{number}-{pair}"})
    return records


def make_stories(count: int, pairs: int = 3, seed: int = 0) -> list[dict[str, Any]]:
    """Return the chat records of `count` stories, with `pairs` pairs of claims for each story."""
    rng = random.Random(seed)
    return [record for number in range(count) for record in _story(rng, number, pairs)]
