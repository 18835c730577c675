"""The language-model head, a chunk of targets at a time, so that the logits of all targets never exist at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from finetune.engine.shape import own_setting


@dataclass(frozen=True)
class Head:
    """`hidden` is (predictions, hidden size) and `labels` (predictions,). With none, the weight's gradient is zeros."""

    weight: Tensor
    chunk: int
    scale: float = 1.0  # of the logits
    cap: float | None = None  # they are then squashed to within this, by tanh

    @staticmethod
    def of(model: Any, chunk: int) -> "Head":
        keys = "logit_scale", "logits_scaling", "final_logit_softcapping"
        factor, divisor, cap = (own_setting(model.config, key) for key in keys)
        scale = (factor or 1.0) / (divisor or 1.0)
        return Head(model.get_output_embeddings().weight, chunk, scale, cap)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = hidden @ self.weight.T
        if self.scale != 1:
            logits = logits.float() * self.scale
        return (logits.float() / self.cap).tanh_().mul_(self.cap) if self.cap else logits

    def cross_entropy(self, hidden: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of the labels' cross-entropies, in fp32. It computes the logits only once."""
        return _CrossEntropy.apply(self, hidden, self.weight, labels, weights, torch.is_grad_enabled())

    def log_probabilities(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Each label's log-probability, in fp32. Backward computes the logits again."""
        return _LogProbabilities.apply(self, hidden, self.weight, labels)

    def sum_over(self, hidden: Tensor, function: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """The sum of `function(logits, which)` over chunks of the predictions. It gets the logits in fp32."""
        return _SumOver.apply(self, hidden, self.weight, function, torch.is_grad_enabled())

    def _chunks(self, hidden: Tensor) -> Iterator[slice]:
        return (slice(start, start + self.chunk) for start in range(0, len(hidden), self.chunk))

    def _sweep(
        self, hidden: Tensor, labels: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the labels' log-probabilities. With `weights`, also the gradients of their weighted cross-entropy."""
        chosen = hidden.new_empty(len(hidden), dtype=torch.float32)
        hidden_grad = None if weights is None else torch.empty_like(hidden)
        head_trains = weights is not None and self.weight.requires_grad
        head_grad = torch.zeros_like(self.weight, dtype=torch.float32) if head_trains else None
        for chunk in self._chunks(hidden):
            label = labels[chunk, None]
            scores = self.logits(hidden[chunk])  # (chunk, vocabulary)
            slope = (scores / self.cap).square_().neg_().add_(1) if self.cap and weights is not None else None
            scores = scores.log_softmax(-1, dtype=torch.float32)
            chosen[chunk] = scores.gather(1, label)[:, 0]
            if weights is not None and hidden_grad is not None:
                weight = weights[chunk, None] * self.scale
                scores = scores.exp_().scatter_add_(1, label, -torch.ones_like(weight)).mul_(weight)
                scores = (scores if slope is None else scores.mul_(slope)).to(hidden.dtype)
                hidden_grad[chunk] = scores @ self.weight
                if head_grad is not None:
                    head_grad += scores.T @ hidden[chunk]
            del scores, slope
        return chosen, hidden_grad, None if head_grad is None else head_grad.to(self.weight.dtype)


class _CrossEntropy(torch.autograd.Function):
    """Takes a chunk's gradient in forward, while its logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, head: Head, hidden: Tensor, _weight: Tensor, labels: Tensor, weights: Tensor, train: bool
    ) -> Tensor:
        chosen, *grads = head._sweep(hidden, labels, weights if train else None)
        ctx.save_for_backward(*grads, chosen)
        return -(chosen * weights).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad, chosen = ctx.saved_tensors
        weights_grad = -chosen * grad if ctx.needs_input_grad[4] else None
        return None, hidden_grad * grad, None if head_grad is None else head_grad * grad, None, weights_grad, None


class _LogProbabilities(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: Head, hidden: Tensor, _weight: Tensor, labels: Tensor) -> Tensor:
        ctx.head = head
        ctx.save_for_backward(hidden, labels)
        return head._sweep(hidden, labels, None)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, hidden_grad, head_grad = ctx.head._sweep(*ctx.saved_tensors, -grad)
        return None, hidden_grad, head_grad, None


class _SumOver(torch.autograd.Function):
    """Takes a chunk's gradient in forward, while its logits are at hand, and adds up the head's in fp32."""

    @staticmethod
    def forward(
        ctx: Any, head: Head, hidden: Tensor, weight: Tensor, function: Callable[[Tensor, slice], Tensor], train: bool
    ) -> Tensor:
        total, hidden_grad = hidden.new_zeros((), dtype=torch.float32), torch.zeros_like(hidden)
        head_grad = torch.zeros_like(weight, dtype=torch.float32) if train and weight.requires_grad else None
        for chunk in head._chunks(hidden):
            products = (hidden[chunk] @ weight.T).requires_grad_(train)
            with torch.set_grad_enabled(train):
                logits = products.float() * head.scale
                value = function((logits / head.cap).tanh() * head.cap if head.cap else logits, chunk)
            total += value
            if train:
                (grad,) = torch.autograd.grad(value, products)
                hidden_grad[chunk] = grad @ weight
                if head_grad is not None:
                    head_grad += grad.T @ hidden[chunk]
        ctx.save_for_backward(hidden_grad, None if head_grad is None else head_grad.to(weight.dtype))
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad = ctx.saved_tensors
        return None, hidden_grad * grad, None if head_grad is None else head_grad * grad, None, None
