"""The check that admits a family with no tests: a shrunken copy must get the stock model's gradient on our path."""

import copy
import math
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from finetune.attention.kernels.cpu import CpuFlash
from finetune.attention.kernels.delta import TorchDelta
from finetune.batching.step import Planner
from finetune.config.layout import Layout
from finetune.console import log
from finetune.errors import UserError, first_line
from finetune.model.config import ModelSpec
from finetune.model.decoder import Decoder, Inputs
from finetune.model.recompute import MemoryPlan
from finetune.objectives.sft import Objective
from finetune.parallel.mixing import BatchMixers, Mixing

TOLERANCE = 1e-3
_CPU = torch.device("cpu")
# Sizes, and lengths beyond which a family behaves otherwise. Each is lowered to this where the config has it.
_SHRUNKEN = {
    "vocab_size": 256, "hidden_size": 64, "head_dim": 16, "rotary_dim": 8, "intermediate_size": 96, "ffn_dim": 96,
    "n_inner": 96, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "shared_intermediate_size": 32,
    "word_embed_proj_dim": 64, "num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "sliding_window": 24,
    "floor_scale": 16, "attention_chunk_size": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_key_head_dim": 8, "linear_value_head_dim": 8, "num_hidden_layers": 6, "max_position_embeddings": 2**17,
}  # fmt: skip


def _shrunken(spec: ModelSpec) -> Any:
    config = spec.config()
    own, layers = config.to_dict(), config.num_hidden_layers
    grouped = (getattr(config, "num_key_value_heads", None) or config.num_attention_heads) < config.num_attention_heads
    sizes = {key: min(x, getattr(config, key)) for key, x in _SHRUNKEN.items() if getattr(config, key, None)}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2 if grouped else 4, "hidden_size": 64, "head_dim": 16}
    changes = {config.attribute_map.get(key, key): size for key, size in sizes.items()}
    changes |= {
        key: x[: sizes["num_hidden_layers"]] for key, x in own.items() if isinstance(x, list) and len(x) == layers
    }
    changes |= {key: 0 for key, value in own.items() if key.endswith("token_id") and value}
    return type(config)(**own | {key: value for key, value in changes.items() if key in own})


def _documents(vocabulary: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Two that branch off a trunk, one that branches off the first, and one apart."""
    random = np.random.default_rng(0)
    trunk, first, second, twig, apart = (random.integers(1, vocabulary, n) for n in (80, 90, 20, 25, 40))
    documents = np.r_[trunk, first], np.r_[trunk, second], np.r_[trunk, first[:70], twig], apart
    return [(ids, np.arange(len(ids)) % 3 == 1) for ids in documents]


def _both_ways(spec: ModelSpec, training: bool) -> tuple[Any, Any, float]:
    """The two copies with their gradients, and the relative difference of their losses."""
    config = _shrunken(spec)
    stock = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager").train(training)
    for parameter in stock.parameters():  # ones and zeros would hide mistakes
        parameter.data += 0.05 * torch.randn_like(parameter)
    ours, documents = copy.deepcopy(stock), _documents(config.vocab_size)
    targets, wanted = sum(int(mask.sum()) for _, mask in documents), torch.zeros(())
    for ids, mask in documents:
        tokens, chosen = torch.from_numpy(ids), torch.from_numpy(mask[1:])
        logits = stock(input_ids=tokens[None], use_cache=False).logits[0, :-1]
        wanted = (
            wanted + torch.nn.functional.cross_entropy(logits[chosen], tokens[1:][chosen], reduction="sum") / targets
        )
    wanted.backward()

    (batch,) = Planner(Layout(1, 1, 1, 1, 1), 1024, True, 0).plan([documents], True, 0).micro_batches
    decoder = Decoder(ours, MemoryPlan(("lean",) * config.num_hidden_layers, 50, 50), compiled=False)
    mixing = Mixing(
        _CPU, CpuFlash(), TorchDelta() if "linear_attention" in getattr(config, "layer_types", ()) else None
    )
    found = decoder.forward(Inputs(batch, BatchMixers(mixing, batch), _CPU), Objective())
    found.backward()
    return stock, ours, abs(found.item() / wanted.item() - 1)


def compare_with_stock(spec: ModelSpec, training: bool = True) -> None:
    refused = f"The untested model type '{spec.values['model_type']}' is refused:"
    try:
        with torch.random.fork_rng([]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            stock, ours, loss_error = _both_ways(spec, training)
    except UserError:
        raise
    except Exception as error:  # a family may raise anything
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise UserError(
            f"{refused} a shrunken copy of it does not run here ({cause}). Choose another model."
        ) from error
    if buffers := stock.state_dict().keys() & dict(stock.named_buffers()):
        raise UserError(
            f"{refused} it stores {min(buffers)}, which is no parameter and would be lost. Choose another model."
        )
    errors, squares = {}, 0.0
    for (name, wanted), found in zip(stock.named_parameters(), ours.parameters(), strict=True):
        right, own = (torch.zeros_like(p) if p.grad is None else p.grad for p in (wanted, found))
        errors[name], squares = float(torch.dist(right, own)), squares + float(right.square().sum())
    distance = math.hypot(*errors.values()) / math.sqrt(squares)
    if not distance < TOLERANCE:
        side = "Its loss differs too, so tokens meet or are numbered in a way that packing does not keep"
        side = side if loss_error > 1e-5 else "Its loss agrees, so the cause lies in backward"
        raise UserError(
            f"{refused} on a packed, branching batch, a shrunken copy's gradient differs from the stock model's by "
            f"{distance:.1e}, most in {max(errors, key=errors.__getitem__)}. {side}. Choose another model."
        )
    log.info(f"The model type is untested. A shrunken copy's gradient is within {distance:.0e} of the stock model's.")
