"""Writes what a run records of itself: a snapshot at the start of each attempt, its provenance and its final model."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from finetune.config.files import dump_recipe
from finetune.config.layout import batch_flags
from finetune.data.shards.listing import HELD_OUT_RECORDS, MANIFEST
from finetune.learner.learner import Learner
from finetune.models.adapter import shared_keys
from finetune.models.build import outline_of
from finetune.models.checkpoint.format import Checkpoint, checkpoint_path, list_checkpoints
from finetune.models.export.files import LINKED_BASE, Provenance, model_damage
from finetune.models.export.tensors import exported_from, surviving_update
from finetune.models.export.writing import write_export
from finetune.models.lora import lora_modules
from finetune.models.vocabulary import untrained_tokens
from finetune.run.checkpoints import remove_unfinished_saves, stored_work
from finetune.run.checks import check_disk
from finetune.run.folder import RunFolder
from finetune.run.identity import Identity
from finetune.run.own_data import inputs_of
from finetune.run.resolve import sampled_ids
from finetune.run.run import Run
from finetune.run.snapshot import hardware, take_snapshot
from finetune.support.console import command, log
from finetune.support.errors import UserError
from finetune.support.files import atomic_file, digest, write_lines, write_text
from finetune.support.secrets import redact

_LARGE_ROUNDING_ERROR = 0.25  # This is a share of the size of the update that training made.


def begin_attempt(
    run: Run, identity: Identity, learner: Learner, folder: RunFolder, resumed: Checkpoint | None
) -> None:
    """Tidy the folder, check the disk, and write the snapshot and the resolved recipe. All ranks call it together."""
    world = learner.world
    of_this_node = hardware() if world.launch.local_rank == 0 else None
    nodes = [node for node in world.gather(of_this_node) if node]
    first_step = resumed.step if resumed else 0

    def begin() -> None:
        remove_unfinished_saves(folder.path)
        _forget_stale_metrics(run, identity, folder, first_step)
        check_disk(run, first_step)
        if run.model.base and not resumed:
            _note_untrained_turn_tokens(run)
        folder.begin(take_snapshot() | {"nodes": nodes} | _describe_attempt(run, identity, learner, first_step))
        if resumed and resumed.manifest["wandb_id"] and not folder.metadata()["wandb"]:
            folder.update(wandb={"id": resumed.manifest["wandb_id"]})
        # With the batch stated once, the file gives the same steps on any layout.
        batch = {"global_batch_size": run.layout.batch, "per_device_train_batch_size": None}
        _keep_held_out(run, folder)
        write_text(folder.recipe_file, dump_recipe(run.recipe.without_secrets() | batch))

    world.first(begin)


def _keep_held_out(run: Run, folder: RunFolder) -> None:
    """Copy the held-out records of `data` into the run, so that `finetune eval` needs no cache."""
    if run.packed and run.packed.validation:
        folder.held_out.mkdir(exist_ok=True)
        for name in (MANIFEST, HELD_OUT_RECORDS):
            with (run.packed.folder / name).open("rb") as source, atomic_file(folder.held_out / name) as copy:
                shutil.copyfileobj(source, copy)


def _started_from(run: Run) -> dict[str, str | None]:
    """Name the model of step 0 so that it can be found again, with the Hub's commit of its base if it has one."""
    name = str(run.start.parent.path) if run.start.parent else run.recipe.init_from_adapter or run.model.name
    path = Path(name).expanduser()
    base = run.model.base
    is_from_hub = base and not Path(base.name).expanduser().exists()
    return {
        "model": str(path.resolve()) if path.exists() else name,
        "base": base.name if base else None,
        "commit": base.folder().name if base and is_from_hub else None,
    }


def _forget_stale_metrics(run: Run, identity: Identity, folder: RunFolder, first_step: int) -> None:
    """Drop the stored metrics that do not belong to the run as it now goes on."""
    stored = folder.metadata()
    is_another = bool(stored) and not Identity.from_stored(stored["identity"]).is_same_run(identity)
    if folder.metrics() and (is_another or not run.start.earlier) and not list_checkpoints(folder.path):
        log.warning(
            f"The earlier attempt left no checkpoint in {folder.path}, so this one starts from step {first_step}."
        )
        write_text(folder.metrics_file, "")
    if stored.get("validation_fingerprint", run.validation_fingerprint) != run.validation_fingerprint:
        # The first step's validation must not be taken for one on the new data.
        lines = [line for line in folder.metrics() if line["step"] < first_step or "eval_loss" not in line]
        write_lines(folder.metrics_file, lines)


def _note_untrained_turn_tokens(run: Run) -> None:
    tokens = untrained_tokens(run.model, sampled_ids(run.train))
    if not tokens:
        return
    outcome = "The model must first learn them, so an instruct model may be the better start."
    if run.spec.adapter and run.shape.head_trains:
        outcome = "So the embedding and the head train whole beside the adapter."
    elif run.spec.adapter:
        outcome = "This adapter cannot train them, and may never learn to stop. Start from the instruct model."
    log.warning(f"The data uses {', '.join(tokens)}, whose embeddings look untrained, as in a base model. {outcome}")


def _describe_attempt(run: Run, identity: Identity, learner: Learner, first_step: int) -> dict[str, Any]:
    nccl = torch.cuda.nccl.version() if learner.world.device.type == "cuda" else None
    return {
        "nccl": ".".join(map(str, nccl)) if nccl else None,
        "torch_cuda": torch.version.cuda,
        "layout": {**asdict(run.layout), "data": run.layout.data, "offload": run.recipe.offloads},
        "kernel": learner.kernel_description,
        "memory_levels": list(learner.memory.levels),
        "chunk_tokens": learner.memory.chunk_tokens,
        "inputs": redact(
            [each for data in run.train for shards in data.shards.manifests() for each in inputs_of(shards)]
        ),
        "started_from": redact(_started_from(run)),
        "data_fingerprint": [dataset.index.fingerprint for dataset in run.train],
        "validation_fingerprint": run.validation_fingerprint,
        "validates_by_cross_entropy": run.objective.for_validation().is_plain,
        "measures": [asdict(measure) for measure in run.objective.measures],
        "identity": identity.to_stored(),
        "batch_flags": batch_flags(run.recipe),
        "resumed_from_step": first_step,
        "steps": run.schedule.steps,
    }


def provenance_of(run: Run, step: int) -> Provenance:
    """Return what a saved model says of its origin. Its owner is this run, in this folder."""
    recipe = run.recipe
    identity = run.identity
    base = run.model.base.name if run.model.base else recipe.model_name_or_path
    summary = {
        "base model": base,
        "parent model": None if base == recipe.model_name_or_path else recipe.model_name_or_path,
        "parent checkpoint": recipe.parent_checkpoint,
        "config overrides": recipe.config_overrides or None,
        "parent adapter": recipe.init_from_adapter,
        "datasets": recipe.data or recipe.tokenized_mds_train,
        "objective": None if recipe.objective_name == "sft" else recipe.objective_name,
        **{key.removesuffix("_name_or_path"): name for key, name in recipe.other_models.items()},
        "longest training document": run.longest_document,
        "data": identity.order.datasets,
        "global_batch_size": identity.order.global_batch_size,
        "learning_rate": identity.updates.learning_rate,
        "steps": identity.updates.steps,
    }
    owner = digest([identity.to_stored(), str(Path(recipe.output_dir).expanduser().resolve())])
    return Provenance(owner, step, redact(summary))


def finish_run(run: Run, learner: Learner, folder: RunFolder, step: int, exported_step: int) -> None:
    """Export the model, measure what rounding has left of the update, and mark the run finished."""
    world = learner.world
    learner.saver.export(folder.path, provenance_of(run, exported_step))
    rounding = learner.saver.export_rounding
    parent = run.start.parent
    has_its_start = not run.start.has_lost_its_parent and (not parent or parent.path.is_dir())
    survival = {}
    if rounding.dtype != torch.float32 and all(world.gather(has_its_start)):
        survival = surviving_update(learner.trained_parameters, run.model.weights.read, rounding, world)
    if survival and not rounding.stochastic and survival["error"] > _LARGE_ROUNDING_ERROR:
        checkpoint = checkpoint_path(folder.path, exported_step)
        again = command(
            "export", checkpoint, "--export_rounding", "stochastic", "--output_dir", folder.path / "stochastic"
        )
        dtype = str(rounding.dtype).removeprefix("torch.")
        ending = f": {again}" if checkpoint.is_dir() else "."
        log.warning(
            f"Rounding to {dtype} kept {survival['along']:.0%} of the update that training made, "
            f"with an error of {survival['error']:.0%} of its size. export_rounding stochastic keeps it{ending}"
        )
    update = survival or None
    world.first(lambda: folder.update(state="finished", step=step, exported_step=exported_step, exported_update=update))
    log.info(f"Finished. The model is in {folder.path}")
    if advice := _serving_advice(run, folder):
        log.info(advice)
    if world.rank == 0:
        _say_what_next(run, folder, exported_step)


def _say_what_next(run: Run, folder: RunFolder, exported_step: int) -> None:
    name = "reward" if run.recipe.scorer else "loss"
    values = {line["step"]: line[f"eval_{name}"] for line in folder.metrics() if f"eval_{name}" in line}
    if exported_step and 0 in values and exported_step in values:
        log.info(f"The held-out {name} went from {values[0]:.4f} before training to {values[exported_step]:.4f}.")
    if not run.packed:
        return
    documents = run.packed.manifest.get("documents")
    about_a_document = ("--document", documents[0]["name"]) if documents else ()
    commands = [command("chat", folder.path, *about_a_document)]
    if run.packed.validation and not run.recipe.scorer:
        commands.append(command("eval", folder.path))
    commands.append(command("report", folder.path))
    commands.append(
        command("export", folder.path, "--output_dir", f"{folder.path}-model") + "  # The model alone, to share."
    )
    log.info("\n  ".join(["Next:", *commands]))


def _adapts_shared_keys(run: Run) -> bool:
    shared = shared_keys(run.spec.text)
    if not shared:
        return False
    adapted = lora_modules(outline_of(run.spec))
    return any(name.endswith(shared) for name in adapted)


def _serving_advice(run: Run, folder: RunFolder) -> str | None:
    """Say how to serve an adapter that a server would get wrong beside the original base model."""
    if not run.spec.adapter:
        return None
    if _adapts_shared_keys(run):
        merged = folder.path / "merged"
        return (
            f"Serve this family's adapter merged: {command('export', folder.path, '--merge', '--output_dir', merged)}"
        )
    if (base := folder.path / LINKED_BASE).is_dir():
        return f"Give a server {base} as this adapter's base model. It has the weights and stop ids that training saw."
    return None


def mend_export(run: Run, folder: RunFolder) -> bool:
    """Export a finished run again if its model is gone or cut short. Returns whether it was."""
    problem = model_damage(folder.path)
    if not problem:
        return False
    finished = stored_work(run.recipe, folder)
    checkpoint = finished and finished.checkpoint()
    if not checkpoint:
        raise UserError(
            f"The run in {folder.path} is finished, but its model is damaged ({problem}), and its last checkpoint "
            "is gone too. Restore either from a backup, or train again with a new output_dir."
        )
    log.warning(f"The run's model is damaged ({problem}), so it is exported again from {checkpoint.path}.")
    recipe = run.recipe
    weights = exported_from(checkpoint, recipe.export_dtype, recipe.export_rounding)
    write_export(weights, folder.path, Provenance.of(checkpoint), run.model.base_folder, recipe.cache_dir)
    return True
