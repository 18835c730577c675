"""A whole online step, with its sampling, under `finetune train --scorer` and under TRL's `GRPOTrainer`.

Both get the same random model, prompts, scorer and threads, and both recompute every layer. Neither has a server, so
TRL samples with transformers' `generate`. A time is the median of the steps after the first, or else the only step.
"""

import argparse
import json
import tempfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import trl
from common import ON_GPU, SHAPES, Meter, Results, make_model
from compare import load_model, peer_settings, quietened
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from finetune import Trainer, load_recipe

QUESTIONS = 4
REPLIES = 8
_QUESTION_TOKENS = 30
_SPECIAL = ["<pad>", "<s>", "</s>", "<user>", "<assistant>"]
_TEMPLATE = (
    "{% for turn in messages %}<{{ turn.role }}> {{ turn.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def reward(_record: Any, reply: str) -> float:
    """Any reward that differs among replies gives both trainers all of the work."""
    return zlib.crc32(reply.encode()) / 2**32


def word_tokenizer(size: int) -> Any:
    words = [*_SPECIAL, *(f"w{number}" for number in range(len(_SPECIAL), size))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    named = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **named)
    tokenizer.add_tokens(_SPECIAL, special_tokens=True)
    return tokenizer


def questions_on_one_document(tokens: int, vocabulary: int) -> list[dict[str, Any]]:
    random = np.random.default_rng(0)

    def words(count: int) -> str:
        return " ".join(f"w{number}" for number in random.integers(len(_SPECIAL), vocabulary, count))

    document = words(tokens)
    return [
        {"prompt": [{"role": "user", "content": f"{document} {words(_QUESTION_TOKENS)}"}]} for _ in range(QUESTIONS)
    ]


def ours(folder: Path, model: Path, records: list[dict[str, Any]], tokens: int, steps: int) -> float:
    data = folder / "prompts.jsonl"
    data.write_text("".join(json.dumps(record) + "\n" for record in records))
    recipe = load_recipe(
        model=str(model),
        data=str(data),
        output_dir=folder / "ours",
        cache_dir=folder / "cache",
        scorer="online_step:reward",
        num_generations=REPLIES,
        max_new_tokens=tokens,
        global_batch_size=QUESTIONS,
        max_steps=steps,
        validation_fraction=0,
        save_steps=0,
        memory_level="light",
        bf16=ON_GPU,
        log_level="error",
    )
    meter = Meter()
    Trainer(recipe, [meter]).train()
    return meter.seconds


def of_trl(folder: Path, model: Path, records: list[dict[str, Any]], tokens: int, steps: int, at_once: int) -> float:
    def rewards(completions: list[Any], **_: Any) -> list[float]:
        return [reward(None, turns[0]["content"]) for turns in completions]

    settings = peer_settings(folder / "trl", QUESTIONS * REPLIES, at_once) | {"max_steps": steps}
    config = trl.GRPOConfig(**settings, num_generations=REPLIES, max_completion_length=tokens)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model, padding_side="left")
    meter = Meter()
    trainer = trl.GRPOTrainer(load_model(model), rewards, config, Dataset.from_list(records), None, tokenizer)
    quietened(trainer, meter).train()
    return meter.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="gpu" if ON_GPU else "cpu")
    parser.add_argument("--document", type=int, default=4096, help="tokens in the document")
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens in a reply")
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--micro_batch", type=int, default=1, help="replies in one of TRL's backward passes")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    results = Results(arguments.json)
    vocabulary = SHAPES[arguments.shape][-1]
    records = questions_on_one_document(arguments.document, vocabulary)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = make_model(folder / "model", arguments.shape)
        word_tokenizer(vocabulary).save_pretrained(model)
        own = ours(folder, model, records, arguments.tokens, arguments.steps)
        theirs = of_trl(folder, model, records, arguments.tokens, arguments.steps, arguments.micro_batch)
    results.add(seconds={"ours": own, "TRL": theirs}, ratio=theirs / own)
    print(f"An online step: TRL {theirs:.1f} s, ours {own:.1f} s, {theirs / own:.1f}x as fast")


if __name__ == "__main__":
    main()
