"""The two layouts of a layer's experts, against the stock modules."""

import numpy as np
import plain
import pytest
import torch
from families import INSTALLED, make_family
from parity import assert_parity, case, small_tiles
from tiny import tree_rows

from finetune.engine.layers import experts
from finetune.engine.layers.experts import BUCKETS, bucket_sizes, through_experts

FUSED = [kind for kind in ("qwen3_moe", "gpt_oss", "gemma4_text", "deepseek_v3") if kind in INSTALLED]


@pytest.mark.parametrize("count", [1, 5, 128, 512])
@pytest.mark.parametrize("skew", [0, 1, 2])
def test_buckets_are_few_and_pad_little(count, skew):
    shares = np.arange(1.0, count + 1) ** -skew
    counts = np.sort(np.random.default_rng(0).multinomial(2**18, shares / shares.sum()))[::-1]
    counts = counts[counts > 0]
    sizes = bucket_sizes(counts)
    firsts = counts[np.cumsum([0, *sizes[:-1]])]
    assert sum(sizes) == len(counts) and len(sizes) <= BUCKETS
    assert (firsts * sizes).sum() <= (1.4 if skew else 1.1) * counts.sum()


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("kind", FUSED)
def test_both_layouts_equal_the_stock_loop_over_experts(tmp_path, monkeypatch, kind, padded):
    monkeypatch.setattr(experts, "needs_padding", lambda _: padded)
    monkeypatch.setattr(experts, "BUCKETS", 2)
    model = plain.stock_model(make_family(tmp_path, kind))
    module = next(module for name, module in model.named_modules() if name.endswith(".experts"))
    module.config._experts_implementation = "eager"
    torch.manual_seed(0)
    chosen = torch.tensor([8.0, 0, 4, 2, 1]).expand(50, -1).multinomial(2)  # The second expert is idle.
    x = torch.randn(50, 32, requires_grad=True)
    weights = torch.rand(50, 2, requires_grad=True)

    def results(function):
        output = function(x, chosen, weights)
        return output, torch.autograd.grad(output.square().sum(), [x, weights, *module.parameters()])

    found = results(lambda *inputs: through_experts(module, *inputs))
    torch.testing.assert_close(found, results(module), rtol=1e-4, atol=1e-5)


def pad_experts():
    small_tiles()
    experts.pads_experts = lambda generation, dtype: True
    experts.BUCKETS = 2


@pytest.mark.parity
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_padded_experts_equal_the_plain_loop(tmp_path, ranks):
    adapter = {"lora_r": 2, "lora_target_parameters": "experts.gate_up_proj experts.down_proj"}
    qwen = make_family(tmp_path / "qwen", "qwen3_moe", num_experts=6)
    gpt_oss = make_family(tmp_path / "gpt_oss", "gpt_oss", num_local_experts=6)
    variants = [(qwen, {}), (gpt_oss, adapter), (gpt_oss, {"expert_parallel_size": ranks})]
    usual = {"max_steps": 1, "fsdp": "full_shard", "memory_level": "lean"}
    assert_parity(
        ranks, [case(tmp_path, model, tree_rows(1, 6), **usual, **own) for model, own in variants], pad_experts
    )
