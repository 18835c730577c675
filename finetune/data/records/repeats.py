"""This module joins a prompt with an answer that may repeat it.

Preference data often has each side as a whole chat, and the question once more in `prompt`. The copies are seldom
exact: one has a line break more, or has its text in parts, or is a transcript of the turns. So entries are compared by
their gist, which is who says which words. A prompt that neither comes before the answer nor is repeated by it is
refused, since either reading would double a question or lose one.
"""

from typing import Any

from finetune.data.records.accounting import ignoring
from finetune.data.records.record import BadRecord
from finetune.data.records.turns import gist_of

_LABEL = 24  # A transcript spends at most this many characters on saying who speaks a turn.


def _roles(entry: Any, ignored: frozenset[str]) -> list[str]:
    return [role for role, _, _ in gist_of(entry, ignored)]


def opens_a_chat(entries: list[Any], ignored: frozenset[str]) -> bool:
    """Return whether an answer's entries begin with a system text or a question of their own."""
    return len(entries) > 1 and _roles(entries[0], ignored)[0] in ("system", "user")


def ends_in_an_answer(entries: list[Any], ignored: frozenset[str]) -> bool:
    try:
        return _roles(entries[-1], ignored)[-1] == "assistant"
    except BadRecord:  # Reading the whole chat refuses this entry, and gives its number.
        return True


def _differs(prompt_name: str) -> BadRecord:
    return BadRecord(
        f"its '{prompt_name}' differs from the question that its answer opens with, so it is unclear which was asked. "
        f"Make them match, or go by the answer's: {ignoring(prompt_name)}"
    )


def after_turns(
    prompt: list[Any], answers: list[Any], ignored: frozenset[str], prompt_name: str
) -> tuple[list[Any], int]:
    """Return the entries of a prompt and its answer, with none twice, and how many of them are the prompt."""
    if not opens_a_chat(answers, ignored):
        return prompt + answers, len(prompt)
    asked = [gist_of(entry, ignored) for entry in prompt]
    given = [gist_of(entry, ignored) for entry in answers]
    for start in range(len(given) - len(asked)):
        if given[start : start + len(asked)] == asked:  # The answer may have a system text more.
            return answers, start + len(asked)
    for overlap in reversed(range(1, min(len(asked), len(given)))):
        if asked[-overlap:] == given[:overlap]:  # The prompt has earlier turns more.
            return prompt + answers[overlap:], len(prompt)
    if _roles(prompt[-1], ignored)[-1] == "user" or _roles(answers[0], ignored)[0] == "system":
        raise _differs(prompt_name)
    return prompt + answers, len(prompt)


def is_repeated_whole(prompt: str, answers: list[Any], ignored: frozenset[str], prompt_name: str) -> bool:
    """Check that the turns before a last answer repeat a prompt's text.

    Returns False if the prompt is a transcript of them, and so also has labels such as "Human:".
    """
    rest = " ".join(prompt.split())
    texts = [words for entry in answers[:-1] for _, words, _ in gist_of(entry, ignored) if words]
    if rest in " ".join(texts):
        return True
    repeated = 0
    for text in texts:
        if text in rest:
            rest = rest.replace(text, "", 1)
            repeated += 1
    if not repeated or len(rest) > _LABEL * (repeated + 1):
        raise _differs(prompt_name)
    return False
