"""Tiny models, tokenizers and shards."""

import copy
import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from finetune.data.shards.mds import write_shards

TEMPLATES = Path(__file__).parent / "templates"
SPECIAL = [
    "<s>",
    "</s>",
    "<|im_start|>",
    "<|im_end|>",
    "<|head|>",
    "<|/head|>",
    "<|eot|>",
    "[INST]",
    "[/INST]",
    "[CALL]",
]
VOCABULARY = 331  # a prime, so that no number of ranks divides it
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_tokenizer(template="chatml", corpus="answer yes or no the book says that it is true false user assistant"):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        [corpus],
        trainers.BpeTrainer(vocab_size=320, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False),
    )
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>")
    tokenizer.chat_template = template and (TEMPLATES / f"{template}.jinja").read_text()
    return tokenizer


TEXT = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "head_dim": 8,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 131072, "initializer_range": 0.1,
    "tie_word_embeddings": False, "bos_token_id": 0, "eos_token_id": 1,
}  # fmt: skip


def save_random(folder, auto_class, config, dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    model = auto_class.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # as they start, recurrent states would fade within a few tokens
            parameter.data -= 5
        if parameter.ndim == 1 or not parameter.any():  # norms of one and biases of zero would hide mistakes
            parameter.data += 0.1 * torch.randn_like(parameter)
        if name.endswith("k_norm.weight") and config.model_type.startswith("gemma4"):  # which scales no scores itself
            parameter.data *= len(parameter) ** -0.5
    for name, buffer in model.named_buffers():
        if name.endswith(("correction_bias", "layer_scalar")):
            buffer += 0.1 * torch.randn_like(buffer)
    model.to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return Path(folder)


def make_model(folder, family="llama", dtype=torch.float32, seed=0, **changes):
    config = AutoConfig.for_model(family, **copy.deepcopy(TEXT | changes))
    return save_random(folder, AutoModelForCausalLM, config, dtype, seed)


def make_adapter(folder, model, **settings):
    """By stock PEFT, with no matrix at zero."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    defaults = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj", "o_proj", "down_proj"]}
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **defaults | settings)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(folder)
    return Path(folder)


MARKER = [2, 3]  # "<|im_start|><|im_end|>"


def with_markers(rows, seed=0):
    """Put the marker into each document that has room, and clear the targets before its last occurrence.

    The place follows from the tokens, so that documents share prefixes both before their markers and across them.
    """

    def marked(ids, mask):
        ids, places = np.where(ids == MARKER[0], 7, ids), np.flatnonzero((ids[:-3] + seed) % 41 == 0)
        for place in places if len(places) else range(min(1, len(ids) - 3)):
            ids[place : place + 2] = MARKER
        start = max(np.flatnonzero((ids[:-1] == MARKER[0]) & (ids[1:] == MARKER[1])), default=len(ids))
        return ids, (mask | (np.arange(len(ids)) == len(ids) - 1)) & (np.arange(len(ids)) > start)

    return [[marked(*document) for document in row] for row in rows]


def write_rows(folder, rows, limit=4096):
    """A row is a list of documents, each (ids, mask)."""

    def columns(row):
        ends = np.cumsum([len(ids) for ids, _ in row])
        indices = np.stack([np.r_[0, ends[:-1]], ends], axis=1)
        return np.concatenate([ids for ids, _ in row]), indices, np.concatenate([mask for _, mask in row])

    write_shards(Path(folder), map(columns, rows), limit)
    return Path(folder)


def book_rows(books=3, claims=4, length=150, seed=0, vocabulary=300):
    """One claim per row: a book, a question, and an answer that is the only target."""
    random, rows = np.random.default_rng(seed), []
    for _ in range(books):
        book = random.integers(10, vocabulary, length)
        for _ in range(claims):
            ids = np.r_[book, random.integers(10, vocabulary, random.integers(12, 30))]
            rows.append([(ids, np.arange(len(ids)) >= len(ids) - random.integers(1, 9))])
    return rows


def awkward_rows(seed, count=8):
    """Nested prefixes, duplicates, prefixes of each other, one-token documents, and targets anywhere or nowhere."""
    random, made = np.random.default_rng(seed), []

    def tokens(most):
        return random.integers(0, VOCABULARY, random.integers(1, most))

    def document():
        kind, fork = random.choice(["new", "one", "same", "cut", "branch", "branch", "extend"]) if made else "new", None
        old = made[random.integers(len(made))] if made else None
        if kind == "new":
            ids = np.r_[tokens(90), random.integers(0, VOCABULARY, 64)]
        elif kind == "one":
            ids = tokens(2)
        elif kind == "same":
            ids = old
        else:
            fork = len(old) if kind == "extend" else random.integers(min(64, len(old)), len(old) + 1)
            ids = old[:fork] if kind == "cut" else np.r_[old[:fork], tokens(140)]
        mask = random.random(len(ids)) < random.choice([0, 0.02, 0.3, 1])
        if fork is not None and fork < len(ids):
            mask[fork] = True
        if len(ids) > 1:
            made.append(ids)
        return ids, mask

    rows = [[document() for _ in range(random.integers(1, 4))] for _ in range(count)]
    rows[0][0][1][-1] = True
    rows[-1] = [(ids, np.zeros_like(mask)) for ids, mask in rows[-1]]
    return rows


def trace_rows(turns, said=20, thought=30, seed=0):
    """A trace split by turn: each example is the history, then reasoning that later ones drop, then the answer."""
    random, rows = np.random.default_rng(seed), []
    history = random.integers(10, 300, 70)
    for _ in range(turns):
        history, answer = np.r_[history, random.integers(10, 300, said)], random.integers(10, 300, said)
        ids = np.r_[history, 5, random.integers(10, 300, thought), answer]
        rows.append([(ids, np.arange(len(ids)) >= len(history))])
        history = np.r_[history, answer]
    return rows


def tree_rows(seed, count=16, longest=60):
    """A random tree: each document leaves an earlier one, mostly a recent one and near its end."""
    random, made = np.random.default_rng(seed), []
    for _ in range(count):
        old = made[-min(len(made), random.geometric(0.5))] if made and random.random() < 0.95 else np.zeros(0, int)
        start = old[: max(0, len(old) + 1 - random.geometric(3 / longest))]
        made.append(np.r_[start, random.integers(0, VOCABULARY, random.integers(0 if len(start) else 1, longest))])
    return [[(ids, random.random(len(ids)) < random.choice([0.02, 0.5]))] for ids in made]


def agent_trace(task, rollout=0, turns=4, system="Use the tools with care. " * 30):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": f"Solve task number {task}."}]
    for turn in range(turns):
        call = {"name": "look", "arguments": {"page": f"{task}.{rollout}.{turn}"}}
        messages.append(
            {"role": "assistant", "reasoning_content": f"Try {rollout}, step {turn}. " * 3, "tool_calls": [call]}
        )
        messages.append({"role": "tool", "content": f"Page {task}.{rollout}.{turn} says no. " * 4})
    return {"task": f"t{task}", "messages": [*messages, {"role": "assistant", "content": "Done."}]}


def chat(question, answer, **extra):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}], **extra}


def book_chats(books=4, claims=4):
    random, words = np.random.default_rng(0), ["the", "book", "says", "that", "it", "is", "red", "old"]
    texts = [" ".join(random.choice(words, 120)) for _ in range(books)]
    return [
        chat(f"{text}\nclaim {c}", f"<answer>{'TRUE' if c % 2 else 'FALSE'}</answer>", pair=f"{b}-{c // 2}")
        for b, text in enumerate(texts)
        for c in range(claims)
    ]


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return Path(path)


def flags(settings):
    words = []
    for key, value in settings.items():
        words += [
            f"--{key}",
            *map(str, value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else value]),
        ]
    return words


def weights_of(folder):
    return {name: x for path in Path(folder).glob("*model*.safetensors") for name, x in load_file(path).items()}


def metrics_of(folder, keys=("step", "loss", "grad_norm", "learning_rate", "target_tokens", "eval_loss")):
    """Without the timings, unless `keys` is None."""
    lines = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in line.items() if keys is None or key in keys} for line in lines]


def metadata_of(folder):
    return json.loads((Path(folder) / "metadata.json").read_text())


def assert_same_run(folder, reference, tolerance=0.0):
    found, wanted = weights_of(folder), weights_of(reference)
    assert wanted
    torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance)
    torch.testing.assert_close(metrics_of(folder), metrics_of(reference), rtol=tolerance, atol=0)


def change_a_middle_row(model):
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][2:4] += 1  # the turn markers
    save_file(weights, model / "model.safetensors", {"format": "pt"})
