"""Random jobs, from the user's file on. Each comes with the documents that it should train on, worked out apart."""

import csv
import json
import math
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
from tiny import SPECIAL, TEMPLATES, flags, make_tokenizer, write_jsonl

MARKERS = {"chatml": "<|im_start|>", "qwen3": "<|im_start|>", "llama3": "<|/head|>", "mistral": "[/INST]"}
PUBLISHED = {"fp8": "deepseek_v3", "mxfp4": "gpt_oss"}
SPLITTING = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "gemma3", "granite", "mistral3")
STEPS = 2
_ALL_OBJECTIVES = ["sft", "sft", "sft", "selective", "dpo", "dpo", "policy_gradient", "distill", OWN]
_OBJECTIVES = {
    "shards": _ALL_OBJECTIVES,
    "data": _ALL_OBJECTIVES,
    "script": ["sft", "dpo"],
    "learner": ["sft", "dpo", OWN],
}
_WORDS = ["answer", "yes", "or", "no", "the", "book", "says", "that", "it", "is", "true", "false", "é", "7"]
_OPTIMIZER = {"learning_rate": 1e-3, "adam_epsilon": 1e-4, "max_grad_norm": 0}


@dataclass
class Stage:
    """One training of `STEPS` steps."""

    folder: Path
    entry: str  # "shards", "data", "script" or "learner"
    template: str
    objective: str
    start: str = "model"  # A second stage starts from the first one's "checkpoint" or "export".
    settings: dict = field(default_factory=dict)  # These are a recipe's keys, which a script's entry translates.
    layouts: list = field(default_factory=list)  # Each attempt has one.
    packs: list = field(default_factory=list)  # These are the arguments of each `finetune pack`.
    records: list = field(default_factory=list)  # A script holds these in memory.
    documents: dict = field(default_factory=dict)  # The bytes of a document's ids lead to its mask and columns.

    @property
    def output(self):
        return self.folder / "run"

    @property
    def checkpoint(self):
        return self.folder / "state" if self.entry == "learner" else self.output / f"checkpoint-{STEPS}"

    def tokenizer(self):
        tokenizer = make_tokenizer(self.template)
        tokenizer.chat_template = tokenizer.chat_template.replace("strftime_now('%d %b %Y')", "'26 Jul 2024'")
        return tokenizer

    def expect(self, ids, first, end, columns):
        mask = np.isin(range(len(ids)), range(first, end))
        self.documents[np.array(ids, np.int32).tobytes()] = mask, columns
        return ids, mask

    def expect_answer(self, messages, columns):
        """Render with transformers. The answer is trained up to its last special token, or by TRL to the very end."""
        tokenizer = self.tokenizer()

        def tokens(turns, asks):
            text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=asks)
            return tokenizer.encode(text, add_special_tokens=False)

        prompt = tokens(messages[:-1], True)
        whole = tokens(messages, False)
        assert whole[: len(prompt)] == prompt
        last_special = max(place for place, token in enumerate(whole) if token < len(SPECIAL))
        return self.expect(whole, len(prompt), len(whole) if self.entry == "script" else last_special + 1, columns)


@dataclass
class Draw:
    seed: int
    folder: Path
    family: str
    storage: str  # The type or the format of the starting model's files.
    model: Path
    plain_base: Path  # This folder has the same weights in fp32.
    adapter: dict = field(default_factory=dict)  # A second stage goes on with the first one's adapter.
    stages: list = field(default_factory=list)

    def __str__(self):
        stages = [(stage.entry, stage.start, stage.settings, stage.layouts) for stage in self.stages]
        return f"seed {self.seed}: {self.family} in {self.storage}, {stages}"


def _words(dice, low, high):
    return " ".join(dice.choices(_WORDS, k=dice.randint(low, high)))


def _turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def _record(stage, form, texts, columns):
    if form == "text":
        ids = [*make_tokenizer().encode(" ".join(texts)), 1]
        stage.expect(ids, 1, len(ids), columns)
        return {"text": " ".join(texts)}
    turns = _turns(*texts)
    ids, mask = stage.expect_answer(turns, columns)
    return {
        "messages": {"messages": turns},
        "completion": {"prompt": turns[:-1], "completion": turns[-1:]},
        "sharegpt": {"conversations": [{"from": ("human", "gpt")[n % 2], "value": x} for n, x in enumerate(texts)]},
        "pair": {"Question": texts[-2], "Answer": texts[-1]} | ({"history": [texts[:2]]} if len(texts) > 2 else {}),
        "tokens": {"input_ids": ids, "labels": np.where(mask, ids, -100).tolist()},
    }[form]


def _pair(stage, form, asked, answers, task):
    for answer, chosen in zip(answers, (True, False), strict=True):
        stage.expect_answer(_turns(*asked, answer), {"pair": task, "chosen": chosen})
    if form == "messages":
        return {"chosen": _turns(*asked, answers[0]), "rejected": _turns(*asked, answers[1])}
    if stage.entry == "script":
        answers = [_turns(*asked, answer)[-1:] for answer in answers]
    return {"prompt": _turns(*asked), "chosen": answers[0], "rejected": answers[1]}


def _records(stage, dice, name):
    """Return questions on two books, some after an earlier exchange."""
    forms = ["completion", "tokens"] if stage.entry == "script" else ["messages", "sharegpt", "pair", "tokens"]
    if stage.objective in ("sft", "selective", "distill"):
        forms.append("text")
    form = dice.choice(["messages", "pair"] if stage.objective == "dpo" else forms)
    books = [_words(dice, 30, 45) for _ in range(2)]
    records = []
    for number in range(3):
        task = f"{name}{number}"
        asked = [f"{dice.choice(books)} {task}?"]
        asked += [_words(dice, 1, 4), f"and {number}?"] if dice.random() < 0.3 else []
        answers = [f"{_words(dice, 1, 8)} {n}" for n in range(2 + (number == 1))]
        if stage.objective == "dpo":
            records.append(_pair(stage, form, asked, answers[:2], task))
            continue
        rewards = [dice.choice([0, 0.5, 1]) for _ in answers]
        for answer, reward in zip(answers, rewards, strict=True):
            advantage = (reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)
            record = _record(stage, form, [*asked, answer], {"advantage": advantage, "quality": 1 + reward})
            more = {"policy_gradient": {"reward": reward, "task": task}, OWN: {"quality": 1 + reward}}
            records.append(record | more.get(stage.objective, {}))
    return records


def _save(dice, stem, records):
    path = stem.with_suffix(dice.choice([".jsonl", ".json", ".csv", ".parquet"]))
    names = list(dict.fromkeys(name for record in records for name in record))
    if path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, names, delimiter=dice.choice(",;\t"))
            writer.writeheader()
            for record in records:
                writer.writerow({key: json.dumps(x) if isinstance(x, list) else x for key, x in record.items()})
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist([{name: row.get(name) for name in names} for row in records]), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=1))
    else:
        write_jsonl(path, records)
    return path


def _layout(dice, draw, ranks):
    """Return a layout, which is mostly one that the family should take."""

    def wants(chance, suits):
        return ranks % 2 == 0 and dice.random() < (chance if suits else 0.02)

    tensor = 1 + wants(0.4, draw.family in SPLITTING and draw.storage in ("float32", "bfloat16"))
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


def _adapter(dice, draw, stage):
    kind = dice.choice(["lora", "lora", "activated"] + [None] * 3 * (draw.storage != "nf4"))
    if not kind:
        return {}
    settings = {"lora_r": 2, "use_rslora": dice.random() < 0.3, "load_in_4bit": draw.storage == "nf4"}
    may_adapt_experts = kind == "lora" and "experts" in TABLE[draw.family].has and stage.entry != "script"
    if kind == "activated":
        settings["alora_invocation_string"] = MARKERS[stage.template]
    if may_adapt_experts and dice.random() < 0.5:
        settings["lora_target_parameters"] = "experts.gate_up_proj experts.down_proj"
    elif dice.random() < 0.5:
        settings["lora_dropout"] = 0.2
    return settings


def _other_model(dice, draw, models):
    """A teacher with the student's own weights would leave a gradient that is mostly rounding."""
    place = dice.randrange(len(INSTALLED))
    return str(models(INSTALLED[place - (INSTALLED[place] == draw.family)])[0])


def _objective(dice, draw, stage, models):
    choices = SETTINGS.get(stage.objective, [{}])
    settings = {"objective": stage.objective} | dice.choice([choices[0], *choices])
    if stage.objective == "selective":
        settings["selection_scheme"] = dice.choice(["token", "batch"])
        settings["selection_ratio"] = dice.choice([0.3, 0.7])
        settings["teacher_name_or_path"] = "other"
    return {key: _other_model(dice, draw, models) if x == "other" else x for key, x in settings.items()}


def _data_flags(stage):
    rated = {"policy_gradient": {"reward_field": "reward", "group_by": "task"}, OWN: {"keep": "quality"}}
    return {"chat_template": TEMPLATES / f"{stage.template}.jinja", "workers": 1} | rated.get(stage.objective, {})


def _shards(dice, draw, stage):
    """Note what must be packed, and return the settings that mix the results."""
    marks = dice.choice([[""], [""], ["", ""], ["#2", ""], ["@0.7", "@0.3"]])
    settings = {"tokenized_mds_train": []}
    for name, mark in zip("ab", marks, strict=False):
        shards = stage.folder / name
        file = _save(dice, shards, _records(stage, dice, name))
        own = {"output_dir": shards, "tokenizer": draw.model, "max_length": dice.choice([260, 500])}
        stage.packs.append([str(file), "--last_turn_only", *flags(own | _data_flags(stage))])
        settings["tokenized_mds_train"].append(f"{shards}{mark}")
    if "@" in marks[0]:
        settings["mixture_unit"] = dice.choice(["rows", "tokens"] + ["targets"] * 2 * (stage.objective == "sft"))
    return settings


def _of_a_run(dice, draw, stage, models):
    """Return the settings of a run on shards or on a file."""
    settings = _objective(dice, draw, stage, models)
    if stage.entry == "shards":
        settings |= _shards(dice, draw, stage)
    else:
        file = _save(dice, stage.folder / "a", _records(stage, dice, "a"))
        settings |= _data_flags(stage) | {"data": file, "last_turn_only": True, "validation_fraction": 0}
    if stage.objective == "sft" and settings.get("mixture_unit") != "targets":
        settings["token_scaled_loss"] = dice.random() < 0.7
    return settings | {
        "output_dir": stage.output,
        "global_batch_size": 3,
        "prefix_group_size": dice.choice([1, 2]),
        "max_steps": STEPS,
        "save_steps": 1,
        "lr_scheduler_type": "constant",
        "warmup_steps": 0,
        "dataloader_num_workers": 0,
    }


def _add_stage(dice, draw, template, ranks, models):
    """`ranks` has the number of ranks of each attempt."""
    entry = dice.choice(["shards", "shards", "data", "data", "script", "learner"])
    stage = Stage(draw.folder / f"stage-{len(draw.stages)}", entry, template, dice.choice(_OBJECTIVES[entry]))
    stage.folder.mkdir(parents=True)
    stage.layouts = [_layout(dice, draw, count) for count in ranks]
    settings = _OPTIMIZER | {"model_name_or_path": draw.model, "bf16": dice.random() < 0.5, "log_level": "warning"}
    settings["export_dtype"] = dice.choice(["float32", "bfloat16"])
    if entry in ("shards", "data"):
        settings |= _of_a_run(dice, draw, stage, models)
    else:
        stage.records = _records(stage, dice, "a") + _records(stage, dice, "b")
    if entry == "script":  # A script chooses no layout, and its batch is a multiple of its ranks.
        stage.layouts = [{"per_device_train_batch_size": math.lcm(2, *ranks) // count} for count in ranks]

    if draw.stages:
        first = draw.stages[0]
        stage.start = dice.choice(["checkpoint", "export"])
        name = first.output if stage.start == "export" else first.checkpoint
        may_name_a_parent = stage.start == "checkpoint" and entry in ("shards", "data") and first.entry != "script"
        if may_name_a_parent and dice.random() < 0.5:
            settings |= draw.adapter | {"init_from_checkpoint": name}
        else:
            settings["model_name_or_path"] = name
    else:
        draw.adapter = _adapter(dice, draw, stage)
        settings |= draw.adapter
    stage.settings = settings
    draw.stages.append(stage)


def make_draw(seed, folder, ranks, models):
    """`ranks` has the number of ranks before the kill and after it. `models` makes a family's model."""
    dice = random.Random(seed)
    storage = dice.choice(["float32"] * 5 + ["bfloat16"] * 3 + ["nf4", "nf4", *PUBLISHED])
    family = PUBLISHED.get(storage) or dice.choice(INSTALLED)
    draw = Draw(seed, folder / str(seed), family, storage, *models(family, storage))
    template = dice.choice(list(MARKERS))
    _add_stage(dice, draw, template, ranks, models)
    if dice.random() < 0.4:
        _add_stage(dice, draw, template, ranks[1:], models)
    return draw
