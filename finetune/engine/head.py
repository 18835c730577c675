"""The language-model head works on one tile of predictions at a time, so that all logits never exist at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from finetune.engine.shape import own_setting


@dataclass(frozen=True)
class Head:
    """The model's output matrix, with ways to compute a loss from hidden states in little memory.

    The engine gives a Head to `Objective.loss`. A rank may have no predictions. The losses then work on empty tensors,
    and the weight's gradient is zeros.

    Args:
        weight: The output matrix, as (vocabulary, hidden size).
        chunk: The size of a tile: how many predictions have their logits at once.
        scale: The factor by which the logits are multiplied.
        cap: If given, tanh then squashes the logits to between `-cap` and `cap`.

    Example:
        >>> def loss(self, head, hidden, predictions):
        ...     log_p = head.log_probabilities(hidden, predictions.labels)
        ...     return -((1 - log_p.exp()) ** 2 * log_p * predictions.weights).sum()
    """

    weight: Tensor
    chunk: int
    scale: float = 1.0
    cap: float | None = None

    @staticmethod
    def of(model: Any, chunk: int) -> "Head":
        """Take the head of a model.

        Args:
            model: A transformers causal language model.
            chunk: How many predictions have their logits at once.

        Returns:
            A Head that shares the model's output matrix, with the scale and cap that the model's config gives.

        Example:
            >>> head = Head.of(model, 512)
        """
        factor = own_setting(model.config, "logit_scale")
        divisor = own_setting(model.config, "logits_scaling")
        cap = own_setting(model.config, "final_logit_softcapping")
        scale = (factor or 1.0) / (divisor or 1.0)
        return Head(model.get_output_embeddings().weight, chunk, scale, cap)

    def at_temperature(self, temperature: float) -> "Head":
        """Return a head whose logits are divided by `temperature`, after any cap."""
        return replace(self, scale=self.scale / temperature, cap=self.cap and self.cap / temperature)

    def logits(self, hidden: Tensor) -> Tensor:
        """Compute all logits at once, without tiles. For a loss, use one of the other methods.

        Args:
            hidden: The final hidden states, as (predictions, hidden size).

        Returns:
            The logits, as (predictions, vocabulary). They are in fp32 if the head has a scale or a cap, and otherwise
            in the type of `hidden`.

        Example:
            >>> with torch.no_grad():
            ...     likeliest = head.logits(hidden[:8]).argmax(-1)
        """
        logits = hidden @ self.weight.T
        if self.scale != 1:
            logits = logits.float() * self.scale
        if self.cap:
            logits = (logits.float() / self.cap).tanh_()
            return logits * self.cap if logits.requires_grad else logits.mul_(self.cap)  # Backward needs tanh's result.
        return logits

    def cross_entropy(self, hidden: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """Compute a weighted sum of cross-entropies. The logits are computed only once, for forward and backward.

        Args:
            hidden: The final hidden states, as (predictions, hidden size).
            labels: The token id that each prediction should give, as (predictions,).
            weights: Each prediction's weight, as (predictions,).

        Returns:
            The sum, as a scalar in fp32.

        Example:
            >>> loss = head.cross_entropy(hidden, predictions.labels, predictions.weights)
        """
        return _CrossEntropy.apply(self, hidden, self.weight, labels, weights, torch.is_grad_enabled())

    def log_probabilities(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Compute the log-probability of each label. Backward computes the logits a second time.

        Args:
            hidden: The final hidden states, as (predictions, hidden size).
            labels: A token id for each prediction, as (predictions,).

        Returns:
            The log-probabilities, as (predictions,) in fp32.

        Example:
            >>> log_p = head.log_probabilities(hidden, predictions.labels)
            >>> loss = -(log_p * predictions.weights).sum()
        """
        return _LogProbabilities.apply(self, hidden, self.weight, labels)

    def sum_over(self, hidden: Tensor, function: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Add up any function of the logits, one tile of predictions at a time.

        Args:
            hidden: The final hidden states, as (predictions, hidden size).
            function: It is called as `function(logits, which)`, and returns a scalar. `logits` is (tile, vocabulary) in
                fp32, and `which` is the tile's slice of the predictions. Gradients flow only through `logits`.

        Returns:
            The sum over the tiles, as a scalar in fp32.

        Example:
            >>> def z_loss(logits, which):
            ...     return (logits.logsumexp(-1) ** 2 * predictions.weights[which]).sum()
            >>> loss = head.sum_over(hidden, z_loss)
        """
        return _SumOver.apply(self, hidden, self.weight, function, torch.is_grad_enabled())

    def _tiles(self, hidden: Tensor) -> Iterator[slice]:
        return (slice(start, start + self.chunk) for start in range(0, len(hidden), self.chunk))

    def _sweep(
        self, hidden: Tensor, labels: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the labels' log-probabilities, the gradient of `hidden`, and the gradient of the head's weight.

        The gradients are those of the cross-entropy under `weights`. Without `weights`, they are None.
        """
        log_probabilities = hidden.new_empty(len(hidden), dtype=torch.float32)
        hidden_grad = None if weights is None else torch.empty_like(hidden)
        head_trains = weights is not None and self.weight.requires_grad
        head_grad = torch.zeros_like(self.weight, dtype=torch.float32) if head_trains else None
        for tile in self._tiles(hidden):
            tile_labels = labels[tile, None]
            # `scores` is (tile, vocabulary). Each step reuses the name, so that the tensor before it is freed.
            scores = self.logits(hidden[tile])
            cap_slope = None
            if self.cap and weights is not None:
                cap_slope = (scores / self.cap).square_().neg_().add_(1)  # The derivative of tanh is 1 - tanh^2.
            scores = scores.log_softmax(-1, dtype=torch.float32)
            log_probabilities[tile] = scores.gather(1, tile_labels)[:, 0]
            if weights is not None and hidden_grad is not None:
                # The logits' gradient is the probabilities, less 1 at the label.
                factors = weights[tile, None] * self.scale
                scores = scores.exp_().scatter_add_(1, tile_labels, -torch.ones_like(factors)).mul_(factors)
                if cap_slope is not None:
                    scores.mul_(cap_slope)
                scores = scores.to(hidden.dtype)
                hidden_grad[tile] = scores @ self.weight
                if head_grad is not None:
                    head_grad += scores.T @ hidden[tile]
            del scores, cap_slope
        return log_probabilities, hidden_grad, None if head_grad is None else head_grad.to(self.weight.dtype)


class _CrossEntropy(torch.autograd.Function):
    """This function takes each tile's gradient in forward, while the tile's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, head: Head, hidden: Tensor, _weight: Tensor, labels: Tensor, weights: Tensor, train: bool
    ) -> Tensor:
        log_probabilities, hidden_grad, head_grad = head._sweep(hidden, labels, weights if train else None)
        ctx.save_for_backward(hidden_grad, head_grad, log_probabilities)
        return -(log_probabilities * weights).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad, log_probabilities = ctx.saved_tensors
        weights_grad = -log_probabilities * grad if ctx.needs_input_grad[4] else None
        hidden_grad = hidden_grad * grad
        if head_grad is not None:
            head_grad = head_grad * grad
        return None, hidden_grad, head_grad, None, weights_grad, None


class _LogProbabilities(torch.autograd.Function):
    """This function sweeps again in backward, since only then is each prediction's weight known."""

    @staticmethod
    def forward(ctx: Any, head: Head, hidden: Tensor, _weight: Tensor, labels: Tensor) -> Tensor:
        ctx.head = head
        ctx.save_for_backward(hidden, labels)
        return head._sweep(hidden, labels, None)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, labels = ctx.saved_tensors
        _, hidden_grad, head_grad = ctx.head._sweep(hidden, labels, -grad)
        return None, hidden_grad, head_grad, None


class _SumOver(torch.autograd.Function):
    """This function takes each tile's gradient in forward, and adds up the gradient of the head's weight in fp32."""

    @staticmethod
    def forward(
        ctx: Any, head: Head, hidden: Tensor, weight: Tensor, function: Callable[[Tensor, slice], Tensor], train: bool
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_grad = torch.zeros_like(hidden)
        head_grad = torch.zeros_like(weight, dtype=torch.float32) if train and weight.requires_grad else None
        for tile in head._tiles(hidden):
            products = (hidden[tile] @ weight.T).requires_grad_(train)
            with torch.set_grad_enabled(train):
                logits = products.float() * head.scale
                value = function((logits / head.cap).tanh() * head.cap if head.cap else logits, tile)
            total += value
            if train:
                (grad,) = torch.autograd.grad(value, products)
                hidden_grad[tile] = grad @ weight
                if head_grad is not None:
                    head_grad += grad.T @ hidden[tile]
        ctx.save_for_backward(hidden_grad, None if head_grad is None else head_grad.to(weight.dtype))
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad = ctx.saved_tensors
        hidden_grad = hidden_grad * grad
        if head_grad is not None:
            head_grad = head_grad * grad
        return None, hidden_grad, head_grad, None, None
