"""The check that admits a family with no tests: a shrunken copy must get the stock model's gradient on our path."""

import math
from typing import Any

import numpy as np
import torch

from finetune.attention.kernels.cpu import CpuFlash
from finetune.attention.kernels.delta import TorchDelta
from finetune.batching.step import Planner
from finetune.config.layout import Layout
from finetune.console import log
from finetune.model.config import ModelSpec
from finetune.model.decoder import Decoder, Inputs
from finetune.model.recompute import MemoryPlan
from finetune.model.shrunken import branching_documents, refusal, shrunken_pair, stock_losses
from finetune.objectives.sft import Objective
from finetune.parallel.mixing import BatchMixers, Mixing

TOLERANCE = 1e-3
_CPU = torch.device("cpu")


def _both_ways(stock: Any, ours: Any) -> float:
    """Give the two copies their gradients, and return the relative difference of their losses."""
    config = ours.config
    documents = [(ids, np.arange(len(ids)) % 3 == 1) for ids in branching_documents(config.vocab_size)]
    wanted = torch.cat([stock_losses(stock, *document) for document in documents]).mean()
    wanted.backward()

    (batch,) = Planner(Layout(1, 1, 1, 1, 1), 1024, True, 0).plan([documents], True, 0).micro_batches
    decoder = Decoder(ours, MemoryPlan(("lean",) * config.num_hidden_layers, 50, 50), compiled=False)
    mixing = Mixing(
        _CPU, CpuFlash(), TorchDelta() if "linear_attention" in getattr(config, "layer_types", ()) else None
    )
    found = decoder.forward(Inputs(batch, BatchMixers(mixing, batch), _CPU), Objective())
    found.backward()
    return abs(found.item() / wanted.item() - 1)


def compare_with_stock(spec: ModelSpec, training: bool = True) -> None:
    with shrunken_pair(spec, training) as (stock, ours), torch.enable_grad():
        loss_error = _both_ways(stock, ours)
    if buffers := stock.state_dict().keys() & dict(stock.named_buffers()):
        raise refusal(spec, f"it stores {min(buffers)}, which is no parameter and would be lost")
    errors, squares = {}, 0.0
    for (name, wanted), found in zip(stock.named_parameters(), ours.parameters(), strict=True):
        right, own = (torch.zeros_like(p) if p.grad is None else p.grad for p in (wanted, found))
        errors[name], squares = float(torch.dist(right, own)), squares + float(right.square().sum())
    distance = math.hypot(*errors.values()) / math.sqrt(squares)
    if not distance < TOLERANCE:
        side = "Its loss differs too, so tokens meet or are numbered in a way that packing does not keep"
        side = side if loss_error > 1e-5 else "Its loss agrees, so the cause lies in backward"
        raise refusal(
            spec,
            f"on a packed, branching batch, a shrunken copy's gradient differs from the stock model's by "
            f"{distance:.1e}, most in {max(errors, key=errors.__getitem__)}. {side}",
        )
    log.info(f"The model type is untested. A shrunken copy's gradient is within {distance:.0e} of the stock model's.")
