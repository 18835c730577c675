"""What `eval` and `generate` have in common: a model, and the records that it is asked."""

import argparse
import itertools
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.cli.flags import Parser, add_record_flags, count, mapping, record_fields
from finetune.support.launch import Launch

if TYPE_CHECKING:
    from finetune.evaluation.questions import HeldOut
    from finetune.support.world import World

_PATIENCE = 7 * 86400  # ranks meet only at the start and the end


def asking_parser(command: str, model: str, data: str) -> Parser:
    parser = Parser(command, f"Under `torchrun -m finetune {command}`, ranks share the work. Run it again to carry on.")
    parser.add_argument("model", help=f"{model}, a checkpoint, a model's or an adapter's folder, or a Hub name")
    parser.flag("--data", f"{data}, in any form that `finetune pack` reads", required=True, metavar="FILE")
    parser.flag("--adapter_base", "where an adapter's base model is, if it has moved", metavar="MODEL")
    parser.flag("--config_overrides", "changes to the config, as in training", type=mapping, metavar="KEY=VALUE")
    parser.flag("--scorer", "function(record, reply), which gives a number", metavar="MODULE:FUNCTION")
    parser.flag("--max_new_tokens", "the longest reply", type=count, default=512)
    parser.flag("--limit", "take only the first so many records", type=count)
    parser.flag(
        "--dtype", "the compute type (default: bfloat16 on a GPU, float32 on a CPU)", choices=["bfloat16", "float32"]
    )
    parser.switch("--json", "print JSON")
    add_record_flags(parser)
    return parser


def _manifest(data: Path) -> dict[str, Any]:
    """That of the `pack` that held these records out, if one did."""
    from finetune.data.shards.listing import HELD_OUT, MANIFEST
    from finetune.support.files import read_json

    return read_json(data.with_name(MANIFEST)) if data.name == HELD_OUT and data.with_name(MANIFEST).exists() else {}


def held_out(arguments: argparse.Namespace) -> "HeldOut":
    """Flags come first. What they leave open is read as `pack` read it."""
    from finetune.data.files.inputs import Inputs
    from finetune.data.records.template import TEMPLATE_DATE
    from finetune.evaluation.questions import HeldOut
    from finetune.support.limits import TEXT_CHARACTERS
    from finetune.support.text import read_text

    manifest = _manifest(Path(arguments.data).expanduser().absolute())
    packed, template = manifest.get("settings", {}), manifest.get("chat_template") or {}
    fields = record_fields(arguments).beside(packed.get("fields", {}))
    is_own = template and packed.get("own_template")
    return HeldOut(
        name=arguments.data,
        records=list(itertools.islice(Inputs([arguments.data], arguments.split, fields), arguments.limit)),
        fields=fields,
        template=arguments.chat_template and read_text(arguments.chat_template, TEXT_CHARACTERS),
        today=arguments.template_date or (date.fromisoformat(template["date"]) if template else TEMPLATE_DATE),
        last_turn_only=arguments.last_turn_only or packed.get("last_turn_only", False),
        special_tokens=arguments.special_tokens or packed.get("special_tokens", "refuse"),
        max_length=packed.get("max_length"),
        limit=arguments.limit,
        max_new_tokens=arguments.max_new_tokens,
        split=arguments.split,
        packed_template=(manifest["tokenizer"]["fingerprint"], template["text"]) if is_own else None,
    )


def meet(launch: Launch, arguments: argparse.Namespace) -> tuple["World", bool]:
    """Also returns whether to compute in bf16."""
    from finetune.support.world import join

    world = join(launch, 1800, _PATIENCE)
    world.share_cores()
    return world, arguments.dtype == "bfloat16" if arguments.dtype else world.device.type != "cpu"
