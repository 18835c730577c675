"""Tiny quantized checkpoints in the published forms, and the same weights in fp32."""

import json
import shutil

import plain
import pytest
import torch
from families import make_family
from parity import Gradients, compare, small_tiles
from ranks import check_each
from safetensors.torch import load_file, save_file
from tiny import make_model, weights_of
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from finetune import Trainer, load_recipe

bnb, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")


LORA_ON_EXPERTS = {"lora_target_parameters": "experts.gate_up_proj experts.down_proj"}


def dequantized(source, folder):
    """Each of the layers' matrices but the routers, through bitsandbytes and back."""
    model = plain.stock_model(source)
    for name, weight in model.named_parameters():
        is_router = any(part in name for part in (".gate.", ".router.", "expert_gate"))
        if ".layers." in name and weight.ndim > 1 and not is_router and "conv1d" not in name and "bias" not in name:
            codes, state = bnb.functional.quantize_4bit(weight.data, blocksize=64, quant_type="nf4")
            weight.data = bnb.functional.dequantize_4bit(codes, state).view(weight.shape)
    model.save_pretrained(folder)
    return folder


def assert_equal_to_peft(cases):
    small_tiles()

    def check(each):
        (rows, settings), plain_base = each
        trainer = Trainer(load_recipe(**settings), [seen := Gradients()])
        trainer.train()
        assert any(name.endswith("_packed") for name, _ in trainer.model.named_parameters())
        if trainer.is_world_process_zero():
            trainer.recipe = trainer.recipe.model_copy(update={"model_name_or_path": str(plain_base)})
            compare(trainer, rows, seen, in_step=True)

    check_each(cases, check, describe=lambda each: each[0][1])


def _published(source, folder, settings, change):
    shutil.copytree(source, folder)
    stored = load_file(folder / "model.safetensors")
    save_file(
        {k: x for key, value in stored.items() for k, x in change(key, value).items()}, folder / "model.safetensors"
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def fp8(folder):
    """With tiles that do not divide the rows, and experts stored one by one."""
    source, values = make_family(folder / "source", "deepseek_v3"), {}

    def change(key, weight):
        values[key] = weight
        if "_proj" not in key:
            return {key: weight}
        scales = torch.rand(-(-len(weight) // 16), -(-weight.shape[1] // 8)) / 100 + 0.01
        spread = scales.repeat_interleave(16, 0).repeat_interleave(8, 1)[: len(weight), : weight.shape[1]]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        values[key] = codes.float() * spread
        return {key: codes, f"{key}_scale_inv": scales}

    _published(source, folder / "published", {"quant_method": "fp8", "weight_block_size": [16, 8]}, change)
    save_file(values, source / "model.safetensors", {"format": "pt"})
    return source


def mxfp4(folder):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source, values = make_family(folder / "source", "gpt_oss"), {}

    def change(key, weight):
        values[key] = weight
        if weight.ndim < 3:
            return {key: weight}
        scales = torch.randint(120, 123, (len(weight), weight.shape[2], weight.shape[1] // 32), dtype=torch.uint8)
        blocks = torch.randint(0, 256, (*scales.shape, 16), dtype=torch.uint8)
        values[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{key}_blocks": blocks, f"{key}_scales": scales}

    _published(source, folder / "published", {"quant_method": "mxfp4"}, change)
    save_file(values, source / "model.safetensors", {"format": "pt"})
    return source


def four_bits(folder, **settings):
    source = make_model(folder / "source")
    config = BitsAndBytesConfig(load_in_4bit=True, **settings)
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=config)
    shutil.copytree(source, folder / "published")
    model.save_pretrained(folder / "published")
    stored = weights_of(source)
    for name, weight in model.named_parameters():
        if hasattr(weight, "quant_state"):
            stored[name] = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
    save_file(stored, source / "model.safetensors", {"format": "pt"})
    return source


PUBLISHED = {
    "fp8": fp8,
    "mxfp4": mxfp4,
    "nf4": lambda folder: four_bits(folder, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
    "fp4": four_bits,
}
