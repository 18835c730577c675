"""The small files of an exported model: config, generation settings and tokenizer. Checkpoints carry them too."""

import contextlib
import json
from typing import Any

from finetune.console import log
from finetune.data.records.conversations import Conversation
from finetune.data.records.record import BadRecord
from finetune.data.records.tokens import ChatEncoder
from finetune.data.tokenizer import tokenizer_files
from finetune.model.config import source_folder
from finetune.planning.job import Job
from finetune.storage import read_json


def as_ids(value: int | list[int] | None) -> list[int]:
    return [] if value is None else [value] if isinstance(value, int) else list(value)


def end_of_turn(tokenizer: Any) -> list[int]:
    """What the tokenizer's own template ends an answer with."""
    if tokenizer.chat_template:
        with contextlib.suppress(BadRecord):
            messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
            return list(ChatEncoder(tokenizer).encode(Conversation(messages))[0].stop_ids)
    return []


def build_assets(job: Job, tokenizer: Any) -> dict[str, bytes]:
    manifests = [manifest for dataset in job.train for manifest in dataset.shards.manifests()]
    templates = list(dict.fromkeys(m["chat_template"]["text"] for m in manifests if m["chat_template"]))
    if len(templates) > 1:
        log.warning("The datasets were packed with different chat templates. The export gets the first one's.")
    if tokenizer is None:
        log.warning("The model comes with no tokenizer, so the export has none. Set tokenizer_name to add one.")

    source = source_folder(job.recipe) / "generation_config.json"
    generation = read_json(source) if source.exists() else {}
    generation.pop("_from_model_config", None)
    config = dict(job.spec.values)
    stops = as_ids(generation.get("eos_token_id")) + as_ids(config.get("eos_token_id"))
    stops += [token for manifest in manifests for token in manifest["stop_ids"]]
    if tokenizer is not None and not manifests:
        stops += end_of_turn(tokenizer)
    if stops:
        generation["eos_token_id"] = list(dict.fromkeys(stops))
    config["tie_word_embeddings"] = job.shape.tied

    files = {} if tokenizer is None else tokenizer_files(tokenizer, templates[0] if templates else None)
    for name, values in (("config.json", config), ("generation_config.json", generation)):
        files[name] = json.dumps(values, indent=2, sort_keys=True).encode()
    return files
