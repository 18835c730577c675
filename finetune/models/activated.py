"""Hooks that make an activated adapter act only from its marker on, under the stock model's forward.

They serve whoever calls the stock model, such as a callback. Training never comes this way: there, the tokens before
the marker run as separate chunks, with the adapter off.
"""

from typing import Any

import torch
from torch import Tensor

from finetune.batching.markers import marker_start
from finetune.models.adapter import PEFT_NAME
from finetune.models.build import body_of
from finetune.models.lora import lora_modules
from finetune.support.errors import UserError


class _Activation:
    """During one call of the model's body, this zeroes each LoRA's update at the tokens before the marker."""

    def __init__(self, marker: tuple[int, ...]) -> None:
        self.marker = marker
        self.active: Tensor | None = None  # (sequences, tokens). True where the adapter acts in the latest call.
        self.handles: list[Any] = []

    def begin(self, body: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
        ids = named.get("input_ids", positional[0] if positional else None)
        if ids is None:
            raise UserError("An activated adapter finds its marker in input_ids. Give those, and not inputs_embeds.")
        starts = [marker_start(sequence, self.marker) for sequence in ids.cpu().numpy()]
        positions = torch.arange(ids.shape[1], device=ids.device)
        active = positions >= torch.tensor(starts, device=ids.device)[:, None]
        cache = named.get("cache")
        if cache is None:
            cache = named.get("past_key_values")
        if cache is not None and cache.get_seq_length() and self.active is not None:
            # These tokens continue the previous call, so an adapter that was active then stays active.
            active |= self.active[:, -1:]
        self.active = active
        modules = lora_modules(body).values()
        self.handles = [module.lora_B[PEFT_NAME].register_forward_hook(self._mask) for module in modules]

    def _mask(self, _module: Any, _inputs: Any, update: Tensor) -> Tensor:
        assert self.active is not None
        return update * self.active.view(*update.shape[:-1], 1)

    def end(self, *_: Any) -> None:
        while self.handles:
            self.handles.pop().remove()


def act_from_marker(model: Any, marker: tuple[int, ...]) -> None:
    """Hook a stock model, so that its adapter leaves the tokens before `marker` as the base model has them."""
    activation = _Activation(marker)
    body_of(model).register_forward_pre_hook(activation.begin, with_kwargs=True)
    body_of(model).register_forward_hook(activation.end, always_call=True)
