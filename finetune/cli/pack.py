"""`finetune pack` tokenizes a user's records, packs them into rows, and writes the rows as shards.

This module reads the flags and reports the outcome. `finetune.data.pack` does the packing.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.cli.flags import RecordFlags, count, field_names, home_path, number
from finetune.cli.schema import REQUIRED, Parser, argument, flag, repeated, switch
from finetune.support.console import command, counted, log, say
from finetune.support.errors import UserError

if TYPE_CHECKING:
    from finetune.data.files.inputs import Inputs
    from finetune.data.records.fields import Fields
    from finetune.data.records.keeping import Keeping
    from finetune.data.records.record import Record

_NOTABLE_OPENING = 256  # The user is told if nearly all examples open with this many equal tokens.
_FEW_ROWS = 50


@dataclass(frozen=True, kw_only=True)
class Options(RecordFlags):
    inputs: tuple[str, ...] = argument(
        "a file, a folder, a glob, or a Hub dataset's name", takes="several", metavar="INPUT"
    )
    tokenizer: str = flag("the Hub name or folder of the model that you will train", REQUIRED)
    max_length: int = flag("tokens per row", REQUIRED, read=count)
    output_dir: Path = flag("a new folder for the shards", REQUIRED, read=home_path)
    too_long: str = flag("what to do with a longer example", "error", choices=["error", "drop", "cut_middle", "split"])
    validation_fraction: float = flag("hold out about this share, by prefix group", 0.0, read=number(float, 0, 1))
    group_by: str | None = flag("a field, such as a task's id; records that agree in it stay together", metavar="FIELD")
    keep: tuple[str, ...] = repeated("a field that goes into the shards, for an objective of your own", metavar="FIELD")
    reward_field: str | None = flag("rollouts' rewards, which are compared within --group_by", metavar="FIELD")
    advantage_field: str | None = flag("in its place, their advantages as they are", metavar="FIELD")
    min_reward: float | None = flag(
        "in its place, keep only rollouts with this reward or more, for plain training", read=number(float, -1e300)
    )
    make_pairs: bool = switch("with --reward_field, make a pair of each prompt's best and worst reply")
    compare_across_prompts: bool = switch("compare the rewards of a group even where its prompts differ")
    seed: int = flag("chooses what is held out", 42, read=number(int, 0, 2**32))
    split_turns: bool = switch("where the template drops earlier reasoning, make that turn an example of its own")
    skip_bad: bool = switch("write bad records to rejects.jsonl and go on")
    overwrite: bool = switch("replace shards that an earlier `finetune pack` wrote")
    cache_dir: str | None = flag("as for training, which then finds the shards' index ready")
    workers: int | None = flag("tokenizer processes (default: the cores that this job may use)", read=count)


def _keeping(options: Options) -> "Keeping":
    """Return which of a record's fields go into the shards as columns, and refuse flags that contradict each other."""
    from finetune.data.records.fields import normal_name
    from finetune.data.records.keeping import OUR_COLUMNS, Keeping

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


def _report_sharing(folder: Path, cache_dir: str | None) -> None:
    from finetune.data.shards.mixture import open_dataset
    from finetune.data.steps import describe_savings, savings_by_group_size
    from finetune.support.store import cache_root

    dataset = open_dataset(str(folder), cache_root(cache_dir))  # Training will find this index in the cache.
    if dataset.index.shared.any():
        say(f"Tokens saved: {describe_savings(savings_by_group_size(dataset))}")


def _report_counts(folder: Path, counts: dict[str, int], max_length: int) -> None:
    fill_rate = counts["tokens"] / counts["rows"] / max_length
    target_share = counts["targets"] / counts["tokens"]
    say(
        f"{folder}: {counted(counts['documents'], 'document')} in {counted(counts['rows'], 'row')}, "
        f"{counts['tokens']:,} tokens ({fill_rate:.0%} full), {target_share:.2%} targets, "
        f"{counted(counts['prefix_groups'], 'prefix group')}"
    )


def _report_records(seen: dict[str, int], folder: Path) -> None:
    """Say which records were changed or left out. `seen` has the manifest's counts of the input."""
    if seen["cut"]:
        say(f"Cut the middle of the prompt in {seen['cut']:,} of {seen['records']:,} records.")
    if seen["by_turn"]:
        say(
            f"The template rewrites earlier turns, so {seen['by_turn']:,} of {seen['records']:,} chats became "
            "several documents."
        )
    if seen["split"]:
        say(f"Split {seen['split']:,} of {seen['records']:,} records into consecutive documents.")
    if seen["pairs"]:
        say(f"The records are {counted(seen['pairs'], 'pair')} of a chosen and a rejected answer, for --objective dpo.")
    if seen["no_advantage"]:
        say(f"{counted(seen['no_advantage'], 'rollout')} have no advantage, and will cost nothing.")
    if seen.get("parted_groups"):
        say(f"{counted(seen['parted_groups'], 'group')} held different prompts, whose rewards were compared apart.")
    if seen.get("unpaired"):
        say(f"Left out {seen['unpaired']:,} that tie or make no pair: see {folder / 'rejects.jsonl'}")
    if seen["below"]:
        say(f"Left out {seen['below']:,} for their reward: see {folder / 'rejects.jsonl'}")
    if seen["bad"] or seen["too_long"]:
        say(
            f"Left out {seen['bad']:,} bad and {seen['too_long']:,} too long, of {seen['records']:,} records: "
            f"see {folder / 'rejects.jsonl'}"
        )


def _report(manifest: dict[str, Any], folder: Path, max_length: int) -> None:
    for place, counts in ((folder, manifest["counts"]), (folder / "validation", manifest["validation"])):
        if counts:
            _report_counts(place, counts, max_length)
    if manifest["validation"]:
        say(f"The held-out records, for `finetune eval`, are in {folder / 'validation.jsonl'}")
    if manifest["unused_fields"]:
        say(f"Fields that are not trained on: {', '.join(manifest['unused_fields'])}.")
    opening = manifest["common_opening"]
    if opening >= _NOTABLE_OPENING and manifest.get("common_opening_is_on_both_sides"):
        say(f"Nearly all examples open with the same {opening:,} tokens, which are on both sides of the split.")
    _report_records(manifest["input"], folder)
    rows = manifest["counts"]["rows"]
    if rows < min(_FEW_ROWS, manifest["counts"]["documents"] / 4):
        log.warning(
            f"A batch counts rows, so {counted(rows, 'row')} will give few steps. For more, lower --max_length."
        )
    say(f"Check the targets with: {command('inspect', folder)}")


def _check_first_records(records: "Inputs", fields: "Fields") -> None:
    """Refuse a record of a wrong form near the start of the input, before transformers takes seconds to load."""
    from finetune.data.pack import bad_record
    from finetune.data.records.encoding import problem_of_form

    first = records.peek()
    problems = [problem_of_form(record, fields) for record in first]
    for record, problem in zip(first, problems, strict=True):
        if problem:
            raise bad_record(record, problem, others_are_good=not all(problems))


def main(argv: list[str]) -> None:
    more = "Reads JSONL, JSON, Parquet, CSV, TSV and text files, folders, globs, and datasets."
    options = Parser("pack", Options, more).parse(argv)
    special_tokens = options.special_tokens or "refuse"
    from tqdm import tqdm

    from finetune.data.files.inputs import Inputs
    from finetune.data.pack import Settings, check_output, pack
    from finetune.data.records.encoding import Encoder, encode_all
    from finetune.data.records.fields import Fields, normal_name
    from finetune.data.records.keeping import Keeping
    from finetune.data.records.template import TEMPLATE_DATE, template_text
    from finetune.data.records.tokens import ChatEncoder
    from finetune.data.rollouts import BestAndWorst
    from finetune.data.tokenizer import load_tokenizer, rules_fingerprint, vocabulary_fingerprint
    from finetune.models.checkpoint.format import text_files_of
    from finetune.support import host
    from finetune.support.files import digest
    from finetune.support.folders import StagedFolder

    folder = options.output_dir
    keeping = _keeping(options)
    fields = dataclasses.replace(options.fields(), kept=keeping.fields, is_rated=keeping.is_for_rollouts)
    records = Inputs(list(options.inputs), options.split, fields)
    inputs = [*records.files, *filter(None, [options.chat_template])]
    check_output(folder, inputs, options.overwrite)
    if not options.skip_bad:
        _check_first_records(records, fields)
    group_by = options.group_by and normal_name(options.group_by)
    to_pack: Iterable[Record] = records
    if options.make_pairs and group_by:
        pairing = BestAndWorst(fields, keeping, group_by, options.compare_across_prompts)
        to_pack = pairing.records(partial(Inputs, list(options.inputs), options.split, fields))
        keeping = Keeping(keeping.keep)
        fields = Fields(ignored=fields.ignored, options=fields.options, kept=keeping.fields)

    given_template = options.template_text()
    tokenizer = load_tokenizer(text_files_of(options.tokenizer))
    today = options.template_date or TEMPLATE_DATE
    chat = ChatEncoder(tokenizer, given_template, today, options.last_turn_only, options.split_turns, special_tokens)
    template = template_text(tokenizer, given_template, False) if given_template or tokenizer.chat_template else None
    settings = Settings(**{field.name: getattr(options, field.name) for field in dataclasses.fields(Settings)})
    tokenizer_path = Path(options.tokenizer).expanduser()
    # The manifest records all of this, so that training and `eval` can tell how the shards were made.
    about = {
        "tokenizer": {
            "name": str(tokenizer_path.resolve()) if tokenizer_path.exists() else options.tokenizer,
            "fingerprint": vocabulary_fingerprint(tokenizer),
            "rules": rules_fingerprint(tokenizer),
        },
        "chat_template": template and {"fingerprint": digest(template), "date": today.isoformat(), "text": template},
        "settings": {
            **dataclasses.asdict(settings),
            "own_template": bool(given_template),
            "last_turn_only": options.last_turn_only,
            "split_turns": options.split_turns,
            "special_tokens": special_tokens,
            "group_by": options.group_by,
            "fields": dataclasses.asdict(fields) | {"ignored": sorted(fields.ignored)},
        },
    }

    encoder = Encoder(chat, fields, settings.max_length, settings.too_long, group_by, keeping)
    outcomes = encode_all(to_pack, encoder, options.workers or host.cores())
    total = records.count() if sys.stderr.isatty() else None
    with (
        StagedFolder(folder, lambda: check_output(folder, inputs, options.overwrite), ["index.json"]) as staging,
        contextlib.closing(outcomes),
        tqdm(outcomes, "Tokenizing", total, unit=" records", disable=None) as shown,
    ):
        manifest = pack(shown, staging, settings, about)
    _report(manifest, folder, settings.max_length)
    _report_sharing(folder, options.cache_dir)
