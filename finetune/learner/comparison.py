"""Compares this package's computation with the stock model's, on a shrunken copy of a model with random weights.

A family that has no tests must pass the comparison before it is trained or evaluated. `finetune doctor` uses the same
comparison to try the real devices.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from finetune.batching.step import Planner
from finetune.config.layout import Layout
from finetune.engine.attention.kernels.cpu import CpuFlash
from finetune.engine.attention.kernels.delta import TorchDelta
from finetune.engine.attention.mixer import Softmax
from finetune.engine.decoder import Decoder, DeviceChunk
from finetune.engine.parallel.backend import Backend, LayerKernel, MixerFactory
from finetune.engine.recompute import MemoryPlan
from finetune.learner.objectives.base import Objective
from finetune.models.build import stored_buffers
from finetune.models.config import ModelSpec
from finetune.models.shards import local, shard_of
from finetune.support.console import log
from finetune.support.errors import UserError, first_line

# These are sizes, and lengths beyond which a family behaves differently. A config's value is lowered to the one here.
_SHRUNKEN = {
    "vocab_size": 256, "hidden_size": 64, "head_dim": 16, "rotary_dim": 8, "intermediate_size": 96, "ffn_dim": 96,
    "n_inner": 96, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "shared_intermediate_size": 32,
    "word_embed_proj_dim": 64, "num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "sliding_window": 24,
    "floor_scale": 16, "attention_chunk_size": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_key_head_dim": 8, "linear_value_head_dim": 8, "num_hidden_layers": 6, "max_position_embeddings": 2**17,
    "n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 24,
    "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "qk_head_dim": 16, "v_head_dim": 8,
}  # fmt: skip
_GRADIENT_TOLERANCE = 1e-3  # Both tolerances are relative.
_LOSS_TOLERANCE = 1e-5


def _shrunken_sizes(config: Any) -> dict[str, int]:
    key_value_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    has_grouped_queries = key_value_heads < config.num_attention_heads
    sizes = {key: min(limit, getattr(config, key)) for key, limit in _SHRUNKEN.items() if getattr(config, key, None)}
    sizes["num_attention_heads"] = 4
    sizes["num_key_value_heads"] = 2 if has_grouped_queries else 4
    sizes["hidden_size"] = 64
    # In a family that has `qk_rope_head_dim`, `head_dim` is only the part of a head that rotates.
    sizes["head_dim"] = sizes.get("qk_rope_head_dim", 16)
    return sizes


def shrunken(spec: ModelSpec) -> Any:
    """Return a config of the model's family that is small enough to run on a CPU in a moment."""
    config = spec.config()
    values = config.to_dict()
    layers = config.num_hidden_layers
    sizes = _shrunken_sizes(config)
    changes: dict[str, Any] = {config.attribute_map.get(key, key): size for key, size in sizes.items()}
    for key, value in values.items():
        has_entry_per_layer = isinstance(value, list) and len(value) == layers
        if has_entry_per_layer:
            changes[key] = value[: sizes["num_hidden_layers"]]
        if key.endswith("token_id") and value:  # The id may lie beyond the shrunken vocabulary.
            changes[key] = 0
    known_changes = {key: value for key, value in changes.items() if key in values}
    return type(config)(**(values | known_changes))


def refusal(spec: ModelSpec, reason: str) -> UserError:
    """Return the error that refuses an untested family."""
    kind = spec.values["model_type"]
    return UserError(f"The untested model type '{kind}' is refused: {reason}. Choose another model.")


def _branching_documents(vocabulary: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the ids and the target mask of four documents. Three form a prefix tree, and the last shares nothing."""
    random = np.random.default_rng(0)
    trunk, first, second, twig, apart = (random.integers(1, vocabulary, length) for length in (80, 90, 20, 25, 40))
    documents = [np.r_[trunk, first], np.r_[trunk, second], np.r_[trunk, first[:70], twig], apart]
    return [(ids, np.arange(len(ids)) % 3 == 1) for ids in documents]


class Comparison:
    """A shrunken stock model and some documents that branch. The stock model runs each document alone."""

    def __init__(self, spec: ModelSpec, training: bool) -> None:
        self.spec = spec
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            self.stock = self._build(attn_implementation="eager").train(training)
            # Ones and zeros would hide mistakes.
            for parameter in (*self.stock.parameters(), *stored_buffers(self.stock).values()):
                parameter.data += 0.05 * torch.randn_like(parameter)
        if getattr(self.stock.get_output_embeddings(), "bias", None) is not None:
            raise refusal(spec, "its head has a bias, which the chunked loss does not add")
        self.documents = _branching_documents(self.stock.config.vocab_size)

    def _build(self, **options: Any) -> Any:
        """Build a model with a new config, since a model keeps its choice of attention in its config."""
        return AutoModelForCausalLM.from_config(shrunken(self.spec), dtype=torch.float32, **options)

    def copy(self) -> Any:
        """Return a second model with the same weights, for this package's code to run."""
        with torch.random.fork_rng([]):
            ours = self._build().train(self.stock.training)
        ours.load_state_dict(self.stock.state_dict())
        return ours

    def losses(self, ids: np.ndarray, mask: np.ndarray) -> torch.Tensor:
        """Return the stock model's cross-entropy at each target of one document, with the shape (targets,)."""
        tokens = torch.from_numpy(ids)
        is_target = torch.from_numpy(mask[1:])
        logits = self.stock(input_ids=tokens[None], use_cache=False).logits[0, :-1]
        return torch.nn.functional.cross_entropy(logits[is_target], tokens[1:][is_target], reduction="none")

    @torch.enable_grad()
    def mean_loss(self) -> float:
        """Return the stock model's mean loss over all documents, and give that model the gradient of the loss."""
        loss = torch.cat([self.losses(ids, mask) for ids, mask in self.documents]).mean()
        loss.backward()
        return loss.item()

    def gradient_error(self, ours: Any, add_up: Callable[[list[float]], Sequence[float]] = list) -> tuple[float, str]:
        """Compare the gradient of `ours` with the one that `mean_loss` gave the stock model.

        Returns the relative distance, and the name of the parameter that differs most. If `ours` is sharded, `add_up`
        must sum a list of numbers over the ranks.
        """
        squared_errors = {}
        squared_norm = 0.0
        for (name, stock_parameter), parameter in zip(self.stock.named_parameters(), ours.parameters(), strict=True):
            shard = shard_of(parameter)
            expected = _gradient_of(stock_parameter)[shard.spans]
            actual = local(_gradient_of(parameter)).cpu()
            squared_errors[name] = float(torch.dist(expected, actual)) ** 2 / shard.replicas
            squared_norm += float(expected.square().sum()) / shard.replicas
        total_error, total_norm = add_up([sum(squared_errors.values()), squared_norm])
        worst = max(squared_errors, key=squared_errors.__getitem__)
        return math.sqrt(total_error / total_norm), worst


def _gradient_of(parameter: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


@contextlib.contextmanager
def comparing(spec: ModelSpec, training: bool) -> Iterator[Comparison]:
    """Yield a `Comparison`, and refuse the model if anything fails within the block."""
    try:
        yield Comparison(spec, training)
    except UserError:
        raise
    except Exception as error:  # A family's code may raise anything.
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise refusal(spec, f"a shrunken copy of it does not run here ({cause})") from error


def _run_packed(model: Any, documents: list[tuple[np.ndarray, np.ndarray]]) -> torch.Tensor:
    """Run the documents forward and backward as one packed micro-batch on the CPU, and return the loss."""
    cpu = torch.device("cpu")
    planner = Planner(Layout(1, 1, 1, 1, 1), max_tokens=1024, share_prefixes=True, pair_cost=0)
    (batch,) = planner.plan([documents], True, 0).micro_batches
    chunk = batch.chunks[0]
    memory = MemoryPlan(("lean",) * model.config.num_hidden_layers, 50, 50)
    decoder = Decoder(model, memory, False, {})
    kernels: dict[Any, LayerKernel] = {}
    for layer in decoder.layers:
        mixing = layer.split.mixes
        kernels[mixing.kind] = LayerKernel(CpuFlash() if isinstance(mixing, Softmax) else TorchDelta())
    mixers = MixerFactory(Backend(cpu, kernels), chunk).for_layer
    loss = decoder.forward(DeviceChunk(chunk, (), mixers, cpu), Objective())
    loss.backward()
    return loss


def check_training(spec: ModelSpec, training: bool = True) -> None:
    """Refuse a model whose gradient on a packed batch differs from the stock model's.

    The check runs on the CPU and without FSDP, so that it can come before the ranks meet.
    """
    with comparing(spec, training) as comparison, torch.enable_grad():
        ours = comparison.copy()
        stock_loss = comparison.mean_loss()
        our_loss = _run_packed(ours, comparison.documents)
    distance, worst = comparison.gradient_error(ours)
    if not distance < _GRADIENT_TOLERANCE:  # Written so, the test also refuses a NaN.
        if abs(our_loss.item() / stock_loss - 1) > _LOSS_TOLERANCE:
            hint = "Its loss differs too, so tokens meet or are numbered in a way that packing does not keep"
        else:
            hint = "Its loss agrees, so the cause lies in backward"
        raise refusal(
            spec,
            f"on a packed, branching batch, a shrunken copy's gradient differs from the stock model's by "
            f"{distance:.1e}, most in {worst}. {hint}",
        )
    log.info(f"The model type is untested. A shrunken copy's gradient is within {distance:.0e} of the stock model's.")
