"""An activated adapter under the stock forward, as when a callback runs the model: it acts from its marker on.

Training never comes this way. There, the tokens before the marker go through each layer apart.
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
    def __init__(self, marker: tuple[int, ...]) -> None:
        self.marker = marker
        self.active: Tensor | None = None  # (rows, tokens) of the last call
        self.handles: list[Any] = []

    def begin(self, body: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
        ids = named.get("input_ids", positional[0] if positional else None)
        if ids is None:
            raise UserError("An activated adapter finds its marker in input_ids. Give those, and not inputs_embeds.")
        starts = torch.tensor([marker_start(row, self.marker) for row in ids.cpu().numpy()], device=ids.device)
        active = torch.arange(ids.shape[1], device=ids.device) >= starts[:, None]
        cache = next((named[name] for name in ("cache", "past_key_values") if named.get(name) is not None), None)
        if cache is not None and cache.get_seq_length() and self.active is not None:  # these tokens follow the last
            active |= self.active[:, -1:]
        self.active = active
        self.handles = [
            each.lora_B[PEFT_NAME].register_forward_hook(self._mask) for each in lora_modules(body).values()
        ]

    def _mask(self, _module: Any, _inputs: Any, update: Tensor) -> Tensor:
        assert self.active is not None
        return update * self.active.view(*update.shape[:-1], 1)

    def end(self, *_: Any) -> None:
        while self.handles:
            self.handles.pop().remove()


def act_from_marker(model: Any, marker: tuple[int, ...]) -> None:
    activation = _Activation(marker)
    body_of(model).register_forward_pre_hook(activation.begin, with_kwargs=True)
    body_of(model).register_forward_hook(activation.end, always_call=True)
