"""LoRA and activated LoRA, against stock PEFT."""

import json
import shutil

import numpy as np
import plain
import pytest
import torch
from callbacks import KillAt
from families import ALIKE, DISTINCT, INSTALLED, make_family
from parity import LEVELS, assert_decodes_as, assert_parity, case, small_tiles
from ranks import Ranks, train, train_with
from safetensors.torch import load
from tiny import (
    MARKER,
    awkward_rows,
    book_chats,
    book_rows,
    flags,
    make_adapter,
    make_model,
    metrics_of,
    tree_rows,
    with_markers,
    write_jsonl,
    write_rows,
)  # fmt: skip

from finetune import Trainer, load_recipe
from finetune.data.records.tokens import Example
from finetune.engine.decoding.prefix_cache import PrefixCache
from finetune.models.opening import open_model

INVOCATION = "<|im_start|><|im_end|>"
IDS = torch.arange(20, 80)[None]


def adapter_of(folder):
    return load((folder / "adapter_model.safetensors").read_bytes())


@pytest.mark.parity
@pytest.mark.parametrize(
    ("activated", "kinds"),
    [
        pytest.param(False, INSTALLED, marks=pytest.mark.slow),
        pytest.param(True, ALIKE, marks=pytest.mark.slow),
        (True, DISTINCT),
    ],
)
def test_every_family(tmp_path, activated, kinds):
    cases = []
    for seed, kind in enumerate(kinds, activated):
        model, rows = make_family(tmp_path / kind, kind), (awkward_rows if seed % 2 else tree_rows)(seed, 8)
        own = {"lora_r": 3, "seq_parallel_size": 1 if seed % 4 == 3 else 2, "memory_level": LEVELS[seed % 5]}
        own |= {"alora_invocation_string": INVOCATION} if activated else {}
        rows = with_markers(rows, seed) if activated else rows
        cases.append(case(tmp_path, model, rows, fsdp="full_shard", global_batch_size=8, max_steps=2, **own))
    assert_parity(2, cases, small_tiles)


@pytest.mark.parity
@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_settings_and_adapters_made_by_peft(tmp_path, model_dir, ranks):
    tied, hybrid = make_model(tmp_path / "tied", tie_word_embeddings=True), make_family(tmp_path / "h", "qwen3_5_text")
    seeing, books, trees = make_family(tmp_path / "g", "gemma3"), book_rows(), with_markers(tree_rows(4, 12))
    patterns = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"o_proj": 9}, "layers_to_transform": [1]}

    def stored(name, model, **settings):
        return {"init_from_adapter": str(make_adapter(tmp_path / name, model, **settings))}

    activated = stored("activated", model_dir, alora_invocation_tokens=MARKER)
    variants = [
        (model_dir, books, {"lora_r": 2, "lora_alpha": 7, "use_rslora": True, "lora_target_modules": "k_proj,up_proj"}),
        (tied, books, {"lora_r": 2, "lora_modules_to_save": ["lm_head", "norm"], "memory_level": "light"}),
        (tied, books, stored("whole", tied, modules_to_save=["embed_tokens"]) | {"memory_level": "sparse"}),
        (model_dir, books, stored("patterns", model_dir, **patterns) | {"memory_level": "lean"}),
        (seeing, books, stored("seeing", seeing, target_modules=r".*language_model.*(q|v)_proj")),
        (
            hybrid,
            trees,
            stored("hybrid", hybrid, target_modules="all-linear", alora_invocation_tokens=MARKER) | {"max_steps": 1},
        ),
        (model_dir, books, stored("plain", model_dir) | {"bf16": True, "fsdp": "full_shard offload"}),
        (model_dir, trees, activated | {"bf16": True, "memory_level": "offload"}),
        (model_dir, trees, activated | {"share_prefixes": False, "per_device_max_tokens": 200, "fsdp": ""}),
    ]
    layout = {"seq_parallel_size": ranks, "fsdp": "full_shard", "max_steps": 2}
    assert_parity(ranks, [case(tmp_path, model, rows, **layout | own) for model, rows, own in variants], small_tiles)


def _frozen_weights(settings):
    trainer = Trainer(load_recipe(**settings))
    trainer.train()
    for name, parameter in trainer.model.named_parameters():
        trains = ".lora_" in name
        assert parameter.dtype == (torch.float32 if trains else torch.bfloat16)
        assert (parameter in trainer.optimizer.state) == parameter.requires_grad == trains
    finished = Trainer(load_recipe(**settings))
    finished.train()
    assert finished.evaluate()["eval_loss"] == metrics_of(settings["output_dir"])[-1]["eval_loss"]


def test_frozen_weights_have_no_master_copy_and_a_finished_run_loads_its_adapter(settings, shards_dir):
    own = {"lora_r": 2, "bf16": True, "save_steps": 0, "tokenized_mds_validation": str(shards_dir)}
    Ranks(1, _frozen_weights, settings | own).wait()


@pytest.mark.parametrize("activated", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_checkpoints_hold_only_the_adapter_and_resume_on_any_layout(cli, settings, tmp_path, activated):
    settings |= {"lora_r": 4, "save_steps": 1, "fsdp": "full_shard"}
    if activated:
        data = write_rows(tmp_path / "data", with_markers(book_rows()))
        settings |= {"alora_invocation_string": INVOCATION, "tokenized_mds_train": str(data)}
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    train(settings | {"output_dir": unbroken})
    train_with(settings | {"seq_parallel_size": 2}, KillAt(2), ranks=2, ok=False)
    tensors = json.loads((run / "checkpoint-1/manifest.json").read_text())["tensors"]
    assert tensors and all(".lora_" in name for name in tensors)

    other = {"model_name_or_path": make_model(tmp_path / "other", seed=5)}
    assert "trained on other weights" in cli("train", *flags(settings | other), status=2)
    assert "adapter r: was 4, is now 5" in cli("train", *flags(settings | {"lora_r": 5}), status=2)
    train(settings, ranks=3)
    torch.testing.assert_close(adapter_of(run), adapter_of(unbroken), rtol=0, atol=2e-6)
    assert not (run / "config.json").exists()

    wanted = adapter_of(run)
    (run / "adapter_model.safetensors").write_bytes(b"cut")
    assert "exported again" in train(settings).output()
    torch.testing.assert_close(adapter_of(run), wanted, rtol=0, atol=0)
    stage = {"output_dir": tmp_path / "next", "init_from_checkpoint": run, "learning_rate": 0}
    assert "trained on other weights" in cli("train", *flags(settings | stage | other), status=2)
    train(settings | stage)
    torch.testing.assert_close(adapter_of(tmp_path / "next"), wanted, rtol=0, atol=0)
    if activated:
        assert "cannot be merged" in cli("export", run, "--merge", "--output_dir", tmp_path / "merged", status=2)


@pytest.mark.parametrize(("kind", "whole"), [("gemma3", []), ("mixtral", ["norm"]), ("smollm3", ["lm_head"])])
def test_merging(cli, settings, tmp_path, kind, whole):
    base, run = make_family(tmp_path / "base", kind), tmp_path / "run"
    own = {"model_name_or_path": base, "lora_r": 2, "learning_rate": 0.02}
    train(settings | own | ({"lora_modules_to_save": whole} if whole else {}))
    wanted = plain.with_adapter(base, run)(IDS).logits
    assert not torch.allclose(wanted, plain.stock_model(base)(IDS).logits, atol=0.05)
    cli("export", run, "--merge", "--output_dir", tmp_path / "merged")
    torch.testing.assert_close(plain.stock_model(tmp_path / "merged")(IDS).logits, wanted, rtol=0, atol=2e-5)

    moved, argv = shutil.move(base, tmp_path / "moved"), ["export", run / "checkpoint-3", "--merge", "--output_dir"]
    assert "--adapter_base" in cli(*argv, tmp_path / "again", status=2)
    cli(*argv, tmp_path / "again", "--adapter_base", moved)
    torch.testing.assert_close(plain.stock_model(tmp_path / "again")(IDS).logits, wanted, rtol=0, atol=2e-5)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("marker", [None, MARKER])
def test_eval_equals_peft(tmp_path, kind, marker):
    base = make_family(tmp_path / "base", kind)
    adapter = make_adapter(tmp_path / "adapter", base, alora_invocation_tokens=marker)
    stock, candidate = plain.with_adapter(base, adapter), open_model(str(adapter))
    cache = PrefixCache(candidate.load(torch.device("cpu"), torch.float32), candidate.spec.marker)
    prompts = []
    for number, ((ids, mask),) in enumerate(book_rows(1, 4, 300)):
        ids[200:202] = MARKER  # in the book, so that its tail is adapted in some documents and not in others
        if number % 2:
            ids[301:303] = MARKER
        wanted = -plain.log_probabilities(stock, ids, mask).detach().numpy()
        assert cache.losses(Example(ids, mask)) == pytest.approx(wanted, rel=1e-4)
        prompts.append(ids[:-5])
    assert_decodes_as(stock, cache, [*prompts, ids[:100]])


def test_the_commands_take_an_activated_adapter(cli, settings, model_dir, tmp_path):
    chats, run = write_jsonl(tmp_path / "chats.jsonl", book_chats()), tmp_path / "run"
    cli("pack", chats, "--tokenizer", model_dir, "--output_dir", tmp_path / "data", "--max_length", 512)
    settings |= {
        "tokenized_mds_train": tmp_path / "data",
        "lora_r": 2,
        "alora_invocation_string": "<|im_start|>assistant",
    }
    plans = [
        json.loads(cli("plan", *flags({k: v for k, v in settings.items() if unwanted not in k}), "--gpus", 1, "--json"))
        for unwanted in ("?", "alora", "lora")
    ]
    assert plans[0]["flops"] < 0.6 * plans[1]["flops"] < 0.6 * plans[2]["flops"]
    assert "of which an activated LoRA trains" in train(settings).output()
    argv = "--data", chats, "--max_new_tokens", 2, "--json"
    whole, saved = (json.loads(cli("eval", x, *argv, "--base_model", model_dir)) for x in (run, *run.glob("checkp*")))
    assert (
        whole["model"]["loss"] == pytest.approx(saved["model"]["loss"])
        and whole["model"]["loss"] < whole["base_model"]["loss"]
    )
    other = "--chat_template", "tests/helpers/templates/mistral.jinja"
    assert "lack the adapter's marker" in cli("eval", run, *argv[:-1], *other, status=2)
    assert "finished" in cli("report", run)


def test_documents_that_an_activated_adapter_could_not_learn(cli, settings, tmp_path):
    rows = with_markers(book_rows(1, 6))
    for ((ids, _),) in rows[2:4]:
        ids[ids == MARKER[0]] = 9
    rows[5][0][1][np.flatnonzero(rows[5][0][0] == MARKER[0])[-1]] = True  # the base model predicts its first token
    own = {"tokenized_mds_train": write_rows(tmp_path / "d", rows), "lora_r": 2, "alora_invocation_string": INVOCATION}
    message = cli("train", *flags(settings | own), status=2)
    assert "Of the 6 documents" in message and "2 lack the adapter's marker, and 1 have targets before" in message
    assert "['<|im_start|>', '<|im_end|>']" in message and "--row 2" in message and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "stored", "message"),
    [
        ({"lora_alpha": 4}, None, "lora_alpha does nothing without lora_r"),
        ({"lora_r": 2, "lora_target_modules": ["q_proj", "v_prj"]}, None, "Did you mean 'v_proj'"),
        ({"lora_r": 2, "lora_target_modules": ["lm_head"]}, None, "LoRA on lm_head is not supported"),
        ({"lora_r": 2, "alora_invocation_string": "x", "lora_modules_to_save": "norm"}, None, "cannot have modules_to"),
        ({"lora_r": 7}, {}, "It goes on with its own"),
        ({}, {"use_dora": True}, "use_dora = True, which is not supported"),
        ({"lora_r": 2, "lora_dropout": 0.1, "torch_compile": True}, None, "torch_compile cannot"),
        ({}, {"bias": "all"}, "bias = all"),
        ({}, {"init_lora_weights": "pissa"}, "init_lora_weights = pissa"),
        ({}, {"peft_type": "IA3"}, "Only LORA"),
        ({}, {"r": 4}, "does not fit the model"),
    ],
)
def test_refused_by_name(cli, settings, model_dir, tmp_path, changes, stored, message):
    if stored is not None:
        settings["init_from_adapter"] = make_adapter(tmp_path / "adapter", model_dir)
        config = tmp_path / "adapter/adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | stored))
    assert message in cli("train", *flags(settings | changes), status=2)


def test_going_on_from_an_adapter_loses_nothing_unnoticed(cli, settings, tmp_path):
    rope, run = {"config_overrides": "rope_theta=5"}, tmp_path / "run"
    train(settings | rope | {"lora_r": 4})
    later = settings | {"output_dir": tmp_path / "later"}
    for change in ({"lora_alpha": 64}, {"lora_target_modules": "q_proj"}, {"lora_r": 8}):
        stage = later | {"init_from_checkpoint": run, "lora_r": 4} | change
        assert "an adapter with other settings" in cli("train", *flags(stage), status=2)
    cli("train", *flags(later | {"init_from_adapter": run, "max_steps": 1}))
    assert json.loads((tmp_path / "later/config.json").read_text())["rope_theta"] == 5
    cli("export", run, "--merge", "--output_dir", tmp_path / "merged")
    assert 'config overrides: {"rope_theta": 5}' in (tmp_path / "merged/README.md").read_text()


@pytest.mark.parametrize("begins_with", [[], ["--lora_target_modules", "all-linear"]])
def test_keys_that_are_also_values_get_no_adapter_unless_the_run_began_with_one(cli, settings, tmp_path, begins_with):
    model = make_family(tmp_path / "gemma", "gemma4_text")
    settings |= {"model_name_or_path": model, "lora_r": 2, "max_steps": 1, "dataloader_num_workers": 0}
    said = cli("train", *flags(settings), *begins_with)
    stage = {"output_dir": tmp_path / "stage", "init_from_checkpoint": tmp_path / "run"}
    cli("train", *flags(settings | stage))
    assert "finished" in cli("train", *flags(settings))
    assert ("--merge" in said) == bool(begins_with)
    for run in ("run", "stage"):
        served = plain.with_adapter(model, tmp_path / run, is_trainable=True)
        layers = {name.split(".")[2] for name in plain.trained(served) if "k_proj" in name}
        assert layers == ({"0", "1", "2"} if begins_with else {"0", "1"})
        assert len(plain.trained(served)) == len(adapter_of(tmp_path / run))
