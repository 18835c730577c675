"""This module compares the rewards of rollouts: into advantages, or into pairs of the best and the worst.

Rollouts are compared within a *task*. A task is the rollouts that agree in `--group_by` and also have the same prompt,
so two files that both count their prompts from 0 are never mixed up. A rollout that is set aside, for its length or
for a fault, still counts in its task. Otherwise dropping the worst one could turn a good one's advantage negative.
"""

import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from finetune.data.records.conversations import Conversation
from finetune.data.records.encoding import group_of, name_of_prompt
from finetune.data.records.fields import Fields, take_path
from finetune.data.records.forms import conversations_of
from finetune.data.records.keeping import Keeping
from finetune.data.records.record import BadRecord, Record
from finetune.data.records.tokenized import CHECKSUM, SAMPLED_TURNS
from finetune.support.errors import UserError

_STD_EPSILON = 1e-4  # This is added to the standard deviation of a task's rewards before dividing by it.
_TOKEN_FIELDS = frozenset({"input_ids", "mask", "logprobs", CHECKSUM})


def advantages_within(rewards: np.ndarray) -> np.ndarray:
    """Return the advantages of one task's rollouts. If their rewards are equal, each advantage is exactly 0."""
    if not np.ptp(rewards):
        return np.zeros(len(rewards))
    return (rewards - rewards.mean()) / (rewards.std(ddof=1) + _STD_EPSILON)


class Rollouts:
    """The rewards of all rollouts, in the order of the input."""

    def __init__(self, across_prompts: bool) -> None:
        self.rewards = array.array("d")
        self.parted_groups = 0  # How many groups turned out to hold several tasks.
        self._across_prompts = across_prompts
        self._is_packed = array.array("b")
        self._prompts: list[int | None] = []
        self._groups: dict[str, list[int]] = defaultdict(list)
        self._first_places: dict[str, str] = {}

    def add(self, place: str, group: str, prompt: int | None, reward: float, is_packed: bool) -> None:
        self._groups[group].append(len(self.rewards))
        self._first_places.setdefault(group, place)
        self.rewards.append(reward)
        self._prompts.append(None if self._across_prompts else prompt)
        self._is_packed.append(is_packed)

    def _by_prompt(self, members: list[int]) -> list[list[int]]:
        """Part a group's rollouts by prompt. One whose prompt is not known goes with its nearest neighbour."""
        known = [number for number in members if self._prompts[number] is not None]
        tasks = defaultdict(list)
        for number in members:
            prompt = self._prompts[number]
            if prompt is None and known:
                prompt = self._prompts[known[np.abs(np.array(known) - number).argmin()]]
            tasks[prompt].append(number)
        return list(tasks.values())

    def tasks(self) -> list[list[int]]:
        """Return the numbers of each task's rollouts."""
        every = []
        self.parted_groups = 0
        for group, members in self._groups.items():
            tasks = self._by_prompt(members)
            has_lone_rollout = min(map(len, tasks)) == 1
            if len(tasks) > 1 and has_lone_rollout and len({self.rewards[number] for number in members}) > 1:
                raise UserError(
                    f"The group '{group[:40]}', which begins at {self._first_places[group]}, has {len(tasks)} "
                    "different prompts, and one of them has no second rollout. Give --group_by the field "
                    "that names a prompt. If these rollouts are meant to be compared, add --compare_across_prompts"
                )
            self.parted_groups += len(tasks) > 1
            every += tasks
        return every

    def advantages(self) -> np.ndarray:
        """Return the advantage of each rollout that is packed."""
        rewards = np.array(self.rewards)
        advantages = np.zeros(len(rewards))
        for task in self.tasks():
            advantages[task] = advantages_within(rewards[task])
        advantages = advantages[np.array(self._is_packed, bool)]
        if not advantages.any():
            raise UserError(
                "In no group do the rewards differ on one prompt, so there is nothing to learn. Give --group_by the "
                "field that the rollouts of one task have in common."
            )
        return advantages


def _as_entries(chat: Conversation) -> list[dict[str, Any]]:
    """Return a conversation's turns in a spelling that reads back as the same conversation."""
    entries = []
    for number, message in enumerate(chat.messages):
        entry = chat.extras.get(number, {}) | message
        if message["role"] == "assistant" and number in chat.untrained:
            entry["weight"] = 0
        if number in chat.cut_off:
            entry["finish_reason"] = "length"
        entries.append(entry)
    return entries


class BestAndWorst:
    """Makes a pair of each task's best and worst reply. It reads the records twice, so that it holds only a few."""

    def __init__(self, fields: Fields, keeping: Keeping, group_by: str, across_prompts: bool) -> None:
        self._fields = replace(fields, ignored=fields.ignored | _TOKEN_FIELDS, kept=keeping.fields, is_rated=True)
        self._keeping = keeping
        self._group_by = group_by
        self._across_prompts = across_prompts

    def _reply(self, record: Record) -> Conversation:
        if record.problem:
            raise BadRecord(record.problem)
        chats = conversations_of(record.value, self._fields)
        if len(chats) != 1 or chats[0].text is not None:
            raise BadRecord("--make_pairs takes scored replies, each as a chat or as a prompt with a completion")
        if SAMPLED_TURNS in (record.value if isinstance(record.value, dict) else ()):
            raise BadRecord("it is an episode with tools, whose exact tokens a pair cannot keep. Remove --make_pairs")
        is_sampled = isinstance(record.value, dict) and CHECKSUM in record.value
        return chats[0].up_to(len(chats[0].messages) - 1) if is_sampled else chats[0]

    def _choose(self, records: Iterable[Record]) -> tuple[dict[int, tuple[int, int]], dict[int, str]]:
        """Return the numbers of the best and the worst record under each of the two, and each bad record's problem."""
        rollouts = Rollouts(self._across_prompts)
        numbers = []
        answers = []
        problems = {}
        for number, record in enumerate(records):
            try:
                chat = self._reply(record)
                group = group_of(record.value, self._group_by)
                reward = self._keeping.reward_of(record.value)
            except BadRecord as error:
                problems[number] = str(error)
                continue
            assert reward is not None
            rollouts.add(record.place, group, name_of_prompt(chat.messages[: chat.trained_turns[0]]), reward, True)
            numbers.append(number)
            last = chat.messages[-1]
            answers.append(hash(repr(chat.messages)) if last["content"].strip() or "tool_calls" in last else None)
        pairs = {}
        for task in rollouts.tasks():
            worst = min(task, key=rollouts.rewards.__getitem__)
            # A pair cannot choose an empty answer, or the very answer that it rejects.
            candidates = [each for each in task if answers[each] not in (None, answers[worst])]
            best = max(candidates, key=rollouts.rewards.__getitem__, default=worst)
            if rollouts.rewards[best] > rollouts.rewards[worst]:
                pairs[numbers[best]] = pairs[numbers[worst]] = numbers[best], numbers[worst]
        return pairs, problems

    def _pair(self, best: Record, worst: Record) -> Record:
        chosen = self._reply(best)
        value: dict[str, Any] = {path: take_path(best.value, path)[0] for path in (self._group_by, *self._keeping.keep)}
        value |= {"tools": chosen.tools, "chat_template_kwargs": chosen.options or None}
        value |= {"chosen": _as_entries(chosen), "rejected": _as_entries(self._reply(worst))}
        value |= {f"{name} (of the replies)": True for name in chosen.unused - _TOKEN_FIELDS - value.keys()}
        return Record(f"{best.place} with {worst.place}", value, best.size + worst.size)

    def records(self, read: Callable[[], Iterable[Record]]) -> Iterator[Record]:
        """Yield a record for each pair, and each of the other replies with the reason why it is in none."""
        pairs, problems = self._choose(read())
        waiting: dict[int, Record] = {}
        for number, record in enumerate(read()):
            if number in problems:
                yield replace(record, problem=problems[number])
            elif number not in pairs:
                yield replace(record, unpaired="it is neither the best nor the worst reply to its prompt, or all tie")
            else:
                waiting[number] = record
                if number == max(pairs[number]):
                    yield self._pair(*map(waiting.pop, pairs[number]))
