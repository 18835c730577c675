"""This module turns the flags for reading and packing into what the readers take, and refuses contradictions."""

from collections.abc import Iterable
from dataclasses import replace

from finetune.config.data_flags import PackFlags, RecordFlags
from finetune.data.records.fields import Fields, Sides, normal_name
from finetune.data.records.keeping import OUR_COLUMNS, Keeping
from finetune.support.errors import UserError
from finetune.support.limits import TEXT_CHARACTERS
from finetune.support.text import read_text


def field_names(given: Iterable[str]) -> list[str]:
    """Read the names of records' fields. One word may hold several, with commas between them."""
    return list(dict.fromkeys(normal_name(name) for word in given for name in word.split(",") if name))


def _sides(options: RecordFlags) -> Sides | None:
    answers = field_names(options.answer_fields)
    names_a_side = options.chosen_field or options.rejected_field
    if options.winner_field or answers or options.winner_numbering:
        if len(answers) != 2 or not options.winner_field or names_a_side:
            raise UserError("Name a pair as --answer_fields FIRST SECOND --winner_field NAME, with no --chosen_field.")
        sides = Sides(answers[0], answers[1], normal_name(options.winner_field), options.winner_numbering)
    elif names_a_side:
        sides = Sides(normal_name(options.chosen_field or "chosen"), normal_name(options.rejected_field or "rejected"))
    else:
        return None
    if options.completion_field or options.text_field:
        raise UserError("A pair has two answers, so remove --completion_field and --text_field.")
    return sides


def _with_documents(fields: Fields, options: RecordFlags) -> Fields:
    if not options.documents:
        for name in ("document_field", "documents_for"):
            if getattr(options, name):
                raise UserError(f"--{name} is about the files in a folder. Give that folder with --documents.")
        return fields
    if not options.documents.is_dir():
        raise UserError(f"--documents takes a folder, and there is none at {options.documents}.")
    field = options.document_field and normal_name(options.document_field)
    folder = str(options.documents.resolve())
    return replace(fields, documents=folder, document_field=field, documents_for=options.documents_for)


def fields_of(options: RecordFlags) -> Fields:
    names = options.messages_field, options.prompt_field, options.completion_field, options.text_field
    ignored = frozenset(field_names(options.ignore))
    fields = Fields(*names, ignored, options.delimiter, options.quoting, options.chat_template_kwargs or {})
    if sides := _sides(options):  # Beside a pair, a chat is the prompt.
        fields = replace(fields, sides=sides, prompt=options.prompt_field or options.messages_field, messages=None)
    return _with_documents(fields, options)


def given_template(options: RecordFlags) -> str | None:
    return read_text(options.chat_template, TEXT_CHARACTERS) if options.chat_template else None


def keeping_of(options: PackFlags) -> Keeping:
    """Return which of a record's fields go into the shards as columns, and refuse flags that contradict each other."""
    default_reward = None if options.min_reward is None else "reward"
    reward = options.reward_field or default_reward
    keep = tuple(field_names(options.keep))
    keeping = Keeping(
        keep,
        reward and normal_name(reward),
        options.advantage_field and normal_name(options.advantage_field),
        options.min_reward,
    )
    if reward and keeping.advantage:
        raise UserError("--advantage_field takes the place of --reward_field and --min_reward. Remove one.")
    for name in ("make_pairs", "compare_across_prompts"):
        if getattr(options, name) and not (keeping.reward and keeping.is_for_rollouts):
            raise UserError(f"--{name} works on rewards. Give --reward_field and --group_by, with no --min_reward.")
    if reward and keeping.is_for_rollouts and not options.group_by:
        raise UserError("Rewards are compared among the rollouts of one task. Name its field with --group_by.")
    taken = set(keep) & set(OUR_COLUMNS)
    if taken:
        raise UserError(f"--keep cannot take '{min(taken)}', which is the name of one of our own columns. Rename it.")
    return keeping
