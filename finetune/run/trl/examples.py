"""This module gives a script's records the tokens and the targets that TRL gives them, and stores them as shards."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from finetune.batching.trees import common_length
from finetune.data.openings import common_characters
from finetune.data.pack import Settings, pack
from finetune.data.records.conversations import to_conversation
from finetune.data.records.encoding import Outcome
from finetune.data.records.fields import Fields
from finetune.data.records.record import BadRecord, Record
from finetune.data.records.tokens import ChatEncoder, Example
from finetune.data.tokenizer import describe_tokenizer, load_tokenizer
from finetune.run.own_data import cached_shards
from finetune.support.errors import UserError
from finetune.support.folders import StagedFolder
from finetune.support.store import cache_root


def _example(ids: np.ndarray, first_target: int = 1, **columns: Any) -> Example:
    return Example(ids, np.arange(len(ids)) >= max(1, first_target), columns=columns)


def _as_turns(value: Any) -> Any:
    """Respell turns that have `from` and `value`. A text stays as it is."""
    if isinstance(value, str):
        return value
    return [{{"from": "role", "value": "content"}.get(key, key): item for key, item in turn.items()} for turn in value]


@dataclass(frozen=True)
class Tokenizing:
    """The arguments of a script that decide a record's tokens and targets."""

    tokenizer: Any
    formatting_func: Callable[[dict[str, Any]], str] | None = None
    text_field: str = "text"
    completion_only: bool = True
    assistant_only: bool = False

    def _render(self, record: dict[str, Any], turns: list[Any], **options: Any) -> Any:
        tools = json.loads(record["tools"]) if isinstance(record.get("tools"), str) else record.get("tools")
        options |= record.get("chat_template_kwargs") or {}
        return self.tokenizer.apply_chat_template(turns, tools=tools or None, return_dict=True, **options)

    def _ids(self, record: dict[str, Any], content: Any, is_prompt: bool = False) -> np.ndarray:
        """Tokenize a text, which gets an end token unless it is a prompt, or else render and tokenize turns."""
        if not isinstance(content, str):
            return np.array(self._render(record, content, add_generation_prompt=is_prompt)["input_ids"], np.int32)
        if not is_prompt and not content.endswith(self.tokenizer.eos_token):
            content += self.tokenizer.eos_token
        return np.array(self.tokenizer(content)["input_ids"], np.int32)

    def _only_answers(self, record: dict[str, Any], turns: list[Any], example: Example) -> Example:
        """Take the answers from the template's `generation` marks. If it has none, find them as `pack` does."""
        if "endgeneration" in str(self.tokenizer.chat_template):
            is_answer = np.array(
                self._render(record, turns, return_assistant_tokens_mask=True)["assistant_masks"], bool
            )
            return replace(example, mask=example.mask & is_answer)
        chat = {key: record[key] for key in ("tools", "chat_template_kwargs") if key in record} | {"messages": turns}
        ours = ChatEncoder(self.tokenizer).encode(to_conversation(chat, Fields()))
        if len(ours) > 1 or not np.array_equal(ours[0].ids, example.ids):
            raise BadRecord("its template rewrites earlier turns, so train it with `finetune train --data`")
        return replace(example, mask=example.mask & ours[0].mask)

    def _already_tokens(self, record: dict[str, Any]) -> Example:
        example = _example(np.array(record["input_ids"], np.int32))
        if "labels" in record:
            labels = np.array(record["labels"])
            is_target = labels != -100
            if labels.shape != example.ids.shape or (labels != example.ids)[is_target].any():
                raise BadRecord("its labels are not its input_ids. Each must be that token, or -100")
            return replace(example, mask=example.mask & is_target)
        for name in ("assistant_masks", "completion_mask" if self.completion_only else None):
            if name in record:
                example = replace(example, mask=example.mask & np.array(record[name], bool))
        return example

    def single(self, record: dict[str, Any]) -> list[Example]:
        """Return the one example of a record for `SFTTrainer`."""
        if "input_ids" in record:
            return [self._already_tokens(record)]
        first_target = 1
        if self.formatting_func:
            content = self.formatting_func(record)
            if not isinstance(content, str):
                raise BadRecord("formatting_func must return one text for each record")
        elif "prompt" in record:
            prompt = _as_turns(record["prompt"])
            content = prompt + _as_turns(record["completion"])
        else:
            content = _as_turns(record.get("messages") or record.get("conversations") or record[self.text_field])
        ids = self._ids(record, content)
        if "prompt" in record and self.completion_only and not self.formatting_func:
            first_target = common_length(self._ids(record, prompt, is_prompt=True), ids)
        example = _example(ids, first_target)
        if self.assistant_only and isinstance(content, str):
            raise BadRecord("it is not a chat, so remove assistant_only_loss")
        return [self._only_answers(record, content, example) if self.assistant_only else example]

    def pair(self, record: dict[str, Any]) -> list[Example]:
        """Return the chosen and the rejected example of a record for `DPOTrainer`."""
        sides = [record["chosen"], record["rejected"]]
        if "prompt" in record:
            prompt = record["prompt"]
            sides = [prompt + side for side in sides]
        elif isinstance(sides[0], str):
            prompt = sides[0][: common_characters(*sides)].removesuffix(" ")
        else:
            parting = next((n for n, (a, b) in enumerate(zip(*sides, strict=False)) if a != b), len(sides[0]) - 1)
            prompt = sides[0][:parting]
        prompt_ids = self._ids(record, prompt, is_prompt=True)
        chosen, rejected = (self._ids(record, side) for side in sides)
        first_target = min(common_length(prompt_ids, chosen), common_length(prompt_ids, rejected))
        return [_example(chosen, first_target, chosen=True), _example(rejected, first_target, chosen=False)]


def read_examples(
    dataset: Iterable[dict[str, Any]], name: str, examples_of: Callable[[dict[str, Any]], list[Example]]
) -> list[list[Example]]:
    """Return each record's examples. `name` is the dataset's argument, by which an error names a record."""
    result = []
    for number, record in enumerate(dataset):
        place = f"{name}[{number}]"
        if not isinstance(record, dict):
            raise UserError(f"{place} is {type(record).__name__}. Give a Dataset, or a list of dictionaries.")
        try:
            result.append(examples_of({key: value for key, value in record.items() if value is not None}))
        except KeyError as error:
            raise UserError(f"{place} has no field {error}. Its fields: {', '.join(record)}.") from None
        except (BadRecord, TypeError) as error:
            raise UserError(f"{place} cannot be used: {error}.") from None
        if not all(example.mask.any() for example in result[-1]):
            raise UserError(f"{place} has no token to train on. Remove it.")
    if not result:
        raise UserError(f"{name} is empty.")
    return result


def stored_as_shards(records: list[list[Example]], tokenizer_folder: Path, row_length: int | None) -> Path:
    """Return a folder of shards in the cache. Each record has a row, unless rows are packed up to `row_length`."""
    hasher = xxhash.xxh3_128()
    for example in (example for examples in records for example in examples):
        hasher.update(
            repr((len(example.ids), example.columns)).encode() + example.ids.tobytes() + example.mask.tobytes()
        )
    tokenizer = load_tokenizer(tokenizer_folder)
    named = describe_tokenizer(tokenizer, str(tokenizer_folder))

    def write(folder: Path) -> None:
        settings = Settings(row_length, "error", False, 0.0, 0, one_to_a_row=not row_length)
        outcomes = ((Record(str(number), None, 0), Outcome(each)) for number, each in enumerate(records))
        with StagedFolder(folder, set, ["index.json"]) as staging:
            pack(outcomes, staging, settings, {"tokenizer": named, "chat_template": None, "settings": asdict(settings)})

    return cached_shards(cache_root(None), [hasher.hexdigest(), named["rules"], row_length], write)
