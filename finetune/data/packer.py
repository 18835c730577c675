"""A Packer takes a user's files all the way to a folder of shards. `finetune pack` and `train --data` both use it."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from finetune.config.data_flags import PackFlags
from finetune.data.files.inputs import Inputs
from finetune.data.options import fields_of, given_template, keeping_of
from finetune.data.pack import REJECTS, Settings, bad_record, check_output, pack
from finetune.data.records.encoding import Encoder, encode_all, problem_of_form
from finetune.data.records.fields import Fields, normal_name
from finetune.data.records.keeping import Keeping
from finetune.data.records.record import Record
from finetune.data.records.template import TEMPLATE_DATE, template_text
from finetune.data.records.tokens import ChatEncoder
from finetune.data.rollouts import BestAndWorst
from finetune.data.tokenizer import describe_tokenizer
from finetune.support import host
from finetune.support.console import counted
from finetune.support.files import digest
from finetune.support.folders import StagedFolder
from finetune.support.hashes import content_hash
from finetune.support.store import cache_root


class Packer:
    """Making a Packer finds the files, and needs no tokenizer. It can pack once. With `asks`, it packs prompts."""

    def __init__(self, names: Sequence[str], options: PackFlags, cache_dir: str | None, asks: bool = False) -> None:
        self.asks = asks
        self.names = list(names)
        self.options = options
        self.cache = cache_root(cache_dir)
        self.keeping = keeping_of(options)
        self.fields = dataclasses.replace(
            fields_of(options),
            kept=self.keeping.fields,
            is_rated=self.keeping.is_for_rollouts,
            group_by=options.group_by and normal_name(options.group_by),
        )
        self.records = Inputs(self.names, options.split, self.fields)

    def check_output(self, folder: Path, overwrite: bool) -> set[Path]:
        inputs = [*self.records.files, *filter(None, [self.options.chat_template])]
        return check_output(folder, inputs, overwrite)

    def check_first_records(self) -> None:
        """Refuse a record of a wrong form near the start of the input, before transformers takes seconds to load."""
        first = [] if self.options.skip_bad else self.records.peek()
        problems = [problem_of_form(record, self.fields, self.asks) for record in first]
        for record, problem in zip(first, problems, strict=True):
            if problem:
                raise bad_record(record, problem, others_are_good=not all(problems))

    def sources(self) -> list[dict[str, str | None]]:
        """Return each input's name and the hash of its content. A pipe has no hash, since it is read only once."""
        described: list[dict[str, str | None]] = []
        for source in self.records.sources:
            if isinstance(source, Path):
                hashed = content_hash(source, self.cache) if source.is_file() else None
                described.append({"name": str(source.absolute()), "hash": hashed})
            else:
                described.append({"name": source.name, "hash": source.rows._fingerprint})
        return described

    def _about(self, chat: ChatEncoder, tokenizer_name: str, settings: Settings, fields: Fields) -> dict[str, Any]:
        """Return what the manifest records, so that training and `eval` can tell how the shards were made."""
        options = self.options
        tokenizer = chat.tokenizer
        template = template_text(tokenizer, chat.given, False) if chat.given or tokenizer.chat_template else None
        return {
            "inputs": self.sources(),
            "tokenizer": describe_tokenizer(tokenizer, tokenizer_name),
            "chat_template": template
            and {"fingerprint": digest(template), "date": chat.today.isoformat(), "text": template},
            "settings": {
                **dataclasses.asdict(settings),
                "own_template": bool(chat.given),
                "last_turn_only": options.last_turn_only,
                "split_turns": options.split_turns,
                "special_tokens": chat.special_tokens,
                "group_by": options.group_by,
                "fields": dataclasses.asdict(fields) | {"ignored": sorted(fields.ignored)},
            },
        }

    def pack(
        self, chat: ChatEncoder, tokenizer_name: str, settings: Settings, folder: Path, overwrite: bool
    ) -> dict[str, Any]:
        """Write the shards into `folder`, whole or not at all, and return their manifest."""
        options = self.options
        fields = self.fields
        keeping = self.keeping
        group_by = fields.group_by
        records: Iterable[Record] = self.records
        if options.make_pairs and group_by:
            pairing = BestAndWorst(fields, keeping, group_by, options.compare_across_prompts)
            records = pairing.records(partial(Inputs, self.names, options.split, fields))
            keeping = Keeping(keeping.keep)
            fields = Fields(ignored=fields.ignored, options=fields.options, kept=keeping.fields)

        about = self._about(chat, tokenizer_name, settings, fields)
        max_length = settings.max_length or sys.maxsize
        encoder = Encoder(chat, fields, max_length, settings.too_long, group_by, keeping, self.asks)
        outcomes = encode_all(records, encoder, options.workers or host.cores())
        total = self.records.count() if sys.stderr.isatty() else None
        with (
            StagedFolder(folder, partial(self.check_output, folder, overwrite), ["index.json"]) as staging,
            contextlib.closing(outcomes),
            tqdm(outcomes, "Tokenizing", total, unit=" records", disable=None) as shown,
        ):
            return pack(shown, staging, settings, about)


def chat_encoder(options: PackFlags, tokenizer: Any, own_template: str | None = None) -> ChatEncoder:
    """Return the encoder that the flags ask for. `own_template` is a model's, if its tokenizer has another."""
    template = given_template(options) or own_template
    today = options.template_date or TEMPLATE_DATE
    special_tokens = options.special_tokens or "refuse"
    return ChatEncoder(tokenizer, template, today, options.last_turn_only, options.split_turns, special_tokens)


def describe_records(seen: dict[str, int], folder: Path) -> Iterator[str]:
    """Yield sentences on which records were changed or left out. `seen` has the manifest's counts of the input."""
    if seen["cut"]:
        yield f"Cut the middle of the prompt in {seen['cut']:,} of {seen['records']:,} records."
    if seen["by_turn"]:
        yield (
            f"The template rewrites earlier turns, so {seen['by_turn']:,} of {seen['records']:,} chats became "
            "several documents."
        )
    if seen["split"]:
        yield f"Split {seen['split']:,} of {seen['records']:,} records into consecutive documents."
    if seen["pairs"]:
        yield (
            f"The records are {counted(seen['pairs'], 'pair')} of a chosen and a rejected answer, for --objective dpo."
        )
    if seen["no_advantage"]:
        yield f"{counted(seen['no_advantage'], 'rollout')} have no advantage, and will cost nothing."
    if seen.get("parted_groups"):
        yield f"{counted(seen['parted_groups'], 'group')} held different prompts, whose rewards were compared apart."
    if seen.get("unpaired"):
        yield f"Left out {seen['unpaired']:,} that tie or make no pair: see {folder / REJECTS}"
    if seen["below"]:
        yield f"Left out {seen['below']:,} for their reward: see {folder / REJECTS}"
    if seen["bad"] or seen["too_long"]:
        yield (
            f"Left out {seen['bad']:,} bad and {seen['too_long']:,} too long, of {seen['records']:,} records: "
            f"see {folder / REJECTS}"
        )
