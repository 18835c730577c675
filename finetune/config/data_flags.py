"""The flags that say how a user's records are read and packed. With `data`, each is also a key of a recipe."""

import argparse
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from finetune.config.flags import (
    count,
    delimiter,
    flag,
    flags_of,
    home_path,
    iso_date,
    mapping,
    number,
    read_value,
    repeated,
    switch,
)

SPLIT_SEED = 42


@dataclass(frozen=True, kw_only=True)
class RecordFlags:
    """How to read a user's records."""

    chat_template: Path | None = flag("a Jinja file to use in place of the model's template", read=Path, metavar="FILE")
    chat_template_kwargs: dict[str, Any] | None = flag(
        "variables for the template, as enable_thinking=false", read=mapping, metavar="KEY=VALUE"
    )
    template_date: date | None = flag("the date that a template sees", read=iso_date, metavar="YYYY-MM-DD")
    documents: Path | None = flag(
        "a folder of .txt, .md and .pdf files; the one that a record names goes before its question",
        read=home_path,
        metavar="FOLDER",
    )
    document_field: str | None = flag("the field that names it (default: the one with a file's name)", metavar="NAME")
    documents_for: str | None = flag(
        "who reads it (default: student); with teacher, `distill` moves it into the weights",
        choices=["student", "teacher"],
    )
    last_turn_only: bool = switch("only each conversation's last answer is a target")
    split: str | None = flag("the split of a folder or a dataset (default: a dataset's train split)")
    ignore: tuple[str, ...] = repeated("leave out a field or a part, such as one that was refused", metavar="NAME")
    special_tokens: str | None = flag(
        "what becomes of a turn token that a message spells (default: refuse)", choices=["refuse", "text", "token"]
    )
    delimiter: str | None = flag(
        "what separates a table's cells, such as ';' or ', ' (default: as in its header)", read=delimiter
    )
    quoting: str | None = flag(
        "whether a table's quotes enclose cells, or are text (default: as it shows)", choices=["csv", "none"]
    )
    messages_field: str | None = flag("the field that holds the messages, if it has an unusual name", metavar="NAME")
    prompt_field: str | None = flag("the same for the prompt", metavar="NAME")
    completion_field: str | None = flag("the same for the completion", metavar="NAME")
    text_field: str | None = flag("the same for plain text", metavar="NAME")

    chosen_field: str | None = flag("the same for a pair's better answer", metavar="NAME")
    rejected_field: str | None = flag("the same for a pair's worse answer", metavar="NAME")
    answer_fields: tuple[str, ...] = flag(
        "in their place, two answers of which --winner_field names one", (), takes="several", metavar="NAME"
    )
    winner_field: str | None = flag("holds the better answer's field name, A, B, a number, or tie", metavar="NAME")
    winner_numbering: str | None = flag(
        "the numbers of the two answers there; signed is above 0 for the second", choices=["0,1", "1,2", "signed"]
    )


@dataclass(frozen=True, kw_only=True)
class PackFlags(RecordFlags):
    """How to turn those records into examples."""

    max_length: int | None = flag("the most tokens in an example (default: the model's context)", read=count)
    too_long: str = flag("what to do with a longer example", "error", choices=["error", "drop", "cut_middle", "split"])
    validation_fraction: float | None = flag(
        "hold out about this share, by whole documents (default: 0 in `pack`, about 0.05 in `train`)",
        read=number(float, 0, 1),
    )
    group_by: str | None = flag("a field, such as a task's id; records that agree in it stay together", metavar="FIELD")
    keep: tuple[str, ...] = repeated("a field that goes into the shards, for an objective of your own", metavar="FIELD")
    reward_field: str | None = flag("rollouts' rewards, which are compared within --group_by", metavar="FIELD")
    advantage_field: str | None = flag("in its place, their advantages as they are", metavar="FIELD")
    min_reward: float | None = flag(
        "in its place, keep only rollouts with this reward or more, for plain training", read=number(float, -1e300)
    )
    make_pairs: bool = switch("with --reward_field, make a pair of each prompt's best and worst reply")
    compare_across_prompts: bool = switch("compare the rewards of a group even where its prompts differ")
    split_turns: bool = switch("where the template drops earlier reasoning, make that turn an example of its own")
    skip_bad: bool = switch("write bad records to rejects.jsonl and go on")
    workers: int | None = flag("tokenizer processes (default: the cores that this job may use)", read=count)


# A recipe has a `chat_template` of its own, which also packs its `data`.
DATA_OPTIONS = {name: declared for name, (declared, _) in flags_of(PackFlags).items() if name != "chat_template"}


def read_data_options(options: dict[str, Any]) -> PackFlags:
    """Read a recipe's `data_options` as the flags of `pack`. A bad one raises a `ValueError`."""
    values: dict[str, Any] = {}
    for name, given in options.items():
        if name not in DATA_OPTIONS:
            raise ValueError(f"'{name}' is not an option of `finetune pack`")
        declared = DATA_OPTIONS[name]
        try:
            if declared.takes == "none":
                if not isinstance(given, bool):
                    raise argparse.ArgumentTypeError("it is true or false")
                values[name] = given
            elif declared.read is mapping:
                values[name] = given if isinstance(given, dict) else mapping(str(given))
            elif declared.takes == "one":
                values[name] = read_value(declared, str(given))
            else:
                words = given if isinstance(given, list) else [given]
                values[name] = tuple(read_value(declared, str(word)) for word in words)
        except argparse.ArgumentTypeError as error:
            raise ValueError(f"{name}: {error}") from None
    return PackFlags(**values)
