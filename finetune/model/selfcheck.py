"""Before training, compare the real kernel on the real device with dense fp32 attention, on a tiny forest."""

import numpy as np
import torch

from finetune.batching.blocks import attention_passes
from finetune.batching.trees import Node, lay_out
from finetune.errors import RunError, first_line
from finetune.model.attention import BlockAttention
from finetune.model.kernels import Kernel

# Nested prefixes, a branch of one token, and a lone document of one token.
_NODES = lay_out([150, 161, 131, 77, 1, 33], [0, 140, 130, 70, 0, 0])
# Every row; scattered runs, as in the last layer; and passes whose longest block has one query.
_WANTED = (None, np.array([60, 65, 145, 146, 171, 200]), np.array([69, 171, 179, 200]), np.array([171]))
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}


def visible(nodes: list[Node]) -> torch.Tensor:
    """The dense (query, key) mask of a forest."""
    mask = torch.zeros(nodes[-1].last, nodes[-1].last, dtype=torch.bool)
    for node in nodes:
        mask[node.start : node.last, node.start : node.end] = True
    return mask.tril()


def relative_error(found: list[torch.Tensor], wanted: list[torch.Tensor]) -> float:
    errors = [(a.float().cpu() - b).norm() / b.norm() for a, b in zip(found, wanted, strict=True)]
    return float(torch.stack(errors).max().nan_to_num(torch.inf))


def dense_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, grad: torch.Tensor, mask: torch.Tensor
) -> list[torch.Tensor]:
    """The output, and the gradients of queries, keys and values, in fp32."""
    leaves = [x.float().detach().requires_grad_() for x in (q, k, v)]
    with torch.enable_grad():
        q, k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in leaves)
        out = ((q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~mask, -torch.inf).softmax(-1) @ v).transpose(0, 1)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.float())]


def judge(name: str, device: torch.device, dtype: torch.dtype, error: float) -> None:
    if not error <= _TOLERANCE[dtype]:
        raise RunError(
            f"The attention self-check failed: {name} in {dtype} on {device} differs from dense attention by "
            f"{error:.1e}, and {_TOLERANCE[dtype]:.0e} is allowed. Training would be wrong, so it has not started. "
            "Try another build of torch, and report this with the output of `finetune doctor`."
        )


def check_kernel(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int
) -> float:
    """Returns the largest relative error, or stops the run."""
    random, mask, worst = torch.Generator().manual_seed(0), visible(_NODES), 0.0
    for wanted in _WANTED:
        rows, passes = attention_passes(_NODES, wanted)
        shapes = [(len(rows), heads), (len(mask), kv_heads), (len(mask), kv_heads), (len(rows), heads)]
        inputs = [torch.randn(*shape, dim, generator=random).to(dtype) for shape in shapes]
        q, k, v, grad = (x.to(device) for x in inputs)
        attention = BlockAttention(kernel, device, passes)
        try:
            out, lse = attention.forward(q, k, v, dim**-0.5)
            found = [out, *attention.backward(grad, q, k, v, out, lse, dim**-0.5)]
        except RuntimeError as error:
            raise RunError(
                f"The attention self-check failed: {kernel.name} cannot run in {dtype} on {device}: "
                f"{first_line(error)}\nTry another build of torch, or the other setting of bf16."
            ) from error
        q, k, v, grad = inputs
        worst = max(worst, relative_error(found, dense_attention(q, k, v, grad, mask[rows])))
    judge(kernel.name, device, dtype, worst)
    return worst
