"""A config's rope settings: the one spelling that transformers 4 and 5 both read, overrides, and their checks."""

from typing import Any

from finetune.support.errors import UserError, nearest

# Rope type -> (required keys, optional keys)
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
_BY_LENGTH = {
    "dynamic": "Set rope_scaling to yarn in config_overrides, or to null, which is the same within the model's length.",
    "longrope": "The weights were trained with it, so no other rope can stand in. Choose another model.",
}
_GLOBAL = "full_attention"


def _tables(values: dict[str, Any]) -> dict[str, Any]:
    """The rope of each type of layer, where a config has one for each."""
    rope = values.get("rope_parameters")
    return rope if isinstance(rope, dict) and rope and all(isinstance(x, dict) for x in rope.values()) else {}


def plain_rope(values: dict[str, Any]) -> dict[str, Any]:
    """Spell a single rope as `rope_theta` and `rope_scaling`."""
    values = dict(values)
    for key in ("rope_scaling",) if _tables(values) else ("rope_scaling", "rope_parameters"):
        if isinstance(rope := values.get(key), dict):
            rope = {"rope_type" if name == "type" else name: value for name, value in rope.items()}
            del values[key]
            values |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
            if rope:
                values["rope_scaling"] = None if rope == {"rope_type": "default"} else rope
    if not _tables(values):
        values.pop("rope_parameters", None)
    return values


def _check(values: dict[str, Any], overridden: bool) -> None:
    theta, rope = values.get("rope_theta", 1.0), values.get("rope_scaling")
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
    if missing := [key for key in required if key not in rope]:
        raise UserError(f"rope_scaling of type {kind} also needs {', '.join(missing)}.")
    if overridden and (idle := sorted(set(rope) - {"rope_type", *required, *optional, *_CARRIED})):
        raise UserError(f"'{idle[0]}' does nothing in {kind} rope scaling.{nearest(idle[0], required + optional)}")


def with_lengths(source: dict[str, Any], changes: dict[str, Any], positions: int) -> dict[str, Any]:
    """Overrides that scale the rope, with the two lengths that they imply. `positions` is the source's length.

    Left unsaid, transformers takes the new length for the original one, and servers keep to the old one.
    """
    rope, key = changes.get("rope_scaling"), "original_max_position_embeddings"
    if not isinstance(rope, dict) or rope.get("rope_type") not in ("yarn", "llama3"):
        return changes
    if not isinstance(factor := rope.get("factor"), int | float):
        return changes  # `_check` says what it lacks
    earlier = _tables(source).get(_GLOBAL) or source.get("rope_scaling") or {}
    original = earlier.get(key, positions) if earlier.get("rope_type") == "yarn" else positions
    rope = {key: original, **rope} if rope["rope_type"] == "yarn" else rope
    return {"max_position_embeddings": max(positions, int(factor * rope.get(key, 0))), **changes, "rope_scaling": rope}


def with_overrides(source: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Both in plain spelling. Where each type of layer has its own rope, the changes go to that of full attention."""
    values = source | changes
    if tables := _tables(values):
        rope: dict[str, Any] = {key: values.pop(key) for key in ("rope_theta", "rope_scaling") if key in changes}
        own = with_overrides(plain_rope({"rope_parameters": tables.get(_GLOBAL)}), rope)
        table = (own.pop("rope_scaling", None) or {"rope_type": "default"}) | own
        values["rope_parameters"] = tables | {_GLOBAL: table} if rope else tables
        for other in tables.values():
            _check(plain_rope({"rope_parameters": other}), overridden=False)
        return values
    _check(values, "rope_scaling" in changes)
    if lost := {key: value for key, value in (source.get("rope_scaling") or {}).items() if key in _CARRIED}:
        if "llama_4_scaling_beta" in lost:
            lost["original_max_position_embeddings"] = source["rope_scaling"].get("original_max_position_embeddings")
        values["rope_scaling"] = {"rope_type": "default", **lost, **(values["rope_scaling"] or {})}
    return values
