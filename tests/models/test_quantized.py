"""Bases in 4 bits, and checkpoints that are published quantized. bitsandbytes and transformers are the oracles."""

import json

import numpy as np
import plain
import pytest
import torch
from families import make_family
from parity import LEVELS, case
from quantized_models import (
    LORA_ON_EXPERTS,
    PUBLISHED,
    _published,
    assert_equal_to_peft,
    dequantized,
    peft,
)
from ranks import Ranks
from tiny import book_rows, flags, make_model, tree_rows, with_markers
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from finetune import Learner, Trainer, UserError, load_recipe
from finetune.models.config import read_spec
from finetune.models.opening import open_model
from finetune.models.shards import local

IDS = torch.tensor([np.random.default_rng(0).integers(3, 300, 40).tolist()])


@pytest.mark.parity
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_step_equals_peft_on_the_dequantized_weights(tmp_path, ranks):
    cases = []
    variants = [
        ("llama", {}),
        ("qwen3_5_moe_text", LORA_ON_EXPERTS),
        ("gpt_oss", LORA_ON_EXPERTS),
        ("deepseek_v3", {"chunk_tokens": 90}),
    ]
    for number, (kind, own) in enumerate(variants[ranks - 1 :: 2] + variants[:1]):
        model, rows = make_family(tmp_path / f"{kind}-{number}", kind), tree_rows(number, 6)
        own = own | {"memory_level": LEVELS[(3 * ranks + number) % 5], "fsdp": "full_shard", "seq_parallel_size": ranks}
        if number == 2:
            rows, own["alora_invocation_string"] = with_markers(rows), "<|im_start|><|im_end|>"
        settings = case(tmp_path, model, rows, lora_r=2, load_in_4bit=True, max_steps=2, **own)
        cases.append((settings, dequantized(model, tmp_path / f"plain-{number}")))
    in_bf16 = case(tmp_path, model, book_rows(), lora_r=2, load_in_4bit=True, max_steps=1, fsdp="full_shard", bf16=True)
    cases.append((in_bf16, cases[-1][1]))
    Ranks(ranks, assert_equal_to_peft, cases).wait()


def test_a_base_takes_under_three_tenths_and_one_layer_is_unpacked_at_a_time(tmp_path):
    model = make_model(tmp_path, "qwen3_moe", hidden_size=64, num_experts=4, num_experts_per_tok=2)
    learner, filled = Learner(model, lora_r=2, load_in_4bit=True, bf16=True, memory_level="none"), []
    stock, layers = dict(plain.stock_model(model).named_parameters()), learner._engine.decoder.layers
    packed = {name: local(p).nbytes for name, p in learner.model.named_parameters() if name.endswith("_packed")}
    names = [name.removesuffix("_packed").replace(".base_layer", "") for name in packed]
    assert {name.split(".")[-1] for name in names} == {"weight", "gate_up_proj", "down_proj"}
    assert not any(word in name for name in names for word in ("embed", "lm_head", "norm", "mlp.gate."))
    assert {p.dtype for name, p in learner.model.named_parameters() if name in packed} == {torch.uint8}
    assert sum(packed.values()) <= 0.3 * sum(2 * stock[name].numel() for name in names)
    for layer in layers:
        layer.split.module.self_attn.o_proj.lora_B.default.register_full_backward_hook(
            lambda *_: filled.append([any(w.values.untyped_storage().size() for w in x.packed.weights) for x in layers])
        )
    learner.forward_backward([{"input_ids": IDS[0]}])
    assert filled == np.eye(3, dtype=bool)[::-1].tolist() and not any(layer.packed.is_filled for layer in layers)


def test_what_is_served_is_what_was_trained(cli, settings, tmp_path):
    settings |= {"lora_r": 2, "load_in_4bit": True, "learning_rate": 1e-2, "save_steps": 2}
    trainer, run = Trainer(load_recipe(**settings)), tmp_path / "run"
    trainer.train()
    with torch.no_grad():
        wanted = trainer.model(IDS).logits
    four = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = AutoModelForCausalLM.from_pretrained(settings["model_name_or_path"], quantization_config=four)
    cli("export", run, "--merge", "--output_dir", tmp_path / "merged")
    cli("export", run / "checkpoint-3", "--output_dir", tmp_path / "again")
    for served in (
        peft.AutoPeftModelForCausalLM.from_pretrained(run),
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "again"),
        peft.PeftModel.from_pretrained(theirs, run).train(),
        plain.stock_model(tmp_path / "merged"),
        *(open_model(str(x)).load(torch.device("cpu"), torch.float32) for x in (run, run / "checkpoint-3")),
    ):
        torch.testing.assert_close(served(IDS).logits, wanted, rtol=1e-4, atol=1e-4)
    assert (plain.with_adapter(settings["model_name_or_path"], run)(IDS).logits - wanted).abs().max() > 0.05
    assert json.loads((run / "base_model.json").read_text())["quantization"]["type"] == "nf4"
    (found,) = Learner(settings["model_name_or_path"], init_from_adapter=run).forward([{"input_ids": IDS[0]}])
    torch.testing.assert_close(found, wanted[0, :-1].log_softmax(-1).gather(1, IDS[0, 1:, None])[:, 0])
    assert "load_in_4bit: was True" in cli("train", *flags(settings | {"load_in_4bit": False}), status=2)


@pytest.mark.parity
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_published_checkpoints_load_as_they_are(cli, tmp_path, ranks):
    cases = []
    for name, make in PUBLISHED.items():
        source, published = make(tmp_path / name), tmp_path / name / "published"
        read = open_model(published).weights.base.read
        for key, wanted in plain.stock_model(source).named_parameters():
            torch.testing.assert_close(read(key, slice(1, 4)), wanted[1:4], rtol=1e-6, atol=0)
        own = {"lora_r": 2, "fsdp": "full_shard", "max_steps": 1, "load_in_4bit": name == "mxfp4"}
        cases.append((case(tmp_path, published, book_rows(1, 4, 80), **own), source))
    Ranks(ranks, assert_equal_to_peft, cases).wait()
    for (_, settings), source in cases[:2]:  # all weights train from the dequantized ones, and are stored plainly
        whole = {key: x for key, x in settings.items() if key not in ("lora_r", "load_in_4bit")}
        cli("train", *flags(whole | {"output_dir": source.parent / "whole", "learning_rate": 0}))
        assert "quantization_config" not in json.loads((source.parent / "whole/config.json").read_text())
        torch.testing.assert_close(*(plain.stock_model(x)(IDS).logits for x in (source.parent / "whole", source)))
    assert "would round it again" in cli("train", *flags(cases[0][0][1] | {"load_in_4bit": True}), status=2)


def test_other_quantizations_and_settings_get_their_reason(model_dir, tmp_path):
    _published(model_dir, tmp_path / "awq", {"quant_method": "awq"}, lambda key, weight: {key: weight})
    with pytest.raises(UserError, match="quantized by awq, and only block FP8"):
        read_spec(tmp_path / "awq")
    assert load_recipe(lora_r=2, lora_dropout=0) == load_recipe(lora_r=2)
    for settings, message in [
        ({"load_in_4bit": True}, "needs an adapter"),
        ({"lora_dropout": 0.05}, "lora_dropout does nothing without lora_r"),
        ({"bnb_4bit_quant_type": "nf4"}, "one way to quantize"),
        ({"sequence_len": 4096}, "Nothing is truncated"),
    ]:
        with pytest.raises(UserError, match=message):
            load_recipe(**settings)
    with pytest.raises(UserError, match="no fused experts of that name"):
        Learner(model_dir, lora_r=2, lora_target_parameters="down_proj")
