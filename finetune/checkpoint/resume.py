"""Where a run starts: which checkpoint, and whether the settings still describe the same run."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.checkpoint import format as checkpoints
from finetune.checkpoint.format import (
    BadCheckpoint,
    Checkpoint,
    list_checkpoints,
    named_checkpoint,
    open_checkpoint,
    readable,
)
from finetune.config.layout import batch_flags
from finetune.config.recipe import Recipe
from finetune.console import log
from finetune.errors import UserError
from finetune.planning.job import Job
from finetune.runs.folder import RunFolder
from finetune.storage import digest, set_aside

if TYPE_CHECKING:
    from finetune.parallel.world import World

VERSION_KEY = "identity version"
SCRIPT = "script "  # begins the keys for what a Python script decides. They are known only once `train` is called
_DECISIVE = (
    "seed", "prefix_group_size", "token_scaled_loss", "learning_rate", "lr_scheduler_type", "min_lr_ratio",
    "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "max_grad_norm",
)  # fmt: skip
# What a branch may change. The rest decides the order of the data, or what the weights mean.
_FREE_IN_A_BRANCH = (
    *_DECISIVE[2:], "starting weights", "steps", "warm-up steps", "decay steps", "teacher", "selection_scheme",
    "selection_ratio", "script optimizer", "script methods",
)  # fmt: skip


def identity(job: Job, weights: str, first_rule: bool, first_identity: bool, teacher: str | None) -> dict[str, Any]:
    """Everything that decides the steps. Data and weights are named by content, so they may move."""
    described = {
        "data": [f"{d.index.fingerprint} ({len(d.shards)} rows)" for d in job.train],
        "rows per epoch": job.order.counts,
        "apply_instruct_masks": [dataset.use_mask for dataset in job.train],
        "starting weights": weights,
        **{f"config {key}": value for key, value in job.spec.values.items()},
        "global_batch_size": job.layout.batch,
        "steps": job.schedule.steps,
        "warm-up steps": job.schedule.warmup,
        **{key: getattr(job.recipe, key) for key in _DECISIVE},
    }
    if not first_identity:
        described[VERSION_KEY] = 2
    if job.order.shares:
        described["shares of the loss"] = job.order.shares
    if job.schedule.decay:
        described["decay steps"] = job.schedule.decay
    if job.teacher:
        described |= {key: getattr(job.recipe, key) for key in ("selection_scheme", "selection_ratio")}
        described["teacher"] = teacher
    if job.spec.adapter:
        described |= {f"adapter {key}": value for key, value in job.spec.adapter.resolved.items()}
    if not first_rule and (job.recipe.prefix_group_size > 1 or job.order.keeps_units):
        labels = [(d.index.row_groups().tolist(), d.index.row_units(named_only=False).tolist()) for d in job.train]
        described["groups of rows"] = digest(labels)
    return dict(json.loads(json.dumps(described)))


def config_in(identity: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix("config "): value for key, value in identity.items() if key.startswith("config ")}


def _changes(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> str:
    keys = [key for key in old | new if key.startswith(prefix) and key.startswith(SCRIPT) == (prefix == SCRIPT)]
    return "".join(
        f"  {key}: was {old.get(key)}, is now {new.get(key)}\n" for key in keys if old.get(key) != new.get(key)
    )


def refuse_changes(where: Path, old: dict[str, Any], new: dict[str, Any]) -> None:
    if changes := _changes(old, new):
        raise UserError(
            f"{where} was trained with other settings:\n{changes}Restore them to resume. "
            "Or take a new output_dir, with branch_from_checkpoint to go on under another rate or length, or with "
            "init_from_checkpoint to start a new stage from its weights."
        )


def refuse_another_script(where: Path, old: dict[str, Any], new: dict[str, Any], is_branch: bool = False) -> None:
    was, now = ({k: v for k, v in x.items() if not (is_branch and k in _FREE_IN_A_BRANCH)} for x in (old, new))
    if changes := _changes(was, now, SCRIPT):
        raise UserError(
            f"{where} was trained under other choices of a Python script, which a recipe does not hold:\n{changes}"
            "Go on in the way that began it, or start a new stage from its weights with init_from_checkpoint."
        )


def check_branch(parent: Checkpoint, new: dict[str, Any]) -> None:
    was, now = ({k: v for k, v in x.items() if k not in _FREE_IN_A_BRANCH} for x in (parent.manifest["identity"], new))
    if changes := _changes(was, now):
        raise UserError(
            f"A branch goes on with the model and the data of {parent.path}, but these differ:\n{changes}"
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
    if changes := _changes(stage.manifest["identity"], new, "adapter "):
        raise UserError(
            f"{stage.path} holds an adapter with other settings:\n{changes}"
            "Give the same ones. Or export it, and give that as init_from_adapter, which takes them from there."
        )


def note_new_config(stage: Checkpoint, new: dict[str, Any]) -> None:
    if changes := _changes(stage.manifest["identity"], new, "config "):
        log.info(f"This stage changes the config:\n{changes.rstrip()}")


def origin(recipe: Recipe) -> str | None:
    """The checkpoint that the recipe names. Later ones record it, so that the same command does not go back again."""
    return str(Path(recipe.resume_from_checkpoint).expanduser().resolve()) if recipe.resume_from_checkpoint else None


def _candidates(recipe: Recipe, run: Path) -> list[Path]:
    """The checkpoints that the run might resume from, newest first."""
    if not recipe.resume_from_checkpoint:
        return list_checkpoints(run)
    own = [c.path for c in readable(list_checkpoints(run)) if c.manifest["origin"] == origin(recipe)]
    if own and not Path(recipe.resume_from_checkpoint).expanduser().exists():
        return own
    named = named_checkpoint(recipe.resume_from_checkpoint).path
    return own if named.resolve() in [path.resolve() for path in own] else [*own, named]


def earlier(recipe: Recipe, folder: RunFolder) -> dict[str, Any]:
    """The record of the work that this run continues: `identity`, `batch_flags` and `path`. Empty for a new run."""
    if folder.metadata().get("state") == "finished":
        return {**folder.metadata(), "path": folder.path}
    return next(({**c.manifest, "path": c.path} for c in readable(_candidates(recipe, folder.path))), {})


def refuse_another_run(folder: RunFolder, continued: dict[str, Any]) -> None:
    """Refuse to continue one run in the folder of another, whose metrics and model it would replace."""
    for own in readable(list_checkpoints(folder.path))[:1]:
        if changes := _changes(own.manifest["identity"], continued["identity"]):
            raise UserError(
                f"{folder.path} holds another run than the one that saved {continued['path']}:\n{changes}"
                "Choose a new output_dir, so that nothing is overwritten."
            )


def resumed_batch(recipe: Recipe, record: dict[str, Any]) -> int | None:
    """The batch of the run being resumed, unless its flags changed. On other ranks they would give another batch."""
    return record["identity"]["global_batch_size"] if record and record["batch_flags"] == batch_flags(recipe) else None


def damage(checkpoint: Checkpoint, world: "World") -> str | None:
    return next(filter(None, world.each(lambda: checkpoint.damage(world.rank, world.size))), None)


def find_checkpoint(recipe: Recipe, run: Path, world: "World") -> Checkpoint | None:
    """The newest whole checkpoint. Any that lie beyond it are kept under another name."""
    problems: dict[Path, str] = {}
    for path in world.first(lambda: _candidates(recipe, run)):
        try:
            checkpoint = world.first(lambda: open_checkpoint(path))  # noqa: B023 (called at once)
        except BadCheckpoint as error:
            problems[path] = str(error)
            continue
        if problem := damage(checkpoint, world):
            problems[path] = f"{path}: {problem}"
            continue
        world.first(lambda: _clear_the_way(run, checkpoint, problems))  # noqa: B023
        return checkpoint
    if problems:
        raise UserError(
            "No checkpoint is usable:\n"
            + "".join(f"  {problem}\n" for problem in problems.values())
            + "Restore one from a backup. To start again from step 0, move them away or choose a new output_dir."
        )
    return None


def _clear_the_way(run: Path, chosen: Checkpoint, problems: dict[Path, str]) -> None:
    foreign = chosen.path.resolve().parent != run.resolve()
    for path in list_checkpoints(run):
        if path in problems:
            log.warning(f"Passing over {problems[path]}. It is kept as {set_aside(path, 'damaged').name}.")
        elif foreign or checkpoints.step_of(path) > chosen.step:  # renamed, it is out of reach of pruning
            renamed = set_aside(path, "superseded")
            log.warning(f"Resuming from {chosen.path}, so {path.name} is kept as {renamed.name}.")


def advice_after_divergence(run: Path, recipe: Recipe) -> str:
    """How to go on with a lower rate. A run cannot change its own, so that takes a new folder."""
    flags = ["--learning_rate", f"{recipe.learning_rate / 3:.2g}", "--output_dir", f"{run}-lower"]
    start = "--init_from_checkpoint" if recipe.init_from_checkpoint else "--branch_from_checkpoint"
    flags += [word for path in list_checkpoints(run)[:1] for word in (start, str(path))]
    return f"To try a lower rate, run the same command with: {shlex.join(flags)}"
