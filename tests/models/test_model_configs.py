"""Reading a model's config, with overrides and refusals."""

import json

import plain
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import flags, make_model

from finetune import UserError
from finetune.engine.layers.pointwise import rotation
from finetune.models.build import allocate, empty_model
from finetune.models.config import read_spec

pytestmark = pytest.mark.core

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
CPU = torch.device("cpu")


FAR_OUT = torch.arange(99_990, 100_010)


def phases(model):
    """As training computes them, in the stock module's layout."""
    cos, sin = rotation(model.model.rotary_emb, FAR_OUT)
    return [cos.transpose(0, 1), torch.cat([sin.chunk(2, -1)[1]] * 2, -1).transpose(0, 1)]


def ours(folder, overrides):
    model = empty_model(read_spec(folder, overrides))
    allocate(model, CPU, CPU)
    return model


@pytest.mark.parametrize("rope", [{"rope_theta": 5e5}, {"rope_scaling": LLAMA3}, {"rope_scaling": YARN}])
def test_rope_equals_a_plain_load_far_out_and_overrides_count(tmp_path, model_dir, rope):
    folder = make_model(tmp_path, **json.loads(json.dumps(rope)))
    wanted = list(plain.stock_model(folder).model.rotary_emb(torch.zeros(1), FAR_OUT[None]))
    torch.testing.assert_close(phases(ours(folder, {})), wanted, rtol=0, atol=0)
    torch.testing.assert_close(phases(ours(model_dir, rope)), wanted, rtol=0, atol=0)
    assert not torch.allclose(phases(ours(model_dir, {}))[0], wanted[0], atol=0.1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"attention_dropout": 0.1}, "dropout.*attention_dropout=0"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' rope scaling is refused"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope' rope scaling is refused"),
        ({"attn_logit_softcapping": 30}, "softcapping"),
        ({"model_type": "mixtral", "output_router_logits": True}, "balancing loss.*output_router_logits=false"),
        ({"model_type": "cohere"}, "llama, mistral, qwen2, qwen3.*--allow_untested_model true"),
        (
            {"model_type": "llama9", "transformers_version": "9.1.0"},
            "has no model of the type 'llama9'.*transformers>=9.1.0",
        ),
        ({"rope_scaling": {"factor": 2}}, "needs a rope_type"),
        ({"rope_scaling": {**YARN, "beta_fats": 2}}, "beta_fast"),
        ({"rope_thetta": 1}, "Did you mean 'rope_theta'"),
    ],
)
def test_refused_by_name(model_dir, overrides, message):
    with pytest.raises(UserError, match=message):
        read_spec(model_dir, overrides)


def test_weights_that_do_not_suit_the_config(cli, settings, tmp_path):
    folder = make_model(tmp_path / "model")
    argv = ["train", *flags(settings | {"model_name_or_path": folder})]
    assert "has no place" in cli(*argv, "--config_overrides", "num_hidden_layers=2", status=2)
    assert "lm_head.weight" in cli(*argv, "--config_overrides", "tie_word_embeddings=true", status=2)
    assert "is a llama" in cli(*argv, "--model_family", "qwen2", status=2)
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors")
    assert "model.norm.weight" in cli(*argv, status=2)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickles" in cli(*argv, status=2)
    assert not (tmp_path / "run").exists()
