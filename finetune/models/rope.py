"""Spelling, overriding and checking the settings of a config's rotary position embedding (rope).

transformers 4 has `rope_theta` and `rope_scaling`, and transformers 5 has `rope_parameters`. Both read the first
spelling, which is called plain here. Only a model with a rope for each type of layer keeps `rope_parameters`.
"""

from typing import Any

from finetune.support.errors import UserError, nearest

# Each type of rope has its required keys, and then its optional keys.
_ROPE: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "proportional": ((), ("factor",)),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"), ()),
    "yarn": (
        ("factor",),
        ("original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim",
         "truncate"),
    ),
}  # fmt: skip
# No override should lose how pictures use the table, or how Ministral 3 scales its queries.
_CARRIED = ("mrope_section", "mrope_interleaved", "llama_4_scaling_beta")
# These types depend on a document's length, and are refused with this advice.
_BY_LENGTH = {
    "dynamic": "Set rope_scaling to yarn in config_overrides, or to null, which is the same within the model's length.",
    "longrope": "The weights were trained with it, so no other rope can stand in. Choose another model.",
}
_GLOBAL = "full_attention"
_ORIGINAL_LENGTH = "original_max_position_embeddings"


def _ropes_by_layer_type(values: dict[str, Any]) -> dict[str, Any]:
    """Return the rope of each type of layer, or nothing if the config has one rope for all layers."""
    ropes = values.get("rope_parameters")
    if isinstance(ropes, dict) and all(isinstance(rope, dict) for rope in ropes.values()):
        return ropes
    return {}


def plain_rope(values: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a config in which a single rope is spelt as `rope_theta` and `rope_scaling`."""
    values = dict(values)
    keys = ("rope_scaling",) if _ropes_by_layer_type(values) else ("rope_scaling", "rope_parameters")
    for key in keys:
        if not isinstance(values.get(key), dict):
            continue
        rope = {"rope_type" if name == "type" else name: value for name, value in values.pop(key).items()}
        for name in ("rope_theta", "partial_rotary_factor"):
            if name in rope:
                values[name] = rope.pop(name)
        if rope:
            values["rope_scaling"] = None if rope == {"rope_type": "default"} else rope
    if not _ropes_by_layer_type(values):
        values.pop("rope_parameters", None)
    return values


def _check(values: dict[str, Any], overridden: bool) -> None:
    """Refuse a rope in plain spelling that is invalid or inexact. One that is `overridden` may have no idle key."""
    theta = values.get("rope_theta", 1.0)
    rope = values.get("rope_scaling")
    if isinstance(theta, bool) or not isinstance(theta, int | float) or theta <= 0:
        raise UserError(f"rope_theta must be a positive number, not {theta!r}.")
    if rope is None:
        return
    kind = rope.get("rope_type") if isinstance(rope, dict) else None
    if kind in _BY_LENGTH:
        raise UserError(
            f"'{kind}' rope scaling is refused: it makes a token's position depend on the length of its document, so "
            f"no prefix could be shared. {_BY_LENGTH[kind]}"
        )
    if kind not in _ROPE:
        raise UserError(f"rope_scaling needs a rope_type out of {', '.join(_ROPE)}, but is {rope!r}.")
    required, optional = _ROPE[kind]
    missing = [key for key in required if key not in rope]
    if missing:
        raise UserError(f"rope_scaling of type {kind} also needs {', '.join(missing)}.")
    if not overridden:
        return
    idle = sorted(set(rope) - {"rope_type", *required, *optional, *_CARRIED})
    if idle:
        raise UserError(f"'{idle[0]}' does nothing in {kind} rope scaling.{nearest(idle[0], required + optional)}")


def with_lengths(source: dict[str, Any], changes: dict[str, Any], positions: int) -> dict[str, Any]:
    """Complete overrides that scale the rope with the original length and the new length that they imply.

    If those are left unsaid, transformers takes the new length for the original one, and servers keep to the old one.

    Args:
        source: The config before the overrides, in plain spelling.
        changes: The overrides, in plain spelling. A length that they give is kept.
        positions: The source's `max_position_embeddings`.
    """
    rope = changes.get("rope_scaling")
    if not isinstance(rope, dict) or rope.get("rope_type") not in ("yarn", "llama3"):
        return changes
    factor = rope.get("factor")
    if not isinstance(factor, int | float):
        return changes  # `_check` reports what the rope lacks.
    earlier = _ropes_by_layer_type(source).get(_GLOBAL) or source.get("rope_scaling") or {}
    original = earlier.get(_ORIGINAL_LENGTH, positions) if earlier.get("rope_type") == "yarn" else positions
    if rope["rope_type"] == "yarn":
        rope = {_ORIGINAL_LENGTH: original, **rope}
    length = max(positions, int(factor * rope.get(_ORIGINAL_LENGTH, 0)))
    return {"max_position_embeddings": length, **changes, "rope_scaling": rope}


def with_overrides(source: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Apply overrides to a config, and check its rope. Both arguments must be in plain spelling.

    Where each type of layer has a separate rope, the changes go to the rope of full attention.
    """
    values = source | changes
    ropes = _ropes_by_layer_type(values)
    if ropes:
        rope_changes: dict[str, Any] = {}
        for key in ("rope_theta", "rope_scaling"):
            if key in changes:
                rope_changes[key] = values.pop(key)
        if rope_changes and _GLOBAL not in ropes:
            raise UserError(f"The model has no rope of {_GLOBAL} to change. Remove {', '.join(rope_changes)}.")
        changed = with_overrides(plain_rope({"rope_parameters": ropes.get(_GLOBAL)}), rope_changes)
        scaling = changed.pop("rope_scaling", None) or {"rope_type": "default"}
        global_rope = scaling | changed
        if rope_changes:
            values["rope_parameters"] = ropes | {_GLOBAL: global_rope}
        for rope in ropes.values():
            _check(plain_rope({"rope_parameters": rope}), overridden=False)
        return values

    _check(values, overridden="rope_scaling" in changes)
    source_scaling = source.get("rope_scaling") or {}
    carried = {key: value for key, value in source_scaling.items() if key in _CARRIED}
    if "llama_4_scaling_beta" in carried:
        carried[_ORIGINAL_LENGTH] = source_scaling.get(_ORIGINAL_LENGTH)
    if carried:
        values["rope_scaling"] = {"rope_type": "default", **carried, **(values["rope_scaling"] or {})}
    return values
