"""finetune pack"""

import argparse
import contextlib
import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.cli.flags import Parser, add_record_flags, count, number, record_fields
from finetune.support.console import command, counted, log, say
from finetune.support.errors import UserError

if TYPE_CHECKING:
    from finetune.data.records.keeping import Keeping


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser("pack", "Reads JSONL, JSON, Parquet, CSV, TSV and text files, folders, globs, and datasets.")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a file, a folder, a glob, or a Hub dataset's name")
    parser.flag("--tokenizer", "the Hub name or folder of the model that you will train", required=True)
    parser.flag("--max_length", "tokens per row", type=count, required=True)
    parser.flag("--output_dir", "a new folder for the shards", type=Path, required=True)
    parser.flag(
        "--too_long",
        "what to do with a longer example",
        choices=["error", "drop", "cut_middle", "split"],
        default="error",
    )
    parser.flag(
        "--validation_fraction", "hold out about this share, by prefix group", type=number(float, 0, 1), default=0.0
    )
    parser.flag("--group_by", "a field, such as a task's id; records that agree in it stay together", metavar="FIELD")
    parser.flag(
        "--keep",
        "a field that goes into the shards, for an objective of your own; may be repeated",
        action="append",
        default=[],
        metavar="FIELD",
    )
    parser.flag("--reward_field", "rollouts' rewards, which are compared within --group_by", metavar="FIELD")
    parser.flag("--advantage_field", "in its place, their advantages as they are", metavar="FIELD")
    parser.flag(
        "--min_reward",
        "in its place, keep only rollouts with this reward or more, for plain training",
        type=number(float, -1e300),
    )
    parser.flag("--seed", "chooses what is held out", type=number(int, 0, 2**32), default=42)
    parser.switch("--split_turns", "where the template drops earlier reasoning, make that turn an example of its own")
    parser.switch("--skip_bad", "write bad records to rejects.jsonl and go on")
    parser.switch("--overwrite", "replace shards that an earlier `finetune pack` wrote")
    parser.flag("--cache_dir", "as for training, which then finds the shards' index ready")
    parser.flag("--workers", "tokenizer processes (default: the cores that this job may use)", type=count)
    add_record_flags(parser)
    return parser.parse(argv)


def _keeping(arguments: argparse.Namespace) -> "Keeping":
    from finetune.data.records.fields import normal_name
    from finetune.data.records.keeping import OUR_COLUMNS, Keeping

    reward = arguments.reward_field or (None if arguments.min_reward is None else "reward")
    keep = tuple(normal_name(name) for given in arguments.keep for name in given.split(","))
    keeping = Keeping(
        keep,
        reward and normal_name(reward),
        arguments.advantage_field and normal_name(arguments.advantage_field),
        arguments.min_reward,
    )
    if reward and keeping.advantage:
        raise UserError("--advantage_field takes the place of --reward_field and --min_reward. Remove one.")
    if reward and keeping.is_for_rollouts and not arguments.group_by:
        raise UserError("Rewards are compared among the rollouts of one task. Name its field with --group_by.")
    if taken := set(keep) & set(OUR_COLUMNS):
        raise UserError(f"--keep cannot take '{min(taken)}', which is the name of one of our own columns. Rename it.")
    return keeping


def _report_sharing(folder: Path, cache_dir: str | None) -> None:
    from finetune.data.shards.mixture import open_dataset
    from finetune.data.steps import describe_savings, savings_by_group_size
    from finetune.support.files import cache_root

    dataset = open_dataset(str(folder), cache_root(cache_dir))  # training will find this index in the cache
    if dataset.index.shared.any():
        say(f"Tokens saved: {describe_savings(savings_by_group_size(dataset))}")


def _report(manifest: dict[str, Any], folder: Path, max_length: int) -> None:
    for name, counts in ((folder, manifest["counts"]), (folder / "validation", manifest["validation"])):
        if counts:
            say(
                f"{name}: {counted(counts['documents'], 'document')} in {counted(counts['rows'], 'row')}, "
                f"{counts['tokens']:,} tokens "
                f"({counts['tokens'] / counts['rows'] / max_length:.0%} full), "
                f"{counts['targets'] / counts['tokens']:.2%} targets, "
                f"{counted(counts['prefix_groups'], 'prefix group')}"
            )
    seen = manifest["input"]
    if manifest["validation"]:
        say(f"The held-out records, for `finetune eval`, are in {folder / 'validation.jsonl'}")
    if unused := manifest["unused_fields"]:
        say(f"Fields that are not trained on: {', '.join(unused)}.")
    if manifest["common_opening"] >= 256 and manifest["validation"] and not manifest["settings"]["group_by"]:
        say(
            f"Nearly all examples open with the same {manifest['common_opening']:,} tokens, which are on both sides "
            "of the split."
        )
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
    if seen["below"]:
        say(f"Left out {seen['below']:,} for their reward: see {folder / 'rejects.jsonl'}")
    if seen["bad"] or seen["too_long"]:
        say(
            f"Left out {seen['bad']:,} bad and {seen['too_long']:,} too long, of {seen['records']:,} records: "
            f"see {folder / 'rejects.jsonl'}"
        )
    if (rows := manifest["counts"]["rows"]) < min(50, manifest["counts"]["documents"] / 4):
        log.warning(
            f"A batch counts rows, so {counted(rows, 'row')} will give few steps. For more, lower --max_length."
        )
    say(f"Check the targets with: {command('inspect', folder)}")


def main(argv: list[str]) -> None:
    arguments = _parse(argv)
    arguments.special_tokens = arguments.special_tokens or "refuse"
    from tqdm import tqdm

    from finetune.data.files.inputs import Inputs
    from finetune.data.pack import Settings, bad_record, check_output, pack
    from finetune.data.records.encoding import Encoder, encode_all, problem_of_form
    from finetune.data.records.fields import normal_name
    from finetune.data.records.template import TEMPLATE_DATE, template_text
    from finetune.data.records.tokens import ChatEncoder
    from finetune.data.tokenizer import load_tokenizer, rules_fingerprint, vocabulary_fingerprint
    from finetune.support import host
    from finetune.support.files import digest, staged_folder
    from finetune.support.hub import fetch
    from finetune.support.limits import TEXT_CHARACTERS
    from finetune.support.text import read_text

    folder, keeping = arguments.output_dir.expanduser(), _keeping(arguments)
    fields = dataclasses.replace(record_fields(arguments), kept=keeping.fields)
    records = Inputs(arguments.inputs, arguments.split, fields)
    inputs = [*records.files, *filter(None, [arguments.chat_template])]
    check_output(folder, inputs, arguments.overwrite)
    if not arguments.skip_bad:  # before transformers loads
        first = records.peek()
        problems = [problem_of_form(record, fields) for record in first]
        for record, problem in zip(first, problems, strict=True):
            if problem:
                raise bad_record(record, problem, others_are_good=not all(problems))
    given = read_text(arguments.chat_template, TEXT_CHARACTERS) if arguments.chat_template else None
    tokenizer = load_tokenizer(fetch(arguments.tokenizer))
    today = arguments.template_date or TEMPLATE_DATE
    chat = ChatEncoder(
        tokenizer, given, today, arguments.last_turn_only, arguments.split_turns, arguments.special_tokens
    )
    template = template_text(tokenizer, given, False) if given or tokenizer.chat_template else None
    settings = Settings(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Settings)})
    local = Path(arguments.tokenizer).expanduser()
    about = {
        "tokenizer": {
            "name": str(local.resolve()) if local.exists() else arguments.tokenizer,
            "fingerprint": vocabulary_fingerprint(tokenizer),
            "rules": rules_fingerprint(tokenizer),
        },
        "chat_template": template and {"fingerprint": digest(template), "date": today.isoformat(), "text": template},
        "settings": {
            **dataclasses.asdict(settings),
            "own_template": bool(given),
            "last_turn_only": arguments.last_turn_only,
            "split_turns": arguments.split_turns,
            "special_tokens": arguments.special_tokens,
            "group_by": arguments.group_by,
            "fields": dataclasses.asdict(fields) | {"ignored": sorted(fields.ignored)},
        },
    }
    encoder = Encoder(
        chat,
        fields,
        settings.max_length,
        settings.too_long,
        arguments.group_by and normal_name(arguments.group_by),
        keeping,
    )
    outcomes = encode_all(records, encoder, arguments.workers or host.cores())
    total = records.count() if sys.stderr.isatty() else None
    with (
        staged_folder(folder, lambda: check_output(folder, inputs, arguments.overwrite), "index.json") as staging,
        contextlib.closing(outcomes),
        tqdm(outcomes, "Tokenizing", total, unit=" records", disable=None) as shown,
    ):
        manifest = pack(shown, staging, settings, about)
    _report(manifest, folder, settings.max_length)
    _report_sharing(folder, arguments.cache_dir)
