"""`eval` and `generate` both put records to a model. This module has their common flags, and joins their ranks."""

import itertools
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.config.data_flags import RecordFlags
from finetune.config.flags import REQUIRED, argument, count, flag, mapping, switch
from finetune.config.values import SERVER_ADDRESS
from finetune.support.errors import UserError
from finetune.support.launch import Launch

if TYPE_CHECKING:
    from finetune.data.files.inputs import Inputs
    from finetune.evaluation.questions import HeldOut
    from finetune.models.model import Model
    from finetune.support.world import World

_TIMEOUT_SECONDS = 1800
_PATIENCE = 7 * 86400  # A rank waits for up to a week, since the ranks meet only at the start and at the end.


def shared_work(command: str) -> str:
    """Return the help text that says how a command runs on several ranks."""
    return f"Under `torchrun -m finetune {command}`, ranks share the work. Run it again to carry on."


@dataclass(frozen=True, kw_only=True)
class AskingFlags(RecordFlags):
    """The flags that name a model and the records to put to it."""

    model: str = argument("a run, a checkpoint, a model's or an adapter's folder, or a Hub name")
    data: str = flag("the records, in any form that `finetune pack` reads", REQUIRED, metavar="FILE")
    adapter_base: str | None = flag("where an adapter's base model is, if it has moved", metavar="MODEL")
    config_overrides: dict[str, Any] | None = flag(
        "changes to the config, as in training", read=mapping, metavar="KEY=VALUE"
    )
    scorer: str | None = flag("function(record, reply), which gives a number", metavar="MODULE:FUNCTION")
    max_new_tokens: int = flag("the longest reply", 512, read=count)
    limit: int | None = flag("take only the first so many records", read=count)
    dtype: str | None = flag(
        "the compute type (default: bfloat16 on a GPU, float32 on a CPU)", choices=["bfloat16", "float32"]
    )
    allow_long_prompts: bool = switch("also ask prompts that are longer than the model is made for")
    cache_dir: str | None = flag("as for training")
    json: bool = switch("print JSON")

    server: str | None = flag(
        "an OpenAI-compatible server that runs the model; its key is FINETUNE_SERVER_KEY", metavar="URL"
    )
    server_model: str | None = flag("the server's name for the model (default: as given here)", metavar="NAME")

    def __post_init__(self) -> None:
        if self.server and not SERVER_ADDRESS.fullmatch(self.server):
            raise UserError("--server takes an address such as http://127.0.0.1:8080.")
        if self.server and self.config_overrides:
            raise UserError("--config_overrides cannot change the model that a server runs. Remove one of the two.")

    def _pack_manifest(self) -> dict[str, Any]:
        """Return the manifest of the `pack` that held these records out, if one did."""
        from finetune.data.shards.listing import HELD_OUT_RECORDS, MANIFEST
        from finetune.support.files import read_json

        data = Path(self.data).expanduser().absolute()
        manifest = data.with_name(MANIFEST)
        return read_json(manifest) if data.name == HELD_OUT_RECORDS and manifest.exists() else {}

    def inputs(self) -> "Inputs":
        """Open the data. Where the flags name no field, use the one that `pack` was given."""
        from finetune.data.files.inputs import Inputs
        from finetune.data.options import fields_of

        as_packed = self._pack_manifest().get("settings", {}).get("fields", {})
        return Inputs([self.data], self.split, fields_of(self).beside(as_packed))

    def held_out(self, inputs: "Inputs") -> "HeldOut":
        """Read the records. The flags come first, and what they leave open is read as `pack` read it."""
        from finetune.data.options import given_template
        from finetune.data.records.template import TEMPLATE_DATE
        from finetune.evaluation.questions import HeldOut

        manifest = self._pack_manifest()
        packed = manifest.get("settings", {})
        template = manifest.get("chat_template") or {}
        had_own_template = template and packed.get("own_template")
        return HeldOut(
            name=self.data,
            records=list(itertools.islice(inputs, self.limit)),
            fields=inputs.fields,
            template=given_template(self),
            today=self.template_date or (date.fromisoformat(template["date"]) if template else TEMPLATE_DATE),
            last_turn_only=self.last_turn_only or packed.get("last_turn_only", False),
            special_tokens=self.special_tokens or packed.get("special_tokens", "refuse"),
            max_length=packed.get("max_length"),
            limit=self.limit,
            max_new_tokens=self.max_new_tokens,
            split=self.split,
            allow_long_prompts=self.allow_long_prompts,
            packed_template=(manifest["tokenizer"]["fingerprint"], template["text"]) if had_own_template else None,
        )

    def open(self, name: str) -> "Model":
        from finetune.evaluation.models import open_for_asking

        return open_for_asking(name, self.adapter_base, self.config_overrides or {}, self.cache_dir)

    def uses_bf16(self, world: "World") -> bool:
        return self.dtype == "bfloat16" if self.dtype else world.device.type != "cpu"


def meet(launch: Launch) -> "World":
    """Join the other ranks, and divide the node's cores among them."""
    from finetune.support.world import join

    world = join(launch, _TIMEOUT_SECONDS, _PATIENCE)
    world.share_cores()
    return world
