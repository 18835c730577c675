"""All of an export but the trained weights: its config, its tokenizer, and how the weights are stored.

A checkpoint carries these small files, so an export of a whole model needs nothing else.
"""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import save

from finetune.data.tokenizer import tokenizer_files
from finetune.models.adapter import BASE, BASE_CONFIG, CONFIG, PATTERNS, PEFT_NAME, Adapter
from finetune.models.build import layers_of, outline_of
from finetune.models.checkpoint.format import FORM, FORM_VERSION
from finetune.models.config import GENERATION, ModelSpec, generation_of, read_spec
from finetune.models.lora import lora_modules, target_modules
from finetune.models.model import BASE_RECORD_VERSION, Model, as_ids
from finetune.models.quantized.formats import NF4
from finetune.models.weight_files import UNTOUCHED, WeightFiles
from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.files import read_json
from finetune.support.secrets import redact

PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
# A config's keys that match this make no difference to what a served model computes.
_NOT_COMPUTED = re.compile("token_id|vocab_size|pdrop|dropout|jitter|router_logits")


def as_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()


def build_assets(model: Model, compute_dtype: str) -> dict[str, bytes]:
    """Return the small files by name. `compute_dtype` is the type in which training saw a base model in 4 bits."""
    files = {GENERATION: as_json(model.served_generation)}
    if model.tokenizer is None:
        log.warning("The model comes with no tokenizer, so the export has none. Set tokenizer_name to add one.")
    else:
        files |= tokenizer_files(model.tokenizer, model.extended_length)
    config = model.spec.tied(bool(model.spec.config().tie_word_embeddings))
    base = model.weights.base
    if base and model.spec.adapter:
        files[BASE_CONFIG] = as_json(config | {"dtype": model.spec.dtype})
        return files | _adapter_files(model, base, compute_dtype)
    files["config.json"] = as_json(config)
    if base:
        return files | stored_form_files(base)
    assert model.checkpoint
    return files | _copies(model.checkpoint.assets, (*PROCESSOR_FILES, FORM, UNTOUCHED))


def stored_form_files(base: WeightFiles) -> dict[str, bytes]:
    """Return what it takes to store a model as its source is stored, with the tensors that do not train."""
    renamed = {name: parts for name, parts in base.form.items() if parts[0][0] != name}
    files = _copies(base.folder, PROCESSOR_FILES) | _form_file(renamed, base.kept_in_float32)
    if base.passengers:
        carried = {key: base.stored(key) for key in base.passengers}
        carried |= {key: carried[key].bfloat16().contiguous() for key in carried.keys() & base.quantized}
        files[UNTOUCHED] = save(carried, {"format": "pt"})
    return files


def config_differs(spec: ModelSpec, base: Path) -> bool:
    """Whether loaders, which take an adapter's config from its base model, would compute something else.

    Added tokens do not count: PEFT grows the base to the adapter's tokenizer, or fails on the shapes.
    """

    def computed(model: ModelSpec) -> dict[str, Any]:
        return {key: value for key, value in model.config().to_dict().items() if not _NOT_COMPUTED.search(key)}

    if not (base / "config.json").exists():
        return True
    try:
        return computed(spec) != computed(read_spec(base, training=False))
    except UserError:  # The overrides are what made the base model usable.
        return True


def stops_differ(generation: dict[str, Any], base: Path) -> bool:
    """Whether loaders, which take the stop ids from the base model too, would miss one."""
    of_base = generation_of(base)
    if not of_base and (base / "config.json").exists():
        of_base = read_json(base / "config.json")
    needed = set(as_ids(generation.get("eos_token_id")))
    return not needed.issubset(as_ids(of_base.get("eos_token_id")))


def _copies(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in names if (folder / name).exists()}


def _form_file(pieces: dict[str, Any], in_float32: list[str]) -> dict[str, bytes]:
    form = {"format_version": FORM_VERSION, "pieces": pieces, "float32": in_float32}
    return {FORM: as_json(form)} if pieces or in_float32 else {}


def _name_in_own_class(spec: ModelSpec, name: str) -> str:
    """Return a name as the model's published class has it, with any vision tower, since servers build that class."""
    return re.sub(r"^model\.", "model.language_model.", name) if spec.is_multimodal else name


def _peft_settings(spec: ModelSpec, stock: Any) -> dict[str, Any]:
    """Return the content of adapter_config.json, apart from the name of the base model."""
    assert spec.adapter
    settings: dict[str, Any] = spec.adapter.resolved | {"peft_type": "LORA", "task_type": "CAUSAL_LM"}
    settings["target_modules"] = target_modules(spec.adapter, layers_of(stock))
    if spec.is_multimodal and settings["target_modules"]:
        # Whole names match neither the vision tower, nor a class that has none. SGLang takes no pattern.
        adapted = [name for name, module in lora_modules(stock).items() if not hasattr(module, "parameter_name")]
        settings["target_modules"] = [_name_in_own_class(spec, name) for name in adapted]
        for key in settings.keys() & PATTERNS:
            settings[key] = {_name_in_own_class(spec, name): value for name, value in settings[key].items()}
    if settings.pop("use_rslora", False):  # Some servers ignore the flag, so it is folded into alpha.
        settings["lora_alpha"] = settings.get("lora_alpha", 8) * math.sqrt(settings.get("r", 8))
        if settings.keys() & PATTERNS:
            settings["alpha_pattern"] = {
                _name_in_own_class(spec, name): module.scaling[PEFT_NAME] * module.r[PEFT_NAME]
                for name, module in lora_modules(stock).items()
            }
    return settings


def _adapter_files(model: Model, base: WeightFiles, compute_dtype: str) -> dict[str, bytes]:
    """Return PEFT's config, our record of the base model, and the names under which the weights are stored."""
    spec = model.spec
    assert spec.adapter and model.base
    stock = outline_of(spec)
    path = Path(model.base.name).expanduser()
    where = {
        "base_model_name_or_path": redact(str(path.absolute()) if path.exists() else model.base.name, is_path=True),
        "revision": None if path.exists() else base.folder.name,
    }
    differs = config_differs(spec, base.folder) or stops_differ(model.served_generation, base.folder)
    record = {
        "format_version": BASE_RECORD_VERSION,
        "fingerprint": base.fingerprint(),
        "base_is_enough": not (differs or spec.adapter.in_4bit),
        **where,
    }
    if spec.adapter.in_4bit:
        record["quantization"] = {"type": NF4.name, "block": NF4.block, "compute_dtype": compute_dtype}
    stored_as = {}
    for name, parameter in stock.named_parameters():
        if parameter.requires_grad:
            key = "base_model.model." + _name_in_own_class(spec, Adapter.stored_name(name))
            stored_as[name] = [(key, list(parameter.shape))]
    return {CONFIG: as_json(_peft_settings(spec, stock) | where), BASE: as_json(record), **_form_file(stored_as, [])}
