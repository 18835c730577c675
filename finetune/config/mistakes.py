"""This module words a setting's bad value as a sentence with a way forward, in place of the validator's own text."""

from pydantic import ValidationError

# For each type of pydantic's errors, this says what the setting needs. The braces are filled from the error.
_NEEDS = {
    "int_parsing int_from_float int_type": "it needs a whole number",
    "float_parsing float_type finite_number": "it needs a number",
    "bool_parsing bool_type": "it needs true or false",
    "string_type": "it needs one word or text",
    "string_too_short": "it may not be empty",
    "list_type": "it needs a list",
    "dict_type": "it needs key=value pairs",
    "literal_error": "it needs {expected}",
    "greater_than_equal": "it must be at least {ge}",
    "greater_than": "it must be greater than {gt}",
    "less_than_equal": "it must be at most {le}",
    "less_than": "it must be less than {lt}",
}
_NEEDS_BY_TYPE = {kind: text for kinds, text in _NEEDS.items() for kind in kinds.split()}
# Other trainers take more kinds of value for these keys.
_WAYS_FORWARD = {
    "optim": "Remove it, since the optimizer is AdamW unless a script gives the Trainer its own",
    "bf16": "With `data`, leaving it unset means bf16 where the GPU has it",
    "warmup_steps": "For a share of the steps, set warmup_ratio",
    "lr_scheduler_type": "For a floor, set min_lr_ratio",
}


def describe_problems(error: ValidationError) -> list[str]:
    """Return a sentence for each setting that has a bad value, or for each conflict between settings."""
    by_key: dict[str, str] = {}
    for item in error.errors():
        needs = _NEEDS_BY_TYPE.get(item["type"])
        problem = needs.format(**item.get("ctx", {})) if needs else item["msg"].removeprefix("Value error, ")
        key = str(item["loc"][0]) if item["loc"] else ""  # A conflict has no location.
        if key:
            problem = f"{key}: {problem}"
            if not isinstance(item["input"], dict):
                problem += f" (got {item['input']!r:.80})"
        if key in _WAYS_FORWARD:
            problem += f". {_WAYS_FORWARD[key]}"
        by_key.setdefault(key, f"Bad setting: {problem}.")
    return list(by_key.values())
