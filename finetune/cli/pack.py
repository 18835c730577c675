"""`finetune pack` tokenizes a user's records, packs them into rows, and writes the rows as shards.

This module reads the flags and reports the outcome. `finetune.data.packer` does the packing.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.cli.schema import Parser
from finetune.config.data_flags import SPLIT_SEED, PackFlags
from finetune.config.flags import REQUIRED, argument, count, flag, home_path, number, switch
from finetune.support.console import command, counted, log, say

_NOTABLE_OPENING = 256  # The user is told if nearly all examples open with this many equal tokens.
_FEW_ROWS = 50


@dataclass(frozen=True, kw_only=True)
class Options(PackFlags):
    inputs: tuple[str, ...] = argument(
        "a file, a folder, a glob, or a Hub dataset's name", takes="several", metavar="INPUT"
    )
    tokenizer: str = flag("the Hub name or folder of the model that you will train", REQUIRED)
    max_length: int = flag("tokens per row", REQUIRED, read=count)
    output_dir: Path = flag("a new folder for the shards", REQUIRED, read=home_path)
    seed: int = flag("chooses what is held out", SPLIT_SEED, read=number(int, 0, 2**32))
    overwrite: bool = switch("replace shards that an earlier `finetune pack` wrote")
    cache_dir: str | None = flag("as for training, which then finds the shards' index ready")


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


def _report(manifest: dict[str, Any], folder: Path, max_length: int) -> None:
    from finetune.data.packer import describe_records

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
    for sentence in describe_records(manifest["input"], folder):
        say(sentence)
    rows = manifest["counts"]["rows"]
    if rows < min(_FEW_ROWS, manifest["counts"]["documents"] / 4):
        log.warning(
            f"A batch counts rows, so {counted(rows, 'row')} will give few steps. For more, lower --max_length."
        )
    say(f"Check the targets with: {command('inspect', folder)}")


def main(argv: list[str]) -> None:
    more = "Reads JSONL, JSON, Parquet, CSV, TSV and text files, folders, globs, and datasets."
    options = Parser("pack", Options, more).parse(argv)
    from finetune.data.pack import Settings
    from finetune.data.packer import Packer, chat_encoder
    from finetune.data.tokenizer import load_tokenizer
    from finetune.models.checkpoint.format import text_files_of

    folder = options.output_dir
    packer = Packer(options.inputs, options, options.cache_dir)
    packer.check_output(folder, options.overwrite)
    packer.check_first_records()
    chat = chat_encoder(options, load_tokenizer(text_files_of(options.tokenizer)))
    settings = Settings(
        max_length=options.max_length,
        too_long=options.too_long,
        skip_bad=options.skip_bad,
        validation_fraction=options.validation_fraction or 0.0,
        seed=options.seed,
        compare_across_prompts=options.compare_across_prompts,
    )
    manifest = packer.pack(chat, options.tokenizer, settings, folder, options.overwrite)
    _report(manifest, folder, options.max_length)
    _report_sharing(folder, options.cache_dir)
