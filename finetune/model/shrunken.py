"""A shrunken copy of a model with random weights, on which a family with no tests is compared with the stock model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from finetune.errors import UserError, first_line
from finetune.model.config import ModelSpec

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


def refusal(spec: ModelSpec, reason: str) -> UserError:
    kind = spec.values["model_type"]
    return UserError(f"The untested model type '{kind}' is refused: {reason}. Choose another model.")


def _copies(spec: ModelSpec) -> tuple[Any, Any]:
    stock = AutoModelForCausalLM.from_config(_shrunken(spec), dtype=torch.float32, attn_implementation="eager")
    if getattr(stock.get_output_embeddings(), "bias", None) is not None:
        raise refusal(spec, "its head has a bias, which the chunked loss does not add")
    for parameter in stock.parameters():  # ones and zeros would hide mistakes
        parameter.data += 0.05 * torch.randn_like(parameter)
    # With a config of its own, since a model keeps its choice of attention there.
    ours = AutoModelForCausalLM.from_config(_shrunken(spec), dtype=torch.float32)
    ours.load_state_dict(stock.state_dict())
    return stock, ours


@contextlib.contextmanager
def shrunken_pair(spec: ModelSpec, training: bool) -> Iterator[tuple[Any, Any]]:
    """Two equal copies: one to run as it is, and one for our path. If either fails, the model is refused."""
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            stock, ours = _copies(spec)
            yield stock.train(training), ours.train(training)
    except UserError:
        raise
    except Exception as error:  # a family may raise anything
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise refusal(spec, f"a shrunken copy of it does not run here ({cause})") from error


def branching_documents(vocabulary: int) -> list[np.ndarray]:
    """Two that branch off a trunk, one that branches off the first, and one apart."""
    random = np.random.default_rng(0)
    trunk, first, second, twig, apart = (random.integers(1, vocabulary, n) for n in (80, 90, 20, 25, 40))
    return [np.r_[trunk, first], np.r_[trunk, second], np.r_[trunk, first[:70], twig], apart]


def stock_losses(stock: Any, ids: np.ndarray, mask: np.ndarray) -> torch.Tensor:
    """Of each target of one document, by the model's own forward."""
    tokens, chosen = torch.from_numpy(ids), torch.from_numpy(mask[1:])
    logits = stock(input_ids=tokens[None], use_cache=False).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits[chosen], tokens[1:][chosen], reduction="none")
