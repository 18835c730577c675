"""The stored form of a model's weights, which may differ from the form in memory.

A text tower is stored under a prefix. transformers 5 renames some tensors on loading, and fuses a layer's experts into
one. In each case a parameter's values are those of one or more stored tensors, end to end.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch

from finetune.models.build import body_of
from finetune.support.errors import UserError

Pieces = list[tuple[str, list[int]]]  # the names and shapes of the stored tensors, in order
_SPACING = 2**32  # between the row numbers of two parameters


def _reverted(model: Any, shapes: dict[str, list[int]]) -> dict[str, Pieces]:
    """Follow numbered rows through transformers' own conversion to the stored form."""
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:  # transformers 4 holds weights as they are stored
        return {}
    names, probes = list(shapes), {}
    for number, shape in enumerate(shapes.values()):
        rows = [*shape[:-1], 1] if len(shape) > 1 else shape
        probes[names[number]] = (number * _SPACING + torch.arange(torch.Size(rows).numel())).view(rows)
    result: dict[str, Pieces] = {}
    stored = revert_weight_conversion(model, probes)
    for key, probe in sorted(stored.items(), key=lambda item: int(item[1].min())):
        name = names[int(probe.min()) // _SPACING]
        if len(shapes[name]) == 3 and probe.ndim < 2:  # Before 5.23, splitting experts drops every axis of size 1.
            probe = probe.view(-1, 1)
        if (probe.flatten().diff() != 1).any() or (probe.ndim > 1 and probe.shape[-1] != 1):
            raise UserError(f"The model is refused: {name} is stored in another order of values. Choose another model.")
        shape = [*probe.shape[:-1], shapes[name][-1]] if probe.ndim > 1 else list(probe.shape)
        result.setdefault(name, []).append((key, shape))
    return result


def _prefixes(model: Any, stored: list[str]) -> dict[str, str]:
    """In-memory prefix -> stored prefix, for the body and for the head, going by where the files have them."""
    names = {module: name for name, module in model.named_modules()}
    body, embedding = names[body_of(model)] + ".", names[model.get_input_embeddings()] + ".weight"
    head, found = names[model.get_output_embeddings()] + ".", {}
    for prefix, rest in ((body, embedding.removeprefix(body)), ("", head + "weight")):
        matches = [key for key in stored if f".{key}".endswith(f".{rest}")]
        if best := max(matches, key=lambda key: ("language_model" in key, -len(key)), default=None):
            found[prefix or head] = best.removesuffix(rest) + ("" if prefix else head)
    return found


def stored_form(model: Any, stored: list[str]) -> tuple[dict[str, Pieces], str]:
    """The pieces of each parameter in files with these tensors, and the stored prefix of the text model's body."""
    prefixes, present = _prefixes(model, stored), set(stored)

    def placed(name: str) -> str:
        prefix = next((prefix for prefix in prefixes if name.startswith(prefix)), "")
        return prefixes.get(prefix, "") + name.removeprefix(prefix)

    shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    form = {name: [(placed(name), shape)] for name, shape in shapes.items()}
    if absent := {name: shape for name, shape in shapes.items() if placed(name) not in present}:
        form |= {name: [(placed(key), x) for key, x in pieces] for name, pieces in _reverted(model, absent).items()}
    return form, placed(next(f"{name}." for name, child in model.named_children() if child is body_of(model)))


def buffer_key(name: str, stored: Iterable[str]) -> str:
    """The stored name of a buffer. A vision tower may have one of the same name within it."""
    matches = [key for key in stored if key.endswith("." + name.partition(".")[2])]
    if not matches:
        raise UserError(f"The model's files lack {name}. Download it again, or check config_overrides.")
    return max(matches, key=lambda key: ("language_model" in key, -len(key)))


def is_passenger(model: Any, key: str, body: str, multimodal: bool) -> bool:
    """Whether a stored tensor that fills no parameter still belongs in the export, as a vision tower's do."""
    listed = (getattr(part, "_keys_to_ignore_on_load_unexpected", None) for part in (model, body_of(model)))
    skipped = [pattern for patterns in listed for pattern in patterns or ()]
    if getattr(model.config, "num_nextn_predict_layers", 0):  # for speculative decoding, after the last layer
        skipped.append(rf"\.layers\.{model.config.num_hidden_layers}\.")
    return (multimodal and not key.startswith(body)) or any(re.search(pattern, key) for pattern in skipped)
