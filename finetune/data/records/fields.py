"""The names that records use for their parts, and the rule that none of a record is left out unnoticed.

A field that is not rendered is one of three things. It changes what should be learnt: it rules an answer out, weights
it, or holds something that the model would need to see. That is refused, unless the user passes `--ignore NAME`. Or it
only repeats what is rendered. Or it is bookkeeping. The last two are listed in the summary.
"""

import re
import shlex
from dataclasses import dataclass
from typing import Any

from finetune.data.records.record import BadRecord
from finetune.limits import PastLimit, levels, parse_json, text_size

CHATS = ("messages", "conversations", "conversation", "contents")
PROMPTS, COMPLETIONS = ("prompt", "instruction", "question"), ("completion", "output", "response", "answer")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction")


def _names(words: str) -> re.Pattern[str]:
    return re.compile("|".join(words.split()))


_VERDICTS = _names(
    r"label kto_tag (is_)?(desirable|correct|accepted|valid|good|preferred) success passed resolved reward"
)
_OBJECTIONS = _names(r"(is_)?(undesirable|incorrect|bad|negative|rejected|wrong) skip excluded? masked")
WEIGHTS = _names(r"(\w+_)?weights? loss(_scale|_mask)? train(ing|able|_on)? advantages? mask")
_PREFERENCES = _names(r"(\w+_)?(chosen|rejected)(_\w+)? train_detail")
_MEDIA = _names(r"(image|img|picture|photo|video|audio|file|attachment)s?(_(url|path|data|byte)s?)?")
_CONTEXTS = _names(
    r"(context|passage|document|paragraph|choice|option|candidate|evidence|input|table|tool|function)s? "
    r"(\w+_)?(choices|options|context) (option|choice)_?[a-e1-5] history book article story excerpt schema hint "
    r"reasoning(_content)? thinking " + " ".join(SYSTEMS)
)
_BOOKKEEPING = _names(r"(\w+[_ ])?(id|uuid|url|hash|index) source meta(data)? license")
_LONG = 200  # characters


@dataclass(frozen=True)
class Fields:
    """How to read records, where the user has said."""

    messages: str | None = None
    prompt: str | None = None
    completion: str | None = None
    text: str | None = None
    ignored: frozenset[str] = frozenset()
    delimiter: str | None = None
    quoting: str | None = None

    def named(self) -> dict[str, str]:
        given = {"messages": self.messages, "prompt": self.prompt, "completion": self.completion, "text": self.text}
        return {kind: normal_name(name) for kind, name in given.items() if name}

    def heads(self) -> set[str]:
        """Columns that mark a table's header line."""
        given = {name for kind, name in self.named().items() if kind != "completion"}
        return given or {*CHATS, *PROMPTS, "text", "input_ids"}


def normal_name(name: Any) -> str:
    return str(name).strip().lower()


def is_turn(value: Any) -> bool:
    names = set(map(normal_name, value)) if isinstance(value, dict) else set()
    return bool({"role", "from"} & names) and not {*CHATS, *PROMPTS} & names


def lowered(value: Any, what: str) -> dict[str, Any]:
    """An object's fields by their normal names. Parquet gives every row every field, so a null means absent."""
    if not isinstance(value, dict):
        raise BadRecord(f"{what} should be an object, but is {type(value).__name__}")
    result: dict[str, Any] = {}
    for key, item in value.items():
        if (
            item is not None and item == item and result.setdefault(normal_name(key), item) != item
        ):  # NaN is pandas' null
            raise BadRecord(f"{what} has two fields named '{normal_name(key)}', but for their case. Rename one")
    return result


def parsed(value: Any, what: str) -> Any:
    """Tables keep lists and objects as JSON text, and some writers encode that twice."""
    try:
        for _ in range(2):
            value = parse_json(value) if isinstance(value, str) else value
    except PastLimit as error:
        raise BadRecord(f"{what} cannot be read: {error}") from None
    except ValueError as error:
        raise BadRecord(f"{what} is text that is not valid JSON ({error})") from None
    return value


def listed(value: Any, what: str) -> list[Any]:
    value = parsed(value, what)
    return value if isinstance(value, list) else [value]


def as_number(value: Any) -> float | None:
    """A number or a yes or no, however it is spelt."""
    words = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
    try:
        return words[text] if (text := str(value).strip().lower()) in words else float(text)
    except ValueError:
        return None


def is_empty(value: Any) -> bool:
    return value.strip() in ("", "[]", "{}") if isinstance(value, str) else value in (None, [], {})


def _repeats(value: Any, shown: list[str]) -> bool:
    """Whether a field holds nothing new: it is part of what is shown, or all of that again in some format."""
    texts = [x.strip() for level in levels(value) for x in level if isinstance(x, str)]
    if isinstance(value, list) and any(map(is_turn, value)):
        texts = [text for text in texts if len(text) > 20]  # not its roles
    if texts and all(any(text in part for part in shown) for text in texts):
        return len(texts) == 1 or sum(map(len, texts)) > 20  # a few letters, as of choices, turn up anywhere
    parts = [part.strip() for part in shown]
    return (
        isinstance(value, str) and all(part in value for part in parts[-2:]) and len(value) < sum(map(len, parts)) + 300
    )


def _objection(name: str, value: Any, shown: list[str], asked: int | None) -> str | None:
    number = as_number(value) if isinstance(value, str | int | float) else None
    if (_VERDICTS.fullmatch(name) and number is not None and number <= 0) or (_OBJECTIONS.fullmatch(name) and number):
        return f"is {value!r}, which may mark an answer to avoid. Remove such examples"
    if WEIGHTS.fullmatch(name) and number != 1 and (number is not None or isinstance(value, list)):
        return f"is {str(value)[:40]}, and targets cannot be weighted. Remove what should not be trained"
    if _PREFERENCES.fullmatch(name) and number is None:
        return "holds a preference or a part to train, which would be passed over. Put the wanted answer in the chat"
    if _MEDIA.fullmatch(name) and not (name.startswith("file") and isinstance(value, str)):
        return "holds something that the model would not see. Only text can be trained on"
    if _BOOKKEEPING.fullmatch(name) or number is not None:
        return None
    is_long = asked is not None and text_size(value) > max(_LONG, asked)  # more likely the passage than a note on it
    if (is_long or _CONTEXTS.fullmatch(name)) and not _repeats(value, shown):
        return "would be left out. Put its text in the prompt, as a pair's 'context' field does"
    return None


def account_for(
    unused: list[tuple[str, str, Any]], shown: list[str], asked: int | None, ignored: frozenset[str]
) -> frozenset[str]:
    """Refuse an unused field that matters, and return the names of the rest.

    `unused` has (owner, name, value). `asked` is the length of the prompt, or None if length alone is no objection.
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
