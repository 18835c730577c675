"""This module keeps the rule that no part of a record is left out unnoticed.

A field that is not rendered is one of three things.

- It changes what should be learnt: it rules an answer out, weights it, or holds something that the model would need to
  see. Such a field is refused, unless the user passes `--ignore NAME`.
- It only repeats what is rendered.
- It is bookkeeping, such as an id.

The last two kinds are listed in the summary. Throughout, `shown` is the list of the texts that the model does see, and
an objection is the end of a sentence that begins with the field's name.
"""

import re
import shlex
from typing import Any

from finetune.data.records.fields import PROMPTS, SYSTEMS, as_number, is_empty, is_turn, normal_name
from finetune.data.records.record import BadRecord
from finetune.support.limits import levels, text_size


def _names(words: str) -> re.Pattern[str]:
    """Compile a pattern that matches any of the space-separated patterns in `words`.

    `is_good` also matches `is good` and, because names are in lower case, `isGood`.
    """
    return re.compile("|".join(words.split()).replace("_", "[_ -]?"))


# A verdict rules an answer out if it is false, at most zero, or one of `_BAD_WORDS`.
_VERDICTS = _names(
    r"label kto_tag (is_)?(desirable|correct(ness\w*)?|accepted|valid|verified|good|preferred) "
    r"success passed resolved reward thumbs_up"
)
_BAD_WORDS = _names(r"bad rejected wrong incorrect undesirable fail(ed|ure)?")
# These fields rule an answer out if they are true.
_OBJECTIONS = _names(r"(is_)?(undesirable|incorrect|bad|negative|rejected|wrong) skip excluded? masked")
_EXCLUSIONS = _names(r"skip excluded? masked (is_)?valid")  # These count even where a reward rates the answer.
WEIGHTS = _names(r"(\w+_)?weights? loss(_scale|_mask)? train(ing|able|_on)? advantages? mask")
_PREFERENCES = _names(r"(\w+_)?(chosen|rejected)(_\w+)? non_preferred_\w+ train_detail")
_NOTES_ON_A_SIDE = _names(r"(\w+_)?(model|source|generator|author|id|name|rating|score|rank)s?(_\w+)?")
_MEDIA = _names(r"(image|img|picture|photo|video|audio|file|attachment)s?(_(url|path|data|byte)s?)?")
_CHOICES = _names(r"(option|choice)_[a-e1-5] (op)?[a-e]")
_CONTEXTS = _names(
    r"(context|passage|document|paragraph|choice|option|candidate|evidence|input|table|tool|function)s? "
    r"(\w+_)?(choices|options|context|history|tools) book article story excerpt schema hint " + " ".join(SYSTEMS)
)
# One of these that holds only numbers, such as "2, 3", says where the answer is found.
_PLACES = _names(r"(paragraph|passage|evidence)s?")
_NUMBERS = re.compile(r"[\d\s,;-]+")
_QUESTIONS = _names("instructions query problem text " + " ".join(PROMPTS))
# These fields hold what the assistant thought or did.
_SPOKEN = _names(
    r"(\w+_)?(rationale|reasoning|thoughts?|thinking)(_(content|details|blocks|trace|steps))? "
    r"(complex_|long_)?cot think solution (tool|function)_calls?"
)
_BOOKKEEPING = re.compile(
    r"(\w+[_ ])?(id|uuid|url|hash|index)|source|meta(data)?|license|\w*signature|annotations|citations|logprobs"
)
_LONG = 200  # A field with more characters than this is long.
_FORMATTING = 300  # A ready-made prompt adds at most about this many characters to its parts.
_FEW_CHARACTERS = 20  # A text this short, such as a role or the letter of a choice, may turn up anywhere by chance.

UnusedField = tuple[str, str, Any]  # It holds the field's owner ("its" or "turn 2's"), its name and its value.


def _repeats(value: Any, shown: list[str]) -> bool:
    """Return whether a field holds nothing new: it is part of what is shown, or all of that again in some format."""
    texts = [item.strip() for level in levels(value) for item in level if isinstance(item, str)]
    if isinstance(value, list) and any(map(is_turn, value)):
        texts = [text for text in texts if len(text) > _FEW_CHARACTERS]  # This leaves out the turns' roles.
    if texts and all(any(text in part for part in shown) for text in texts):
        return len(texts) == 1 or sum(map(len, texts)) > _FEW_CHARACTERS

    # A ready-made prompt holds every paragraph of the last question and answer, and little else.
    paragraphs = [paragraph.strip() for part in shown[-2:] for paragraph in part.split("\n\n")]
    is_short = isinstance(value, str) and len(value) < sum(map(len, shown)) + _FORMATTING
    return is_short and all(paragraph in value for paragraph in paragraphs)


def objection_to_rating(name: str, value: Any, is_rated: bool) -> str | None:
    """Return the objection to a field that rules an answer out or weights it."""
    if is_rated and not WEIGHTS.fullmatch(name) and not _EXCLUSIONS.fullmatch(name):
        return None
    single = value[0] if isinstance(value, list) and len(value) == 1 else value
    number = as_number(single) if isinstance(single, str | int | float) else None
    word = single.strip().lower() if isinstance(single, str) else ""
    is_bad = (number is not None and number <= 0) or _BAD_WORDS.fullmatch(word)
    is_ticked = number or word == "x"
    if (_VERDICTS.fullmatch(name) and is_bad) or (_OBJECTIONS.fullmatch(name) and is_ticked):
        use = ", use it with --reward_field reward or --min_reward" if name == "reward" else ""
        return f"is {value!r}, which may mark an answer to avoid. Remove such examples{use}"
    if WEIGHTS.fullmatch(name) and number != 1 and (number is not None or isinstance(value, list)):
        use = f"use it with --advantage_field {name}" if "advantage" in name else f"keep it with --keep {name}"
        return f"is {str(value)[:40]}, and plain targets cannot be weighted. Remove what should not be trained, {use}"
    return None


def _objection_to_lost_output(name: str, value: Any, shown: list[str]) -> str | None:
    """Return the objection to a field that holds what the assistant thought or did."""
    if _SPOKEN.fullmatch(name) and text_size(value) and as_number(value) is None and not _repeats(value, shown):
        return "would be left out. Put it in the assistant's turn, as 'reasoning_content' or 'tool_calls'"
    if name == "channel" and value == "analysis":
        return "marks reasoning, which would be trained as an answer. Make it the next turn's 'reasoning_content'"
    return None


def _objection_about_answer(name: str, value: Any, shown: list[str], is_rated: bool) -> str | None:
    return objection_to_rating(name, value, is_rated) or _objection_to_lost_output(name, value, shown)


def _objection(name: str, value: Any, shown: list[str], prompt_length: int | None, is_rated: bool) -> str | None:
    """Return why a field may not be left out, or None if it may."""
    if objection := _objection_about_answer(name, value, shown, is_rated):
        return objection
    if isinstance(value, dict):  # An object such as `metadata` may hold a rating too.
        for key, item in value.items():
            if objection := _objection_about_answer(normal_name(key), item, shown, is_rated):
                return f"has '{key}', which {objection}"

    is_number = isinstance(value, str | int | float) and as_number(value) is not None
    if _PREFERENCES.fullmatch(name) and not is_number and not _NOTES_ON_A_SIDE.fullmatch(name):
        return (
            "holds a preference or a part to train, which would be passed over. Name a pair's two answers with "
            "--chosen_field and --rejected_field, put the wanted answer in the chat"
        )
    is_file_name = name.startswith("file") and isinstance(value, str)
    if _MEDIA.fullmatch(name) and not is_file_name:
        return "holds something that the model would not see. Only text can be trained on"
    if _BOOKKEEPING.fullmatch(name) or (is_number and not _CHOICES.fullmatch(name)):
        return None
    if _PLACES.fullmatch(name) and isinstance(value, str) and _NUMBERS.fullmatch(value):
        return None

    # A field that is longer than the prompt is more likely the passage than a note on it.
    may_be_asked = prompt_length is not None and (
        _QUESTIONS.fullmatch(name) or text_size(value) > max(_LONG, prompt_length)
    )
    matters = may_be_asked or _CONTEXTS.fullmatch(name) or _CHOICES.fullmatch(name)
    if matters and not _repeats(str(value) if is_number else value, shown):
        return "would be left out. Put its text in the prompt, as a pair's 'context' field does"
    return None


def account_for(
    unused: list[UnusedField], shown: list[str], prompt_length: int | None, ignored: frozenset[str], is_rated: bool
) -> frozenset[str]:
    """Refuse the record if an unused field matters. Otherwise return the names of the unused fields that are filled.

    Args:
        unused: The fields that are not rendered.
        shown: The texts that the model sees.
        prompt_length: The prompt's characters, or None if the user has named the prompt's field.
        ignored: The names that the user has passed to --ignore.
        is_rated: True if a reward or a pair rates the answer, so that a verdict on it changes nothing.
    """
    objections = []
    for owner, name, value in unused:
        if name in ignored or is_empty(value):
            continue
        if objection := _objection(name, value, shown, prompt_length, is_rated):
            objections.append((owner, name, value, objection))
    if not objections:
        return frozenset(name for _, name, value in unused if not is_empty(value))

    # The message explains the first field, and gives the flags for all of them.
    names = dict.fromkeys(name for _, name, _, _ in objections)
    flags = " ".join(map(ignoring, names))
    pronoun = "them" if len(names) > 1 else "it"
    owner, name, value, objection = objections[0]
    kind = "long field" if text_size(value) > _LONG else "field"
    raise BadRecord(f"{owner} {kind} '{name}' {objection}, or go ahead without {pronoun}: {flags}")


def ignoring(name: str) -> str:
    """Return the flag that ignores a field, quoted for a shell."""
    return shlex.join(["--ignore", name])


def may_be_a_question(name: str, value: Any, shown: list[str]) -> bool:
    """Return whether a field that is left out holds a sentence, or turns, that the model would not see."""
    if _BOOKKEEPING.fullmatch(name) or _NOTES_ON_A_SIDE.fullmatch(name) or _repeats(value, shown):
        return False
    is_sentence = isinstance(value, str) and (len(value.split()) > 1 or not value.isascii() or "?" in value)
    return is_sentence or (isinstance(value, list) and any(map(is_turn, value)))


def rates_the_answer(name: str) -> bool:
    """Return whether a field of this name judges or weights an answer."""
    return any(names.fullmatch(name) for names in (_VERDICTS, _OBJECTIONS, WEIGHTS))


def is_about_the_answer(name: str) -> bool:
    """Return whether a field of this name rates an answer, or holds the reasoning or the calls behind one."""
    return rates_the_answer(name) or bool(_SPOKEN.fullmatch(name))
