"""Weighted cross-entropy at the targets, a chunk at a time, so that the logits of all targets never exist at once."""

from typing import Any

import torch
from torch import Tensor


class _Loss(torch.autograd.Function):
    """The gradient of a chunk is taken while its logits are at hand, so nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, labels: Tensor, weights: Tensor, chunk: int, train: bool
    ) -> Tensor:
        loss = hidden.new_zeros((), dtype=torch.float32)
        if train:
            hidden_grad, head_grad = torch.empty_like(hidden), torch.zeros_like(head, dtype=torch.float32)
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            label, weight = labels[rows, None], weights[rows, None]
            scores = (hidden[rows] @ head.T).log_softmax(-1, dtype=torch.float32)  # (chunk, vocabulary)
            loss -= (scores.gather(1, label) * weight).sum()
            if train:
                scores = scores.exp_().scatter_add_(1, label, -torch.ones_like(weight)).mul_(weight).to(hidden.dtype)
                hidden_grad[rows] = scores @ head
                head_grad += scores.T @ hidden[rows]
            del scores
        if train:
            ctx.save_for_backward(hidden_grad, head_grad.to(head.dtype))
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad = ctx.saved_tensors
        return hidden_grad * grad, head_grad * grad, None, None, None, None


def target_loss(hidden: Tensor, head: Tensor, labels: Tensor, weights: Tensor, chunk: int) -> Tensor:
    """`hidden` has a row per target. With none, the loss is zero and the head still gets a gradient, of zeros."""
    return _Loss.apply(hidden, head, labels, weights, chunk, torch.is_grad_enabled())
