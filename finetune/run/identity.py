"""A run's identity: all that decides its steps. Data and weights are named by their content, so they may move."""

import json
from pathlib import Path
from typing import Any

from finetune.config.rules import FIRST_RULES, RULES, SECOND_RULES
from finetune.models.checkpoint.format import Checkpoint
from finetune.models.identity import SCRIPT, changes, describe_model
from finetune.run.run import Job
from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.files import digest
from finetune.support.secrets import redact

WEIGHTS = "starting weights"
_DECISIVE = (
    "seed", "prefix_group_size", "token_scaled_loss", "learning_rate", "lr_scheduler_type", "min_lr_ratio",
    "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "max_grad_norm",
)  # fmt: skip
# What a branch may change. The rest decides the order of the data, or what the weights mean.
_FREE_IN_A_BRANCH = (
    *_DECISIVE[2:], WEIGHTS, "steps", "warm-up steps", "decay steps", "teacher", "reference", "sampler",
    "selection_scheme", "selection_ratio", "script optimizer", "script methods",
)  # fmt: skip


def describe(job: Job, rules: int, names: dict[str, Any]) -> dict[str, Any]:
    """`names` has those of the starting weights, and of any second model by its role."""
    recipe, second = job.recipe, job.second and job.objective.second_model
    described = {
        "data": [f"{d.index.fingerprint} ({len(d.shards)} rows)" for d in job.train],
        "rows per epoch": job.order.counts,
        "apply_instruct_masks": [dataset.use_mask for dataset in job.train],
        **{key: names.get(key) for key in (WEIGHTS, *([second.role] if second else []))},
        **describe_model(job.spec),
        "global_batch_size": job.layout.batch,
        "steps": job.schedule.steps,
        "warm-up steps": job.schedule.warmup,
        **{key: getattr(recipe, key) for key in _DECISIVE},
    }
    if rules == RULES:
        described["rules"] = rules
    if job.order.shares:
        described["shares of the loss"] = job.order.shares
    if job.schedule.decay:
        described["decay steps"] = job.schedule.decay
    settings = {key: x for key, x in redact(recipe.objective_settings).items() if key not in recipe.other_models}
    if recipe.objective_name in ("sft", "selective"):
        described |= settings
    else:
        described |= {"objective": recipe.objective_name} | {f"objective's {key}": x for key, x in settings.items()}
    if rules > FIRST_RULES and (recipe.prefix_group_size > 1 or job.order.keeps_units):
        labels = [(d.index.row_groups().tolist(), d.index.row_units(named_only=False).tolist()) for d in job.train]
        described["groups of rows"] = digest(labels)
    return dict(json.loads(json.dumps(described)))


def rules_of(identity: dict[str, Any]) -> int:
    """The first two releases did not store the number."""
    grouped_by_the_first = identity.get("prefix_group_size", 1) > 1 and "groups of rows" not in identity
    return int(identity.get("rules", FIRST_RULES if grouped_by_the_first else SECOND_RULES))


def refuse_changes(where: Path, old: dict[str, Any], new: dict[str, Any]) -> None:
    if differences := changes(old, new):
        raise UserError(
            f"{where} was trained with other settings:\n{differences}Restore them to resume. "
            "Or take a new output_dir, with branch_from_checkpoint to go on under another rate or length, or with "
            "init_from_checkpoint to start a new stage from its weights."
        )


def refuse_another_script(where: Path, old: dict[str, Any], new: dict[str, Any], is_branch: bool = False) -> None:
    was, now = ({k: v for k, v in x.items() if not (is_branch and k in _FREE_IN_A_BRANCH)} for x in (old, new))
    if differences := changes(was, now, SCRIPT):
        raise UserError(
            f"{where} was trained under other choices of a Python script, which a recipe does not hold:\n{differences}"
            "Go on in the way that began it, or start a new stage from its weights with init_from_checkpoint."
        )


def check_branch(parent: Checkpoint, new: dict[str, Any]) -> None:
    was, now = ({k: v for k, v in x.items() if k not in _FREE_IN_A_BRANCH} for x in (parent.manifest["identity"], new))
    if differences := changes(was, now):
        raise UserError(
            f"A branch goes on with the model and the data of {parent.path}, but these differ:\n{differences}"
            "Restore them, or start a new stage from its weights with init_from_checkpoint."
        )
    if new["steps"] <= parent.step:
        raise UserError(
            f"{parent.path} is at step {parent.step}, and the branch would end at step {new['steps']}. "
            "max_steps and num_train_epochs count from the start of the first run, so raise them."
        )
    if parent.manifest["identity"]["warm-up steps"] <= parent.step < new["warm-up steps"]:
        log.warning(
            f"{parent.path} is past its warm-up, but the branch's lasts until step {new['warm-up steps']}, so the rate "
            "will dip. Set warmup_steps to the parent's to avoid that."
        )


def check_same_adapter(stage: Checkpoint, new: dict[str, Any]) -> None:
    """With other modules or another scale, an adapter would silently lose what it has learnt."""
    if differences := changes(stage.manifest["identity"], new, "adapter "):
        raise UserError(
            f"{stage.path} holds an adapter with other settings:\n{differences}"
            "Give the same ones. Or export it, and give that as init_from_adapter, which takes them from there."
        )


def note_new_config(stage: Checkpoint, new: dict[str, Any]) -> None:
    if differences := changes(stage.manifest["identity"], new, "config "):
        log.info(f"This stage changes the config:\n{differences.rstrip()}")
