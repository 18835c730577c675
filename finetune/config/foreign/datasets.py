"""This module translates the ways in which other trainers name their data."""

import json
from pathlib import Path
from typing import Any

from finetune.config.foreign.translation import CARRIED, CHANGED, Translation
from finetune.support.errors import UserError
from finetune.support.files import read_json

# These keys of one dataset name a field or a split, as these keys of a recipe do.
_OPTIONS = {
    "split": "split",
    "field": "text_field",
    "field_messages": "messages_field",
    "field_instruction": "prompt_field",
    "field_prompt": "prompt_field",
    "field_output": "completion_field",
    "field_chosen": "chosen_field",
    "field_rejected": "rejected_field",
}
_COLUMNS_OF_LLAMAFACTORY = {
    "messages": "messages_field",
    "prompt": "prompt_field",
    "response": "completion_field",
    "chosen": "chosen_field",
    "rejected": "rejected_field",
}
_USUAL_FIELDS = ("train", "text", "messages", "conversations", "instruction", "output", "chosen", "rejected")
_FOUND_BY_ITSELF = ("ds_type", "message_property_mappings", "message_field_role", "message_field_content")
_SAME_FORMS = ("chat_template", "chat_template.default", "completion")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _add_options(translation: Translation, key: str, of_each: list[dict[str, Any]]) -> None:
    """A recipe has one set of options for all its data, so only those that all datasets agree in are set."""
    for name in dict.fromkeys(name for options in of_each for name in options):
        values = [options.get(name) for options in of_each]
        if all(value is None or value in _USUAL_FIELDS for value in values):
            continue
        if all(value == values[0] for value in values):
            translation.settings[name] = values[0]
        else:
            sentence = f"They differ in {name}, {json.dumps(values, default=str)}, and a recipe has only one"
            translation.note(CHANGED, key, f"{sentence}. Make the files alike, or pack each by itself")


def _files_of(translation: Translation, place: str, entry: dict[str, Any]) -> list[str]:
    path = str(entry["path"])
    if not entry.get("data_files"):
        return [path]
    files = [str(name) for name in _as_list(entry["data_files"])]
    if "/" not in path:  # Such a path names the type of the files, as `json` does.
        return files
    translation.note(CHANGED, f"{place}.data_files", f"Download those files into the folder {path}, if it is not here")
    return [f"{path}/{name}" for name in files]


def from_list(translation: Translation, key: str) -> None:
    """Translate axolotl's or TRL's list of datasets."""
    data: list[str] = []
    of_each = []
    for number, entry in enumerate(_as_list(translation.source[key]), 1):
        place = f"{key}[{number}]"
        entry = {"path": entry} if isinstance(entry, str) else entry
        if not isinstance(entry, dict) or not entry.get("path"):
            raise UserError(f"Entry {number} of {key} has no path. Give it one.")
        data += _files_of(translation, place, entry)
        form = entry.get("type")
        details = {name: value for name, value in (entry | (form if isinstance(form, dict) else {})).items() if value}
        of_each.append({_OPTIONS[name]: value for name, value in details.items() if name in _OPTIONS})
        if form and form not in _SAME_FORMS:
            sentence = f"The prompt format {json.dumps(form, default=str)} becomes the model's own chat template"
            translation.note(CHANGED, f"{place}.type", sentence)
        for name in details:
            if name in _FOUND_BY_ITSELF:
                translation.note(CHANGED, f"{place}.{name}", "The usual forms are recognised, and others are refused")
            elif name not in (*_OPTIONS, "path", "type", "data_files"):
                translation.note(CHANGED, f"{place}.{name}", "It has no counterpart, and is left out")
    _add_options(translation, key, of_each)
    translation.carry(key, data=[*translation.settings.get("data", ()), *data])


def from_names(translation: Translation, key: str) -> None:
    """Translate LlamaFactory's names of datasets, which its dataset_info.json explains."""
    folder = Path(str(translation.source.get("dataset_dir") or "data"))
    index = folder / "dataset_info.json"
    known = read_json(index) if index.is_file() else {}
    data = []
    of_each = []
    for name in (word.strip() for names in _as_list(translation.source[key]) for word in str(names).split(",")):
        entry = known.get(name)
        if not isinstance(entry, dict):
            entry = {}
            translation.note(CHANGED, key, f"{index} does not list {name}, so check its file's name in data")
        data.append(entry.get("hf_hub_url") or str(folder / entry.get("file_name", f"{name}.json")))
        columns = entry.get("columns") or {}
        if {"images", "videos", "audios"} & set(columns):
            raise UserError(f"The dataset {name} has images, video or audio. Only text can be trained on here.")
        options = {ours: columns[theirs] for theirs, ours in _COLUMNS_OF_LLAMAFACTORY.items() if theirs in columns}
        of_each.append(options | ({"split": entry["split"]} if "split" in entry else {}))
    _add_options(translation, key, of_each)
    translation.note(CARRIED, key, "It is data here", data=data)
