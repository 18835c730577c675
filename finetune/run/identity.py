"""A run's identity: all that decides its steps. Data and weights are named by their content, so they may move.

A run resumes only under an equal identity. Manifests and `metadata.json` store it as one flat mapping, whose keys are
the words that a refusal shows. Only `from_stored` and `to_stored` know that form.
"""

import dataclasses
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from finetune.models.identity import ModelIdentity, Stored, differences, under_prefix, with_prefix
from finetune.support.errors import UserError
from finetune.support.secrets import redact

Part = TypeVar("Part")
_SECOND_MODEL_ROLES = ("teacher", "reference", "sampler")
_PLAIN_OBJECTIVES = ("sft", "selective")  # Both are validated by the cross-entropy, and are stored without a name.
_SELECTION_KEYS = ("selection_scheme", "selection_ratio")
_CODE = "code of the objective"
_PRESENT_RULES = {"rules": 3}  # An identity without this entry keeps some earlier rules.


def _stored_under(key: str) -> Any:
    return field(default=None, metadata={"key": key})


def _to_stored(part: Any) -> Stored:
    values = {each.metadata.get("key", each.name): getattr(part, each.name) for each in dataclasses.fields(part)}
    return {key: value for key, value in values.items() if value is not None}


def _from_stored(kind: type[Part], stored: Stored) -> Part:
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    return kind(**{each.name: stored.get(each.metadata.get("key", each.name)) for each in fields})


@dataclass(frozen=True)
class KeptRules:
    """Rules that only some stored runs have. Without them, such a run would repeat or skip rows, or not load.

    A checkpoint stores only its step, so whatever decided its order of rows must stay. In all else, a stored run takes
    the present rules.
    """

    orders_by_basic_columns: bool = False  # Other writers' columns, such as `units`, have no say in the order.
    groups_by_tokens_alone: bool = False  # Prefix groups count an opening that all documents share, and know no units.
    mixture_shares_rows: bool = False  # A mixture by targets shares out rows, and not each step's loss.
    knows_weights_by_sample: bool = False  # The starting weights and the teacher are named by a sample of their values.
    keeps_its_model: bool = False  # Its settings would now give another config or adapter, so the stored ones count.

    @staticmethod
    def from_stored(stored: Stored) -> "KeptRules":
        if stored.keys() >= _PRESENT_RULES.keys():
            return KeptRules()
        has_no_record_of_groups = stored.get("prefix_group_size", 1) > 1 and "groups of rows" not in stored
        return KeptRules(True, has_no_record_of_groups, True, True, True)


@dataclass(frozen=True)
class RowOrder:
    """What decides which rows each step holds."""

    seed: int
    prefix_group_size: int
    global_batch_size: int
    datasets: list[str] = _stored_under("data")
    rows_per_epoch: list[int] = _stored_under("rows per epoch")
    masks: list[bool] = _stored_under("apply_instruct_masks")
    loss_shares: list[float] | None = _stored_under("shares of the loss")
    row_groups: str | None = _stored_under("groups of rows")


@dataclass(frozen=True)
class Updates:
    """What decides how each gradient changes the weights. A branch may change all of it."""

    steps: int
    learning_rate: float
    lr_scheduler_type: str
    min_lr_ratio: float
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    weight_decay: float
    max_grad_norm: float
    token_scaled_loss: bool
    warmup_steps: int = _stored_under("warm-up steps")
    decay_steps: int | None = _stored_under("decay steps")


@dataclass(frozen=True)
class ObjectiveChoice:
    name: str
    settings: dict[str, Any]
    code: str | None = None  # A fingerprint of a user's own code. If it is not known, it is not compared.

    @property
    def is_plain(self) -> bool:
        return self.name in _PLAIN_OBJECTIVES

    @staticmethod
    def from_stored(stored: Stored) -> "ObjectiveChoice":
        if "objective" in stored:
            return ObjectiveChoice(stored["objective"], redact(under_prefix("objective's ", stored)), stored.get(_CODE))
        settings = {key: stored[key] for key in _SELECTION_KEYS if key in stored}
        return ObjectiveChoice("selective" if settings else "sft", settings, stored.get(_CODE))

    def to_stored(self) -> Stored:
        code = {_CODE: self.code} if self.code else {}
        if self.is_plain:
            return self.settings | code
        return {"objective": self.name} | with_prefix("objective's ", self.settings) | code


@dataclass(frozen=True)
class WeightNames:
    """The models that a run starts from and learns from, each named by its content."""

    start: str | None
    second_models: dict[str, str] = field(default_factory=dict)  # By role.

    @property
    def start_is_a_checkpoint(self) -> bool:
        return bool(self.start and self.start.startswith("checkpoint "))

    @staticmethod
    def from_stored(stored: Stored) -> "WeightNames":
        roles = [*_SECOND_MODEL_ROLES, *stored.get("other roles", ())]
        return WeightNames(stored.get("starting weights"), {role: stored[role] for role in roles if role in stored})

    def to_stored(self) -> Stored:
        other_roles = sorted(self.second_models.keys() - _SECOND_MODEL_ROLES)
        return {"starting weights": self.start, **self.second_models} | (
            {"other roles": other_roles} if other_roles else {}
        )


@dataclass(frozen=True)
class ScriptChoices:
    """What a Python script has decided beyond the recipe. Each is None where the script does as the command would."""

    objective: list[Any] | None = _stored_under("script objective")
    frozen_weights: str | None = _stored_under("script frozen weights")
    optimizer: list[Any] | None = _stored_under("script optimizer")
    optimizer_methods: list[str] | None = _stored_under("script methods")


@dataclass(frozen=True)
class Identity:
    order: RowOrder
    model: ModelIdentity
    updates: Updates
    objective: ObjectiveChoice
    kept: KeptRules
    # None stands for a part that is not known. Such a part is left out of every comparison.
    weights: WeightNames | None = None  # Known once the weights have been fetched.
    script: ScriptChoices | None = None  # Known once `train` has been called.

    @staticmethod
    def from_stored(stored: Stored) -> "Identity":
        kept = KeptRules.from_stored(stored)
        updates = _from_stored(Updates, stored)
        if updates.steps == 1:  # Such a run once had a warm-up, in which it learnt nothing.
            updates = replace(updates, warmup_steps=0)
        script = _from_stored(ScriptChoices, stored)
        is_script_recorded = kept == KeptRules() or script != ScriptChoices()
        return Identity(
            _from_stored(RowOrder, stored),
            ModelIdentity.from_stored(stored),
            updates,
            ObjectiveChoice.from_stored(stored),
            kept,
            WeightNames.from_stored(stored),
            script if is_script_recorded else None,
        )

    def to_stored(self) -> Stored:
        stored = _to_stored(self.order) | (self.weights.to_stored() if self.weights else {})
        stored |= self.model.to_stored() | _to_stored(self.updates) | self.objective.to_stored()
        stored |= _PRESENT_RULES if self.kept == KeptRules() else {}
        return stored | (_to_stored(self.script) if self.script else {})

    def changes_to(self, new: "Identity") -> str:
        """Return a line for each setting that differs, apart from a script's choices."""
        both_know_weights = self.weights and new.weights
        old, new = (
            replace(each, script=None, weights=each.weights if both_know_weights else None) for each in (self, new)
        )
        was, now = old.to_stored(), new.to_stored()
        if not (_CODE in was and _CODE in now):
            was.pop(_CODE, None)
            now.pop(_CODE, None)
        return differences(was, now)

    def script_changes_to(self, new: "Identity") -> str:
        return differences(_to_stored(self.script), _to_stored(new.script)) if self.script and new.script else ""

    def is_same_run(self, other: "Identity") -> bool:
        return not self.changes_to(other) and not self.script_changes_to(other)

    def as_branch(self, branch: "Identity") -> "Identity":
        """Return this parent's identity with the branch's choices in all that a branch may change."""
        objective = branch.objective if self.objective.is_plain and branch.objective.is_plain else self.objective
        objective = replace(objective, code=branch.objective.code)
        script = self.script
        if script and branch.script:
            script = replace(branch.script, objective=script.objective, frozen_weights=script.frozen_weights)
        return replace(self, updates=branch.updates, weights=branch.weights, objective=objective, script=script)


def refuse_changes(where: Path, old: Identity, new: Identity) -> None:
    if changes := old.changes_to(new):
        raise UserError(
            f"{where} was trained with other settings:\n{changes}Restore them to resume. "
            "Or take a new output_dir, with branch_from_checkpoint to go on under another rate, length or code, or "
            "with init_from_checkpoint to start a new stage from its weights."
        )


def refuse_another_script(where: Path, old: Identity, new: Identity) -> None:
    if changes := old.script_changes_to(new):
        raise UserError(
            f"{where} was trained under other choices of a Python script, which a recipe does not hold:\n{changes}"
            "Go on in the way that began it, or start a new stage from its weights with init_from_checkpoint."
        )
