"""Random jobs, from the user's file on. Each comes with the documents that it should train on, worked out apart."""

import csv
import json
import random
import statistics
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from families import INSTALLED, TABLE
from parity import LEVELS
from plain_objectives import OWN, SETTINGS
from tiny import SPECIAL, TEMPLATES, make_tokenizer, write_jsonl

MARKERS = {"chatml": "<|im_start|>", "qwen3": "<|im_start|>", "llama3": "<|/head|>", "mistral": "[/INST]"}
PUBLISHED = {"fp8": "deepseek_v3", "mxfp4": "gpt_oss"}
SPLITTING = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "gemma3", "granite", "mistral3")
_WORDS = ["answer", "yes", "or", "no", "the", "book", "says", "that", "it", "is", "true", "false", "é", "7"]


@dataclass
class Draw:
    seed: int
    folder: Path
    family: str
    precision: str
    template: str
    teacher: str | None = None
    packs: list = field(default_factory=list)  # the arguments of each `finetune pack`
    documents: dict = field(default_factory=dict)  # the bytes of its ids -> (mask, columns)
    settings: dict = field(default_factory=dict)
    layouts: list = field(default_factory=list)  # before the kill, and after it

    def expect(self, ids, first, columns):
        ids = np.array(ids, np.int32)
        self.documents[ids.tobytes()] = np.arange(len(ids)) >= first, columns

    def expect_answer(self, messages, columns):
        """By transformers' own rendering. The answer is trained up to its last special token."""
        tokenizer = make_tokenizer(self.template)
        tokenizer.chat_template = tokenizer.chat_template.replace("strftime_now('%d %b %Y')", "'26 Jul 2024'")
        prompt, whole = (
            tokenizer.encode(
                tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=asks),
                add_special_tokens=False,
            )
            for turns, asks in ((messages[:-1], True), (messages, False))
        )
        assert whole[: len(prompt)] == prompt
        end = max(n for n, token in enumerate(whole) if token < len(SPECIAL)) + 1
        self.documents[np.array(whole, np.int32).tobytes()] = (
            np.isin(range(len(whole)), range(len(prompt), end)),
            columns,
        )
        return whole, self.documents[np.array(whole, np.int32).tobytes()][0]


def _words(dice, low, high):
    return " ".join(dice.choices(_WORDS, k=dice.randint(low, high)))


def _turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def _record(draw, form, texts, columns):
    if form == "text":
        draw.expect([*make_tokenizer().encode(" ".join(texts)), 1], 1, columns)
        return {"text": " ".join(texts)}
    ids, mask = draw.expect_answer(_turns(*texts), columns)
    return {
        "messages": {"messages": _turns(*texts)},
        "sharegpt": {"conversations": [{"from": ("human", "gpt")[n % 2], "value": x} for n, x in enumerate(texts)]},
        "pair": {"Question": texts[-2], "Answer": texts[-1]} | ({"history": [texts[:2]]} if len(texts) > 2 else {}),
        "tokens": {"input_ids": ids, "labels": np.where(mask, ids, -100).tolist()},
    }[form]


def _records(draw, dice, objective, name):
    """Questions on two books, some after an earlier exchange."""
    forms = ["messages", "sharegpt", "pair", "tokens"] + ["text"] * (objective in ("sft", "selective", "distill"))
    form, books, records = dice.choice(forms), [_words(dice, 30, 45) for _ in range(2)], []
    for number in range(3):
        asked = [f"{dice.choice(books)} {name}{number}?"]
        asked += [_words(dice, 1, 4), f"and {number}?"] if dice.random() < 0.3 else []
        answers, task = [f"{_words(dice, 1, 8)} {n}" for n in range(2 + (number == 1))], f"{name}{number}"
        if objective == "dpo":
            for answer, chosen in zip(answers, (True, False), strict=False):
                draw.expect_answer(_turns(*asked, answer), {"pair": task, "chosen": chosen})
            sides = [_turns(*asked, x) if form == "messages" else x for x in answers[:2]]
            prompt = {} if form == "messages" else {"prompt": _turns(*asked)}
            records.append(prompt | {"chosen": sides[0], "rejected": sides[1]})
            continue
        rewards = [dice.choice([0, 0.5, 1]) for _ in answers]
        for answer, reward in zip(answers, rewards, strict=True):
            advantage = (reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)
            record = _record(draw, form, [*asked, answer], {"advantage": advantage, "quality": 1 + reward})
            more = {"policy_gradient": {"reward": reward, "task": task}, OWN: {"quality": 1 + reward}}
            records.append(record | more.get(objective, {}))
    return records


def _save(dice, stem, records):
    path, names = (
        stem.with_suffix(dice.choice([".jsonl", ".json", ".csv", ".parquet"])),
        {k: 0 for x in records for k in x},
    )
    if path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            (writer := csv.DictWriter(file, names, delimiter=dice.choice(",;\t"))).writeheader()
            writer.writerows(
                {k: json.dumps(x) if isinstance(x, list) else x for k, x in row.items()} for row in records
            )
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist([{name: row.get(name) for name in names} for row in records]), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=1))
    else:
        write_jsonl(path, records)
    return path


def _layout(dice, draw, ranks):
    """Mostly one that the family should take."""

    def wants(chance, suits):
        return ranks % 2 == 0 and dice.random() < (chance if suits else 0.02)

    tensor = 1 + wants(0.4, draw.family in SPLITTING and draw.precision in ("float32", "bfloat16"))
    sequence = dice.choice([size for size in range(1, ranks + 1) if ranks // tensor % size == 0])
    ring = 1 + (sequence % 2 == 0 and wants(0.15, TABLE[draw.family].ring == "yes"))
    return {
        "seq_parallel_size": sequence,
        "tensor_parallel_size": tensor,
        "expert_parallel_size": 1 + wants(0.5, "experts" in TABLE[draw.family].has),
        "ring_size": ring,
        "fsdp": dice.choice(["", "full_shard", "full_shard", "shard_grad_op", "full_shard offload"]),
        "memory_level": dice.choice(LEVELS),
        "per_device_max_tokens": dice.choice([None, None, 150, 400]),
        "share_prefixes": dice.random() < 0.9,
        "chunk_tokens": dice.choice([None, None, 50, 120]) if ring == 1 else None,
    }


def make_draw(seed, folder, ranks):
    dice = random.Random(seed)
    precision = dice.choice(["float32"] * 6 + ["bfloat16", "bfloat16", "nf4", "nf4", *PUBLISHED])
    family = PUBLISHED.get(precision) or dice.choice(INSTALLED)
    draw = Draw(seed, folder / str(seed), family, precision, dice.choice(list(MARKERS)))
    draw.folder.mkdir()
    objective = dice.choice(["sft", "sft", "sft", "selective", "dpo", "policy_gradient", "distill", OWN])
    settings = draw.settings | {"objective": objective} | dice.choice(SETTINGS.get(objective, [{}]))
    if objective == "selective":
        settings |= {"selection_scheme": dice.choice(["token", "batch"]), "selection_ratio": dice.choice([0.3, 0.7])}
        settings["teacher_name_or_path"] = "other"
    if "other" in settings.values():
        draw.teacher = dice.choice(INSTALLED)

    adapter = dice.choice(["lora", "activated"] + [None] * 2 * (precision != "nf4"))
    settings |= {"lora_r": 2, "use_rslora": dice.random() < 0.3, "load_in_4bit": precision == "nf4"} if adapter else {}
    if adapter == "activated":
        settings["alora_invocation_string"] = MARKERS[draw.template]
    elif adapter and "experts" in TABLE[family].has and dice.random() < 0.5:
        settings["lora_target_parameters"] = "experts.gate_up_proj experts.down_proj"

    mixture = dice.choice([[""], [""], ["", ""], ["#2", ""], ["@0.7", "@0.3"]])
    flags = {"policy_gradient": ["--reward_field", "reward", "--group_by", "task"], OWN: ["--keep", "quality"]}
    for name in "ab"[: len(mixture)]:
        file = _save(dice, draw.folder / name, _records(draw, dice, objective, name))
        more = ["--chat_template", TEMPLATES / f"{draw.template}.jinja", "--last_turn_only", *flags.get(objective, [])]
        draw.packs.append([file, "--output_dir", draw.folder / name, "--max_length", dice.choice([260, 500]), *more])
    settings["tokenized_mds_train"] = [f"{draw.folder / name}{mark}" for name, mark in zip("ab", mixture, strict=False)]
    if "@" in mixture[0]:
        settings["mixture_unit"] = dice.choice(["rows", "tokens"] + ["targets"] * 2 * (objective == "sft"))
    if objective == "sft" and settings.get("mixture_unit") != "targets":
        settings["token_scaled_loss"] = dice.random() < 0.7

    draw.settings = settings | {
        "output_dir": draw.folder / "run", "global_batch_size": 3, "prefix_group_size": dice.choice([1, 2]),
        "max_steps": 2, "save_steps": 1, "learning_rate": 1e-3, "lr_scheduler_type": "constant", "adam_epsilon": 1e-4,
        "max_grad_norm": 0, "export_dtype": "float32", "dataloader_num_workers": 0, "log_level": "warning",
    }  # fmt: skip
    draw.layouts = [_layout(dice, draw, count) for count in ranks]
    return draw
