"""All of an export but the trained weights: config, tokenizer, and how the weights are stored. Checkpoints carry it."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from safetensors.torch import save

from finetune.console import log
from finetune.data.records.conversations import Conversation
from finetune.data.records.record import BadRecord
from finetune.data.records.tokens import ChatEncoder
from finetune.data.tokenizer import tokenizer_files
from finetune.model import adapters
from finetune.model.build import empty_model, layers_of
from finetune.model.config import source_folder
from finetune.model.lora import all_linear, peft_name
from finetune.model.weights import SourceWeights
from finetune.planning.job import Job
from finetune.secrets import redact
from finetune.storage import read_json

FORM = "stored_as.json"  # the stored tensors of each parameter that has another name or shape in the files
UNTOUCHED = "model-untouched.safetensors"  # the source's tensors that do not train, such as a vision tower's
BASE = "base_model.json"  # beside an adapter: which weights it needs
VERSION = 1  # of the first and the third
_PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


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


def _form_file(pieces: dict[str, Any]) -> dict[str, bytes]:
    return {FORM: as_json({"format_version": VERSION, "pieces": pieces})} if pieces else {}


def stored_files(source: SourceWeights | Path) -> dict[str, bytes]:
    """What it takes to store weights as the source does. A path is the assets folder of an earlier checkpoint."""
    folder = source if isinstance(source, Path) else source.folder
    names = [*_PROCESSOR_FILES, *((FORM, UNTOUCHED) if isinstance(source, Path) else ())]
    files = {name: (folder / name).read_bytes() for name in names if (folder / name).exists()}
    if isinstance(source, SourceWeights):
        files |= _form_file({name: pieces for name, pieces in source.form.items() if pieces[0][0] != name})
        if source.passengers:
            files[UNTOUCHED] = save({key: source.stored(key) for key in source.passengers}, {"format": "pt"})
    return files


def _adapter_files(job: Job, base: SourceWeights) -> dict[str, bytes]:
    """PEFT's names are those of the model that `AutoModelForCausalLM` gives, which for some has a vision tower."""
    assert job.spec.adapter
    recipe, model, adapter = job.recipe, empty_model(job.spec), job.spec.adapter
    has_tower = job.spec.is_multimodal and job.spec.class_name.endswith("ForConditionalGeneration")

    def placed(name: str) -> str:
        return re.sub(r"^model\.", "model.language_model.", name) if has_tower else name

    settings = adapter.resolved
    settings["target_modules"] = list(map(placed, settings.get("target_modules") or all_linear(layers_of(model))))
    if has_tower:
        settings["exclude_modules"] = r"(?!model\.language_model\.|lm_head).*"
    place = Path(recipe.model_name_or_path).expanduser()
    settings |= {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": redact(str(place.absolute()) if place.exists() else recipe.model_name_or_path, True),
        "revision": None if place.exists() else base.folder.name,
    }
    trained = ((name, list(p.shape)) for name, p in model.named_parameters() if p.requires_grad)
    pieces = {name: [(f"base_model.model.{placed(peft_name(name))}", shape)] for name, shape in trained}
    needs = {"format_version": VERSION, "fingerprint": base.fingerprint()}
    return {adapters.CONFIG: as_json(settings), BASE: as_json(needs), **_form_file(pieces)}


def _extended_length(job: Job) -> int | None:
    """The context that the model is now made for, if the recipe has changed its rope or its positions."""
    overrides = job.recipe.config_overrides | job.recipe.config_overrides_json
    if not any("rope" in key or "position" in key for key in overrides):
        return None
    positions, rope = job.spec.config().max_position_embeddings, job.spec.text.get("rope_scaling") or {}
    scaled = rope.get("factor", 1) * rope.get("original_max_position_embeddings", 0)
    return int(max(positions, scaled, job.longest_document))


def build_assets(job: Job, tokenizer: Any, source: SourceWeights | Path) -> dict[str, bytes]:
    manifests = [manifest for dataset in job.train for manifest in dataset.shards.manifests()]
    templates = list(dict.fromkeys(m["chat_template"]["text"] for m in manifests if m["chat_template"]))
    if len(templates) > 1:
        log.warning("The datasets were packed with different chat templates. The export gets the first one's.")
    if tokenizer is None:
        log.warning("The model comes with no tokenizer, so the export has none. Set tokenizer_name to add one.")

    path = source_folder(job.recipe) / "generation_config.json"
    generation = read_json(path) if path.exists() else {}
    generation.pop("_from_model_config", None)
    config = job.spec.tied(job.shape.tied)
    stops = [token for x in (generation, config, job.spec.text) for token in as_ids(x.get("eos_token_id"))]
    stops += [token for manifest in manifests for token in manifest["stop_ids"]]
    if tokenizer is not None and not manifests:
        stops += end_of_turn(tokenizer)
    if stops:
        generation["eos_token_id"] = list(dict.fromkeys(stops))

    files = {} if tokenizer is None else tokenizer_files(tokenizer, templates[0] if templates else None)
    if files and (length := _extended_length(job)):
        files["tokenizer_config.json"] = as_json(
            json.loads(files["tokenizer_config.json"]) | {"model_max_length": length}
        )
    files["generation_config.json"] = as_json(generation)
    if job.spec.adapter and isinstance(source, SourceWeights):
        return files | _adapter_files(job, source) | {adapters.BASE_CONFIG: as_json(config | {"dtype": job.spec.dtype})}
    return files | stored_files(source) | {"config.json": as_json(config)}
