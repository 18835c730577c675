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

Pieces = list[tuple[str, list[int]]]  # The names and shapes of the stored tensors that hold one parameter, in order.
_SPACING = 2**32  # The distance between the first numbers of two parameters' probes.


def _reverted(model: Any, shapes: dict[str, list[int]]) -> dict[str, Pieces]:
    """Return the stored tensors of these parameters, by running transformers' conversion to the stored form on probes.

    A parameter's probe has one distinct number in place of each weight row. So the numbers in a converted probe show
    which parameter it comes from, and which part of that parameter it holds.
    """
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:  # transformers 4 holds weights as they are stored.
        return {}
    probes = {}
    for number, (name, shape) in enumerate(shapes.items()):
        probe_shape = [*shape[:-1], 1] if len(shape) > 1 else shape
        row_numbers = torch.arange(torch.Size(probe_shape).numel())
        probes[name] = (number * _SPACING + row_numbers).view(probe_shape)
    converted = revert_weight_conversion(model, probes)

    names = list(shapes)
    result: dict[str, Pieces] = {}
    for key, probe in sorted(converted.items(), key=lambda item: int(item[1].min())):
        name = names[int(probe.min()) // _SPACING]
        if len(shapes[name]) == 3 and probe.ndim < 2:  # Before 5.23, splitting experts drops every axis of size 1.
            probe = probe.view(-1, 1)
        is_reordered = (probe.flatten().diff() != 1).any()
        is_transposed = probe.ndim > 1 and probe.shape[-1] != 1
        if is_reordered or is_transposed:
            raise UserError(f"The model is refused: {name} is stored in another order of values. Choose another model.")
        shape = [*probe.shape[:-1], shapes[name][-1]] if probe.ndim > 1 else list(probe.shape)
        result.setdefault(name, []).append((key, shape))
    return result


def _text_tower_first(key: str) -> tuple[bool, int]:
    """Rank stored names that end alike. The text tower's name ranks highest, and then the shortest name."""
    return "language_model" in key, -len(key)


def _stored_prefix(ending: str, stored: list[str]) -> str | None:
    """Return what the files put before `ending` in a tensor's name, or None if no name ends so."""
    matches = [key for key in stored if f".{key}".endswith(f".{ending}")]
    return max(matches, key=_text_tower_first).removesuffix(ending) if matches else None


def _prefixes(model: Any, stored: list[str]) -> dict[str, str]:
    """Map the prefixes that the body and the head have in memory to the prefixes that they have in the files."""
    names = {module: name for name, module in model.named_modules()}
    body = names[body_of(model)] + "."
    embedding = names[model.get_input_embeddings()] + ".weight"
    head = names[model.get_output_embeddings()] + "."
    prefixes = {}
    stored_body = _stored_prefix(embedding.removeprefix(body), stored)
    if stored_body is not None:
        prefixes[body] = stored_body
    before_head = _stored_prefix(head + "weight", stored)
    if before_head is not None:
        prefixes[head] = before_head + head
    return prefixes


def stored_form(model: Any, stored: list[str]) -> tuple[dict[str, Pieces], str]:
    """Return the stored tensors that hold each parameter, and the stored prefix of the text model's body.

    Args:
        stored: The names of all tensors in the model's files.
    """
    prefixes = _prefixes(model, stored)
    present = set(stored)

    def with_stored_prefix(name: str) -> str:
        for prefix, stored_prefix in prefixes.items():
            if name.startswith(prefix):
                return stored_prefix + name.removeprefix(prefix)
        return name

    shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    form = {name: [(with_stored_prefix(name), shape)] for name, shape in shapes.items()}
    absent = {name: shape for name, shape in shapes.items() if with_stored_prefix(name) not in present}
    if absent:
        for name, parts in _reverted(model, absent).items():
            form[name] = [(with_stored_prefix(key), shape) for key, shape in parts]
    body = next(f"{name}." for name, child in model.named_children() if child is body_of(model))
    return form, with_stored_prefix(body)


def buffer_key(name: str, stored: Iterable[str]) -> str:
    """Return the stored name of a buffer of the text model. A vision tower may have a buffer whose name ends alike."""
    within_body = name.partition(".")[2]
    matches = [key for key in stored if key.endswith(f".{within_body}")]
    if not matches:
        raise UserError(f"The model's files lack {name}. Download it again, or check config_overrides.")
    return max(matches, key=_text_tower_first)


def is_carried_over(model: Any, key: str, body: str, multimodal: bool) -> bool:
    """Whether a stored tensor that fills no parameter still belongs in the export, as a vision tower's do."""
    if multimodal and not key.startswith(body):
        return True
    ignored: list[str] = []
    for part in (model, body_of(model)):
        ignored += getattr(part, "_keys_to_ignore_on_load_unexpected", None) or ()
    if getattr(model.config, "num_nextn_predict_layers", 0):  # A layer for speculative decoding follows the last layer.
        ignored.append(rf"\.layers\.{model.config.num_hidden_layers}\.")
    return any(re.search(pattern, key) for pattern in ignored)
