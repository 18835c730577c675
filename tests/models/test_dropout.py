"""A LoRA's dropout, and adapters on some layers only, against PEFT."""

import json

import numpy as np
import plain
import pytest
import torch
from callbacks import KillAt
from families import make_family
from parity import assert_parity, case, small_tiles
from ranks import Ranks, train, train_with
from tiny import (
    awkward_rows,
    book_rows,
    flags,
    make_adapter,
    make_model,
    metrics_of,
    tree_rows,
    with_markers,
)

from finetune import Learner
from finetune.engine.layers import driver
from finetune.models.dropout import KeyedDropout

DROPOUT = {"lora_r": 3, "lora_dropout": 0.3, "fsdp": "full_shard"}


@pytest.mark.parity
def test_dropout_and_chosen_layers_equal_peft_on_any_layout(tmp_path, model_dir):
    deep = make_model(tmp_path / "deep", num_hidden_layers=4)
    trees = tree_rows(1, 12)
    top = {"layers_to_transform": "2-3"}
    variants = [
        (model_dir, book_rows(), {"memory_level": "none"}),
        (model_dir, trees, {"seq_parallel_size": 2, "memory_level": "lean", "chunk_tokens": 40}),
        (model_dir, awkward_rows(0), {"tensor_parallel_size": 2, "memory_level": "light"}),
        (model_dir, with_markers(trees), {"alora_invocation_string": "<|im_start|><|im_end|>", "bf16": True}),
        (make_family(tmp_path / "gemma", "gemma3_text"), trees, {"memory_level": "sparse"}),
        (make_family(tmp_path / "hybrid", "qwen3_5_text"), trees, {"seq_parallel_size": 2}),
        (make_family(tmp_path / "latent", "deepseek_v3"), trees, {"memory_level": "offload"}),
        (deep, trees, top | {"memory_level": "sparse", "chunk_tokens": 40}),
        (deep, book_rows(), top | {"lora_dropout": 0, "seq_parallel_size": 2, "memory_level": "offload"}),
    ]
    cases = [case(tmp_path, model, rows, **DROPOUT | own, max_steps=2) for model, rows, own in variants]
    # Adam's first step magnifies rounding in a LoRA's B, and A's next gradient is proportional to B. So both loops
    # must take their gradients at the same weights.
    assert_parity(2, cases, small_tiles, in_step=True)


def test_values_are_dropped_at_the_rate_and_independently():
    def kept(name, draw):
        dropout = KeyedDropout(name, 0.25, 256)
        dropout.keys = torch.from_numpy(plain.token_keys(np.zeros(2000, int)))
        dropout.draw = draw
        output = dropout(torch.ones(2000, 256))
        assert output.mean().item() == pytest.approx(1, abs=0.005)
        return (output > 0).float()

    first = kept("q_proj", "42 0")
    assert first.mean().item() == pytest.approx(0.75, abs=0.005) and (first.mean(0) - 0.75).abs().max() < 0.05
    for other in (kept("q_proj", "42 1"), kept("k_proj", "42 0"), first.roll(1, 0)):
        assert (first * other).mean().item() == pytest.approx(0.75**2, abs=0.005)


def test_a_run_with_dropout_resumes_exactly_and_validates_without_it(cli, settings, tmp_path):
    settings |= DROPOUT | {"save_steps": 1, "tokenized_mds_validation": settings["tokenized_mds_train"]}
    train(settings | {"output_dir": tmp_path / "unbroken"})
    train_with(settings, KillAt(2), ok=False)
    assert "lora_dropout" in cli("train", *flags(settings | {"lora_dropout": 0.1}), status=2)
    train(settings)
    assert metrics_of(tmp_path / "run") == metrics_of(tmp_path / "unbroken")
    served = plain.with_adapter(settings["model_name_or_path"], tmp_path / "run").eval()
    assert served.peft_config["default"].lora_dropout == 0.3
    with torch.no_grad():
        losses = [plain.row_loss(served, row) for row in book_rows()]
    wanted = sum(total for total, _ in losses) / sum(count for _, count in losses)
    assert metrics_of(tmp_path / "run")[-1]["eval_loss"] == pytest.approx(wanted.item(), rel=1e-5)


def test_a_loss_of_one_s_own_gets_a_stored_adapter_s_dropout_only_if_it_is_asked_for(tmp_path, model_dir):
    adapter = make_adapter(tmp_path, model_dir, lora_dropout=0.5)
    examples = [{"input_ids": list(range(10, 40))}]
    for settings in ({}, {"lora_r": 3, "lora_dropout": 0.5}):
        learner = Learner(adapter, **settings)
        without_dropout = learner.forward(examples)[0].sum().item()
        found = learner.forward_backward(examples, lambda log_probs: log_probs[0].sum())
        assert (found == pytest.approx(without_dropout, rel=1e-6)) == (not settings)


def _backward_stops(model):
    calls = []
    backward = driver._Mix.backward
    driver._Mix.backward = staticmethod(lambda *arguments: calls.append(1) or backward(*arguments))
    learner = Learner(str(model), lora_r=2, layers_to_transform=[3], memory_level="none")
    learner.forward_backward([{"input_ids": list(range(10, 40))}])
    assert len(calls) == 1


def test_no_backward_runs_below_the_lowest_adapted_layer_and_the_plan_knows(cli, tmp_path):
    deep = make_model(tmp_path / "deep", num_hidden_layers=4)
    Ranks(1, _backward_stops, deep).wait()
    words = "plan", "--model", deep, "--lora_r", 2, "--max_length", 4000, "--rows", 8, "--json"
    every, top = (json.loads(cli(*words, *more))["flops_needed"] for more in ([], ["--layers_to_transform", 3]))
    assert 2.3 < every / top < 3
    assert "has only 4 layers" in cli(*words[:-1], "--layers_to_transform", 4, status=2)
