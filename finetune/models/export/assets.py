"""All of an export but the trained weights: config, tokenizer, and how the weights are stored. Checkpoints carry it."""

import contextlib
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save

from finetune.config.recipe import Recipe
from finetune.data.records.conversations import Conversation
from finetune.data.records.record import BadRecord
from finetune.data.records.tokens import ChatEncoder
from finetune.data.shards.mixture import Dataset
from finetune.data.tokenizer import TEMPLATE, tokenizer_files
from finetune.engine.shape import shape_of
from finetune.models import adapter as adapters
from finetune.models.adapter import BASE, PEFT_NAME, Adapter
from finetune.models.build import empty_model, layers_of
from finetune.models.config import ModelSpec, read_config, read_spec, source_folder
from finetune.models.lora import lora_modules, target_modules
from finetune.models.quantized.formats import NF4
from finetune.models.rope import plain_rope
from finetune.models.weight_files import UNTOUCHED, SourceWeights
from finetune.run.tokens import chosen_template
from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.files import check_version, read_json
from finetune.support.limits import TEXT_CHARACTERS
from finetune.support.secrets import redact
from finetune.support.text import read_text

FORM = "stored_as.json"  # the stored tensors of each parameter that has another name or shape in the files
VERSION = 2  # of that file, and of an adapter's record of its base
GENERATION = "generation_config.json"
PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class Product:
    """The model that is being made, and all that decides the files beside its weights."""

    recipe: Recipe
    spec: ModelSpec
    tokenizer: Any
    stored: SourceWeights | Path  # the files, or a checkpoint's assets, that say how to store the weights
    datasets: list[Dataset]  # whose template and stop ids it is trained with
    inherited: Path | None = None  # holds the template and stop ids of the stage or the adapter that it began with


def as_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()


def as_ids(value: int | list[int] | None) -> list[int]:
    if value is None:
        return []
    return [value] if isinstance(value, int) else list(value)


def end_of_turn(tokenizer: Any) -> list[int]:
    """What the tokenizer's own template ends an answer with."""
    if tokenizer.chat_template:
        with contextlib.suppress(BadRecord):
            messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
            return list(ChatEncoder(tokenizer).encode(Conversation(messages))[0].stop_ids)
    return []


def generation_of(folder: Path) -> dict[str, Any]:
    return read_json(folder / GENERATION) if (folder / GENERATION).exists() else {}


def stop_ids(spec: ModelSpec, generation: dict[str, Any]) -> list[int]:
    return [token for values in (generation, spec.values, spec.text) for token in as_ids(values.get("eos_token_id"))]


def _form_file(pieces: dict[str, Any], in_float32: list[str]) -> dict[str, bytes]:
    form = {"format_version": VERSION, "pieces": pieces, "float32": in_float32}
    return {FORM: as_json(form)} if pieces or in_float32 else {}


def read_form(assets: dict[str, bytes]) -> dict[str, Any]:
    form = {"pieces": {}, "float32": [], **json.loads(assets.get(FORM, "{}"))}
    check_version(Path(FORM), form, VERSION)
    return form


def stored_files(source: SourceWeights | Path) -> dict[str, bytes]:
    """What it takes to store weights as the source does. A path is the assets folder of an earlier checkpoint."""
    folder = source if isinstance(source, Path) else source.folder
    names = [*PROCESSOR_FILES, *((FORM, UNTOUCHED) if isinstance(source, Path) else ())]
    files = {name: (folder / name).read_bytes() for name in names if (folder / name).exists()}
    if isinstance(source, SourceWeights):
        renamed = {name: pieces for name, pieces in source.form.items() if pieces[0][0] != name}
        files |= _form_file(renamed, source.kept_in_float32)
        if source.passengers:
            carried = {key: source.stored(key) for key in source.passengers}
            carried |= {key: carried[key].bfloat16().contiguous() for key in carried.keys() & source.quantized}
            files[UNTOUCHED] = save(carried, {"format": "pt"})
    return files


def config_differs(spec: ModelSpec, base: Path) -> bool:
    """Whether loaders, which take an adapter's config from its base model, would compute something else.

    Added tokens do not count: PEFT grows the base to the adapter's tokenizer, or fails on the shapes.
    """

    def computing(of: ModelSpec) -> dict[str, Any]:
        config = of.config().to_dict()
        return {
            key: x
            for key, x in config.items()
            if not re.search("token_id|vocab_size|pdrop|dropout|jitter|router_logits", key)
        }

    if not (base / "config.json").exists():
        return True
    try:
        return computing(spec) != computing(read_spec(base, training=False))
    except UserError:  # the overrides are what made it usable
        return True


def stops_differ(generation: dict[str, Any], base: Path) -> bool:
    """Whether loaders, which take the stop ids from the base model too, would miss one."""
    own = generation_of(base) or (read_json(base / "config.json") if (base / "config.json").exists() else {})
    return not set(as_ids(generation.get("eos_token_id"))) <= set(as_ids(own.get("eos_token_id")))


def _peft_settings(product: Product, model: Any, placed: Callable[[str], str]) -> dict[str, Any]:
    assert product.spec.adapter
    settings, modules = product.spec.adapter.resolved, lora_modules(model)
    settings["target_modules"] = target_modules(product.spec.adapter, layers_of(model))
    if (
        product.spec.is_multimodal and settings["target_modules"]
    ):  # a pattern, so that it matches neither the vision tower nor a class that has none
        tails = "|".join(re.escape(name.removeprefix("model.")) for name in settings["target_modules"])
        settings["target_modules"] = rf"model\.language_model\.(.*\.)?({tails})"
        settings |= {
            key: {placed(k): x for k, x in settings[key].items()} for key in adapters.PATTERNS if key in settings
        }
    if settings.pop("use_rslora", False):  # some servers ignore the flag, so it is folded into alpha
        settings["lora_alpha"] = settings.get("lora_alpha", 8) * math.sqrt(settings.get("r", 8))
        if settings.keys() & adapters.PATTERNS:
            settings["alpha_pattern"] = {placed(k): x.scaling[PEFT_NAME] * x.r[PEFT_NAME] for k, x in modules.items()}
    return settings


def _adapter_files(product: Product, base: SourceWeights, generation: dict[str, Any]) -> dict[str, bytes]:
    """PEFT's names are those of the checkpoint's own class, which is the one that servers build."""
    recipe, model = product.recipe, empty_model(product.spec)

    def placed(name: str) -> str:
        return re.sub(r"^model\.", "model.language_model.", name) if product.spec.is_multimodal else name

    place = Path(recipe.model_name_or_path).expanduser()
    where = {
        "base_model_name_or_path": redact(str(place.absolute()) if place.exists() else recipe.model_name_or_path, True),
        "revision": None if place.exists() else base.folder.name,
    }
    settings = _peft_settings(product, model, placed) | where | {"peft_type": "LORA", "task_type": "CAUSAL_LM"}
    trained = ((name, list(p.shape)) for name, p in model.named_parameters() if p.requires_grad)
    pieces = {name: [(f"base_model.model.{placed(Adapter.stored_name(name))}", shape)] for name, shape in trained}
    is_enough = not (config_differs(product.spec, base.folder) or stops_differ(generation, base.folder))
    needs = {"format_version": VERSION, "fingerprint": base.fingerprint(), "base_is_enough": is_enough, **where}
    if product.spec.adapter and product.spec.adapter.in_4bit:
        how = {"type": NF4.name, "block": NF4.block, "compute_dtype": "bfloat16" if recipe.bf16 else "float32"}
        needs |= {"quantization": how, "base_is_enough": False}
    return {adapters.CONFIG: as_json(settings), BASE: as_json(needs), **_form_file(pieces, [])}


def _extended_length(product: Product) -> int | None:
    """The context that the model is now made for, if its rope or its positions are not the source's."""
    source = read_config(source_folder(product.recipe, product.recipe.config_name))
    old, new = plain_rope(source.get("text_config") or source), product.spec.text
    if all(old.get(key) == new.get(key) for key in old | new if "rope" in key or "position" in key):
        return None
    return int(
        max(product.spec.config().max_position_embeddings, *(each.index.length.max() for each in product.datasets), 0)
    )


def _manifests(product: Product) -> list[dict[str, Any]]:
    return [manifest for dataset in product.datasets for manifest in dataset.shards.manifests()]


def served_generation(product: Product) -> dict[str, Any]:
    """The source's generation settings, with every stop id that this run or an earlier stage has trained."""
    tokenizer, inherited = product.tokenizer, product.inherited
    generation, manifests = generation_of(source_folder(product.recipe)), _manifests(product)
    generation.pop("_from_model_config", None)
    stops = stop_ids(product.spec, generation) + as_ids(
        generation_of(inherited).get("eos_token_id") if inherited else None
    )
    stops += [token for manifest in manifests for token in manifest["stop_ids"]]
    if tokenizer is not None and not manifests:
        stops += end_of_turn(tokenizer)
    return generation | ({"eos_token_id": list(dict.fromkeys(stops))} if stops else {})


def served_template(product: Product) -> str | None:
    """That of the data, or else an earlier stage's. With None, the tokenizer keeps its own."""
    chosen, inherited = chosen_template(product.recipe, product.datasets), product.inherited
    if not chosen and inherited and not product.recipe.tokenizer_name and (inherited / TEMPLATE).exists():
        return read_text(inherited / TEMPLATE, TEXT_CHARACTERS)
    return chosen


def build_assets(product: Product) -> dict[str, bytes]:
    tokenizer, source = product.tokenizer, product.stored
    if tokenizer is None:
        log.warning("The model comes with no tokenizer, so the export has none. Set tokenizer_name to add one.")
    files = {} if tokenizer is None else tokenizer_files(tokenizer, served_template(product))
    if files and (length := _extended_length(product)):
        files["tokenizer_config.json"] = as_json(
            json.loads(files["tokenizer_config.json"]) | {"model_max_length": length}
        )
    generation, config = served_generation(product), product.spec.tied(shape_of(product.spec).tied)
    files[GENERATION] = as_json(generation)
    if product.spec.adapter and isinstance(source, SourceWeights):
        base_config = as_json(config | {"dtype": product.spec.dtype})
        return files | _adapter_files(product, source, generation) | {adapters.BASE_CONFIG: base_config}
    return files | stored_files(source) | {"config.json": as_json(config)}
