"""Tokens that the model lacks, and turn markers that it has never seen."""

import json

import plain
import pytest
import torch
from ranks import train
from safetensors.torch import load_file, save_file
from tiny import SMOL, VOCABULARY, chat, flags, make_model, make_tokenizer, metrics_of, weights_of, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

from finetune import load_recipe
from finetune.data.shards.mixture import open_dataset
from finetune.run.resolve import resolve
from finetune.support.hub import fetch

peft = pytest.importorskip("peft")
NEW = [f"<new{n}>" for n in range(40)]


def _pack(cli, folder, tokenizer, answer="yes"):
    source = write_jsonl(folder / "chats.jsonl", [chat(f"claim {n}", answer) for n in range(4)])
    cli("pack", source, "--tokenizer", tokenizer, "--max_length", 64, "--output_dir", folder / "data", "--workers", 1)
    return {"tokenized_mds_train": folder / "data", "tokenized_mds_validation": folder / "data"}


def _loss(model, data):
    dataset = open_dataset(str(data), data.parent)
    documents = [document for row in range(len(dataset.shards)) for document in dataset.documents(row)]

    return -torch.cat([plain.log_probabilities(model, *document) for document in documents]).mean().item()


@pytest.mark.parametrize(
    ("tied", "more", "ranks"), [(False, {}, 2), (True, {}, 1), (False, {"lora_r": 2}, 1), (True, {"lora_r": 2}, 2)]
)
def test_added_tokens_grow_the_model_as_transformers_does(cli, settings, tmp_path, tied, more, ranks):
    base, tokenizer = make_model(tmp_path / "base", tie_word_embeddings=tied), make_tokenizer()
    tokenizer.add_tokens(NEW)
    tokenizer.save_pretrained(tmp_path / "larger")
    assert len(tokenizer) > VOCABULARY
    settings |= _pack(cli, tmp_path, tmp_path / "larger", f"yes {NEW[-1]}{NEW[-2]}") | more
    settings |= {"model_name_or_path": base, "tokenizer_name": tmp_path / "larger", "max_steps": 2}
    train(settings | {"trainer_args": {"eval_on_start": True}, "global_batch_size": 2}, ranks)

    stock, lines = AutoModelForCausalLM.from_pretrained(base), metrics_of(run := tmp_path / "run")
    stock.resize_token_embeddings(len(tokenizer))
    assert lines[0]["eval_loss"] == pytest.approx(_loss(stock, tmp_path / "data"), rel=1e-4)
    result = (peft.AutoPeftModelForCausalLM if more else AutoModelForCausalLM).from_pretrained(run)
    assert lines[0]["eval_loss"] > lines[-1]["eval_loss"] == pytest.approx(_loss(result, tmp_path / "data"), rel=1e-5)
    assert AutoTokenizer.from_pretrained(run).convert_tokens_to_ids(NEW[-1]) == len(tokenizer) - 1
    found = json.loads(cli("eval", run, "--data", tmp_path / "chats.jsonl", "--max_new_tokens", 1, "--json"))
    assert found["model"]["loss"] == pytest.approx(lines[-1]["eval_loss"], rel=1e-5)
    if more:
        cli("export", run, "--merge", "--output_dir", tmp_path / "merged")
        merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
        assert _loss(merged, tmp_path / "data") == pytest.approx(lines[-1]["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("state", ["zero", "equal", "as drawn", "trained"])
def test_untrained_markers_train_beside_an_adapter(cli, settings, tmp_path, state):
    base = make_model(tmp_path / "base", hidden_size=128)
    weights = load_file(base / "model.safetensors")
    table = weights["model.embed_tokens.weight"]
    drawn = table[2:4].clone()
    table *= 3  # pretraining moves the tokens that it sees
    table[2:4] = {"zero": 0, "equal": table[4], "as drawn": drawn, "trained": table[2:4]}[state]
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    settings |= _pack(cli, tmp_path, base) | {"model_name_or_path": base, "lora_r": 2, "max_steps": 2}
    said = cli("train", *flags(settings))
    tables = [name for name in weights_of(tmp_path / "run") if "lora_" not in name]
    assert (len(tables), "look untrained" in said) == ((0, False) if state == "trained" else (2, True))
    assert "finished" in cli("train", *flags(settings)).lower()


@pytest.mark.network
def test_an_instruct_model_s_markers_are_trained(cli, tmp_path):
    data = _pack(cli, tmp_path, SMOL)
    fetch(SMOL, weights=True)
    recipe = load_recipe(model_name_or_path=SMOL, output_dir=tmp_path / "run", lora_r=2, **data)
    assert not resolve(recipe, 1, 1).spec.adapter.settings.get("modules_to_save")


def test_an_adapter_that_peft_made_with_added_tokens_merges(cli, model_dir, tmp_path):
    grown, tokenizer = AutoModelForCausalLM.from_pretrained(model_dir), make_tokenizer()
    tokenizer.add_tokens(NEW)
    grown.resize_token_embeddings(len(tokenizer))
    config = peft.LoraConfig(r=2, init_lora_weights=False, modules_to_save=["embed_tokens", "lm_head"])
    (adapted := peft.get_peft_model(grown, config)).save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    cli("export", tmp_path / "adapter", "--merge", "--output_dir", tmp_path / "merged")
    merged, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), torch.arange(len(tokenizer))[None]
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, rtol=1e-4, atol=1e-4)


def test_an_adapter_that_cannot_learn_its_turn_tokens_is_refused(cli, settings, tmp_path):
    base = make_model(tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    weights["model.embed_tokens.weight"][3] = 0
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    settings |= _pack(cli, tmp_path, base) | {"model_name_or_path": base, "lora_r": 2, "max_steps": 1}
    settings["alora_invocation_string"] = "<|im_start|>"
    assert "may never learn to stop" in cli("train", *flags(settings), status=2)
    cli("train", *flags(settings), "--allow", "untrained_turn_tokens")


def test_a_teacher_may_lack_a_token_that_no_text_has(cli, model_dir, settings, tmp_path):
    student = make_model(tmp_path / "student")
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<|pad|>"})
    tokenizer.save_pretrained(student)
    settings |= _pack(cli, tmp_path, student) | {"model_name_or_path": student, "objective": "distill", "max_steps": 1}
    cli("train", *flags(settings), "--teacher_name_or_path", model_dir)
    assert metrics_of(tmp_path / "run")[0]["loss"] == pytest.approx(0, abs=1e-6)
