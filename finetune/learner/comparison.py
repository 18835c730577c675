"""A shrunken copy of a model with random weights, on which any path of ours is compared with the stock model.

That admits a family with no tests to training or to `eval`, and is the doctor's trial of the real devices.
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

# Sizes, and lengths beyond which a family behaves otherwise. Each is lowered to this where the config has it.
_SHRUNKEN = {
    "vocab_size": 256, "hidden_size": 64, "head_dim": 16, "rotary_dim": 8, "intermediate_size": 96, "ffn_dim": 96,
    "n_inner": 96, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "shared_intermediate_size": 32,
    "word_embed_proj_dim": 64, "num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "sliding_window": 24,
    "floor_scale": 16, "attention_chunk_size": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_key_head_dim": 8, "linear_value_head_dim": 8, "num_hidden_layers": 6, "max_position_embeddings": 2**17,
    "n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 24,
    "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "qk_head_dim": 16, "v_head_dim": 8,
}  # fmt: skip


def shrunken(spec: ModelSpec) -> Any:
    config = spec.config()
    own, layers = config.to_dict(), config.num_hidden_layers
    grouped = (getattr(config, "num_key_value_heads", None) or config.num_attention_heads) < config.num_attention_heads
    sizes = {key: min(x, getattr(config, key)) for key, x in _SHRUNKEN.items() if getattr(config, key, None)}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2 if grouped else 4, "hidden_size": 64, "head_dim": 16}
    if "qk_rope_head_dim" in sizes:  # there, `head_dim` is the part of a head that rotates
        sizes["head_dim"] = sizes["qk_rope_head_dim"]
    changes = {config.attribute_map.get(key, key): size for key, size in sizes.items()}
    changes |= {
        key: x[: sizes["num_hidden_layers"]] for key, x in own.items() if isinstance(x, list) and len(x) == layers
    }
    changes |= {key: 0 for key, value in own.items() if key.endswith("token_id") and value}
    return type(config)(**own | {key: value for key, value in changes.items() if key in own})


def refusal(spec: ModelSpec, reason: str) -> UserError:
    kind = spec.values["model_type"]
    return UserError(f"The untested model type '{kind}' is refused: {reason}. Choose another model.")


class Comparison:
    """The stock model, documents that branch, and what the first gives on each of them alone."""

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
        random, vocabulary = np.random.default_rng(0), self.stock.config.vocab_size
        trunk, first, second, twig, apart = (random.integers(1, vocabulary, n) for n in (80, 90, 20, 25, 40))
        every = np.r_[trunk, first], np.r_[trunk, second], np.r_[trunk, first[:70], twig], apart
        self.documents = [(ids, np.arange(len(ids)) % 3 == 1) for ids in every]

    def _build(self, **options: Any) -> Any:
        """Each has a config of its own, since a model keeps its choice of attention there."""
        return AutoModelForCausalLM.from_config(shrunken(self.spec), dtype=torch.float32, **options)

    def copy(self) -> Any:
        with torch.random.fork_rng([]):
            ours = self._build().train(self.stock.training)
        ours.load_state_dict(self.stock.state_dict())
        return ours

    def losses(self, ids: np.ndarray, mask: np.ndarray) -> torch.Tensor:
        tokens, chosen = torch.from_numpy(ids), torch.from_numpy(mask[1:])
        logits = self.stock(input_ids=tokens[None], use_cache=False).logits[0, :-1]
        return torch.nn.functional.cross_entropy(logits[chosen], tokens[1:][chosen], reduction="none")

    @torch.enable_grad()
    def mean_loss(self) -> float:
        """Also gives the stock model its gradient."""
        (loss := torch.cat([self.losses(*document) for document in self.documents]).mean()).backward()
        return loss.item()

    def gradient_error(self, ours: Any, add_up: Callable[[list[float]], Sequence[float]] = list) -> tuple[float, str]:
        """The relative distance from that gradient, and where it is greatest. `add_up` sums over shards."""
        errors, squares = {}, 0.0
        for (name, wanted), found in zip(self.stock.named_parameters(), ours.parameters(), strict=True):
            right, own = (torch.zeros_like(p) if p.grad is None else p.grad for p in (wanted, found))
            right, copies = right[(shard := shard_of(found)).spans], shard.replicas
            errors[name], squares = (
                float(torch.dist(right, local(own).cpu())) ** 2 / copies,
                squares + float(right.square().sum()) / copies,
            )
        difference, length = add_up([sum(errors.values()), squares])
        return math.sqrt(difference / length), max(errors, key=errors.__getitem__)


@contextlib.contextmanager
def comparing(spec: ModelSpec, training: bool) -> Iterator[Comparison]:
    """If anything fails within it, the model is refused."""
    try:
        yield Comparison(spec, training)
    except UserError:
        raise
    except Exception as error:  # a family may raise anything
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise refusal(spec, f"a shrunken copy of it does not run here ({cause})") from error


def check_training(spec: ModelSpec, training: bool = True) -> None:
    """On the CPU and without FSDP, so that it can come before the ranks meet."""
    with comparing(spec, training) as both, torch.enable_grad():
        ours, cpu, wanted = both.copy(), torch.device("cpu"), both.mean_loss()
        (batch,) = Planner(Layout(1, 1, 1, 1, 1), 1024, True, 0).plan([both.documents], True, 0).micro_batches
        decoder = Decoder(ours, MemoryPlan(("lean",) * ours.config.num_hidden_layers, 50, 50), False, {})
        kinds = [layer.split.mixes for layer in decoder.layers]
        tools: dict[Any, LayerKernel] = {
            x.kind: LayerKernel(CpuFlash() if isinstance(x, Softmax) else TorchDelta()) for x in kinds
        }
        mixers = MixerFactory(Backend(cpu, tools), batch.chunks[0]).for_layer
        (found := decoder.forward(DeviceChunk(batch.chunks[0], (), mixers, cpu), Objective())).backward()
    distance, worst = both.gradient_error(ours)
    if not distance < 1e-3:
        side = "Its loss differs too, so tokens meet or are numbered in a way that packing does not keep"
        side = side if abs(found.item() / wanted - 1) > 1e-5 else "Its loss agrees, so the cause lies in backward"
        raise refusal(
            spec,
            f"on a packed, branching batch, a shrunken copy's gradient differs from the stock model's by "
            f"{distance:.1e}, most in {worst}. {side}",
        )
    log.info(f"The model type is untested. A shrunken copy's gradient is within {distance:.0e} of the stock model's.")
