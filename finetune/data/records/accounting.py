"""The rule that none of a record is left out unnoticed.

A field that is not rendered is one of three things. It changes what should be learnt: it rules an answer out, weights
it, or holds something that the model would need to see. That is refused, unless the user passes `--ignore NAME`. Or it
only repeats what is rendered. Or it is bookkeeping. The last two are listed in the summary.
"""

import re
import shlex
from typing import Any

from finetune.data.records.fields import PROMPTS, SYSTEMS, as_number, is_empty, is_turn, normal_name
from finetune.data.records.record import BadRecord
from finetune.support.limits import levels, text_size


def _names(words: str) -> re.Pattern[str]:
    """Any of these patterns. `is_good` also matches `is good` and, as names are in lower case, `isGood`."""
    return re.compile("|".join(words.split()).replace("_", "[_ -]?"))


_VERDICTS = _names(
    r"label kto_tag (is_)?(desirable|correct(ness\w*)?|accepted|valid|verified|good|preferred) "
    r"success passed resolved reward thumbs_up"
)
_BAD_WORDS = _names(r"bad rejected wrong incorrect undesirable fail(ed|ure)?")
_OBJECTIONS = _names(r"(is_)?(undesirable|incorrect|bad|negative|rejected|wrong) skip excluded? masked")
WEIGHTS = _names(r"(\w+_)?weights? loss(_scale|_mask)? train(ing|able|_on)? advantages? mask")
_PREFERENCES = _names(r"(\w+_)?(chosen|rejected)(_\w+)? non_preferred_\w+ train_detail")
_MEDIA = _names(r"(image|img|picture|photo|video|audio|file|attachment)s?(_(url|path|data|byte)s?)?")
_CHOICES = _names(r"(option|choice)_[a-e1-5] (op)?[a-e]")
_CONTEXTS = _names(
    r"(context|passage|document|paragraph|choice|option|candidate|evidence|input|table|tool|function)s? "
    r"(\w+_)?(choices|options|context|history|tools) book article story excerpt schema hint " + " ".join(SYSTEMS)
)
_QUESTIONS = _names("instructions query problem text " + " ".join(PROMPTS))
_SPOKEN = _names(
    r"(\w+_)?(rationale|reasoning|thoughts?|thinking)(_(content|details|blocks|trace|steps))? "
    r"(complex_|long_)?cot think solution (tool|function)_calls?"
)
_BOOKKEEPING = re.compile(
    r"(\w+[_ ])?(id|uuid|url|hash|index)|source|meta(data)?|license|\w*signature|annotations|citations|logprobs"
)
_LONG = 200  # characters
_FORMATTING = 300  # the most characters that a ready-made prompt adds to its parts


def _repeats(value: Any, shown: list[str]) -> bool:
    """Whether a field holds nothing new: it is part of what is shown, or all of that again in some format."""
    texts = [x.strip() for level in levels(value) for x in level if isinstance(x, str)]
    if isinstance(value, list) and any(map(is_turn, value)):
        texts = [text for text in texts if len(text) > 20]  # not its roles
    if texts and all(any(text in part for part in shown) for text in texts):
        return len(texts) == 1 or sum(map(len, texts)) > 20  # a few letters, as of choices, turn up anywhere
    paragraphs = [paragraph.strip() for part in shown[-2:] for paragraph in part.split("\n\n")]
    is_short = isinstance(value, str) and len(value) < sum(map(len, shown)) + _FORMATTING
    return is_short and all(paragraph in value for paragraph in paragraphs)


def _mark(name: str, value: Any) -> str | None:
    """The objection to a field that rules an answer out or weights it."""
    single = value[0] if isinstance(value, list) and len(value) == 1 else value
    number = as_number(single) if isinstance(single, str | int | float) else None
    word = single.strip().lower() if isinstance(single, str) else ""
    is_bad = (number is not None and number <= 0) or _BAD_WORDS.fullmatch(word)
    if (_VERDICTS.fullmatch(name) and is_bad) or (_OBJECTIONS.fullmatch(name) and (number or word == "x")):
        use = ", use it with --reward_field reward or --min_reward" if name == "reward" else ""
        return f"is {value!r}, which may mark an answer to avoid. Remove such examples{use}"
    if WEIGHTS.fullmatch(name) and number != 1 and (number is not None or isinstance(value, list)):
        use = f"use it with --advantage_field {name}" if "advantage" in name else f"keep it with --keep {name}"
        return f"is {str(value)[:40]}, and plain targets cannot be weighted. Remove what should not be trained, {use}"
    return None


def _unspoken(name: str, value: Any, shown: list[str]) -> str | None:
    """The objection to a field that holds what the assistant thought or did."""
    if _SPOKEN.fullmatch(name) and text_size(value) and as_number(value) is None and not _repeats(value, shown):
        return "would be left out. Put it in the assistant's turn, as 'reasoning_content' or 'tool_calls'"
    if (name, value) == ("channel", "analysis"):
        return "marks reasoning, which would be trained as an answer. Make it the next turn's 'reasoning_content'"
    return None


def _objection(name: str, value: Any, shown: list[str], asked: int | None) -> str | None:
    if objection := _mark(name, value) or _unspoken(name, value, shown):
        return objection
    for key, item in value.items() if isinstance(value, dict) else ():  # such as `metadata`
        if objection := _mark(normal_name(key), item) or _unspoken(normal_name(key), item, shown):
            return f"has '{key}', which {objection}"
    is_number = isinstance(value, str | int | float) and as_number(value) is not None
    if _PREFERENCES.fullmatch(name) and not is_number:
        return "holds a preference or a part to train, which would be passed over. Put the wanted answer in the chat"
    if _MEDIA.fullmatch(name) and not (name.startswith("file") and isinstance(value, str)):
        return "holds something that the model would not see. Only text can be trained on"
    if _BOOKKEEPING.fullmatch(name) or (is_number and not _CHOICES.fullmatch(name)):
        return None
    # A field that is longer than the prompt is more likely the passage than a note on it.
    may_be_asked = asked is not None and (_QUESTIONS.fullmatch(name) or text_size(value) > max(_LONG, asked))
    matters = may_be_asked or _CONTEXTS.fullmatch(name) or _CHOICES.fullmatch(name)
    if matters and not _repeats(str(value) if is_number else value, shown):
        return "would be left out. Put its text in the prompt, as a pair's 'context' field does"
    return None


def account_for(
    unused: list[tuple[str, str, Any]], shown: list[str], asked: int | None, ignored: frozenset[str]
) -> frozenset[str]:
    """Refuse an unused field that matters, and return the names of the rest.

    `unused` has (owner, name, value). `asked` is the length of the prompt, or None if the user has named it.
    """
    objections = [
        (owner, name, value, objection)
        for owner, name, value in unused
        if name not in ignored and not is_empty(value) and (objection := _objection(name, value, shown, asked))
    ]
    if objections:
        owner, name, value, objection = objections[0]
        kind, names = "long field" if text_size(value) > _LONG else "field", dict.fromkeys(o[1] for o in objections)
        flags = " ".join(map(ignoring, names))
        raise BadRecord(
            f"{owner} {kind} '{name}' {objection}, or go ahead without {'them' if len(names) > 1 else 'it'}: {flags}"
        )
    return frozenset(name for _, name, value in unused if not is_empty(value))


def ignoring(name: str) -> str:
    return shlex.join(["--ignore", name])


def rates_the_answer(name: str) -> bool:
    return any(names.fullmatch(name) for names in (_VERDICTS, _OBJECTIONS, WEIGHTS))


def is_about_the_answer(name: str) -> bool:
    return rates_the_answer(name) or bool(_SPOKEN.fullmatch(name))
