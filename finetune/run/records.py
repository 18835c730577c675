"""What a run writes about itself: its snapshot at the start of an attempt, and its part of each manifest."""

import dataclasses
from typing import Any

import torch

from finetune.config.files import dump_recipe
from finetune.config.layout import batch_flags
from finetune.models.checkpoint.format import Checkpoint, clear_staging, list_checkpoints
from finetune.models.config import source_folder
from finetune.models.identity import SCRIPT
from finetune.models.weight_files import SourceWeights
from finetune.run import resuming
from finetune.run.assembly import Run
from finetune.run.resolve import check_disk
from finetune.run.run import Job
from finetune.run.snapshot import hardware, take_snapshot
from finetune.run.tokens import untrained_markers
from finetune.support.console import log
from finetune.support.files import digest, write_lines, write_text
from finetune.support.secrets import redact


def begin_attempt(run: Run, resumed: Checkpoint | None) -> None:
    """Tidy the folder, check the disk, and write the snapshot and the resolved recipe. All ranks call it together."""
    nodes = [node for node in run.world.gather(hardware() if run.world.launch.local_rank == 0 else None) if node]
    run.world.first(lambda: _begin(run, resumed, nodes))


def _note_markers(job: Job, weights: SourceWeights) -> None:
    if markers := untrained_markers(job.spec, job.train, source_folder(job.recipe, job.recipe.tokenizer_name), weights):
        outcome = "The model must first learn them, so an instruct model may be the better start."
        if job.spec.adapter and job.shape.head_trains:
            outcome = "So the embedding and the head train whole beside the adapter."
        elif job.spec.adapter:
            outcome = "This adapter cannot train them, and may never learn to stop. Start from the instruct model."
        log.warning(
            f"The data uses {', '.join(markers)}, whose embeddings look untrained, as in a base model. {outcome}"
        )


def _begin(run: Run, resumed: Checkpoint | None, nodes: list[dict[str, Any]]) -> None:
    job, recipe, folder, first_step = run.job, run.job.recipe, run.folder, resumed.step if resumed else 0
    for path in clear_staging(folder.path):
        log.warning(f"Removed {path.name}, a save that was cut short.")
    is_another = folder.metadata().get("identity", run.start.identity) != run.start.identity
    if folder.metrics() and (is_another or not run.start.origin.earlier) and not list_checkpoints(folder.path):
        log.warning(
            f"The earlier attempt left no checkpoint in {folder.path}, so this one starts from step {first_step}."
        )
        write_text(folder.metrics_file, "")
    if folder.metadata().get("validation_fingerprint", job.validation_fingerprint) != job.validation_fingerprint:
        lines = [line for line in folder.metrics() if line["step"] < first_step or "eval_loss" not in line]
        write_lines(folder.metrics_file, lines)  # so that this step's validation is not taken for one on the new data
    check_disk(job, folder, first_step)
    if run.start.source and run.learner.tokenizer is not None and not resumed:
        _note_markers(job, run.start.source.base)
    nccl = torch.cuda.nccl.version() if run.world.device.type == "cuda" else None
    folder.begin(
        {
            **take_snapshot(),
            "nccl": ".".join(map(str, nccl)) if nccl else None,
            "torch_cuda": torch.version.cuda,
            "nodes": nodes,
            "layout": {**dataclasses.asdict(job.layout), "data": job.layout.data, "offload": recipe.offloads},
            "kernel": run.engine.backend.description,
            "memory_levels": list(run.engine.decoder.memory.levels),
            "chunk_tokens": job.planner.chunk_tokens,
            "data_fingerprint": [dataset.index.fingerprint for dataset in job.train],
            "validation_fingerprint": job.validation_fingerprint,
            "identity": run.start.identity,
            "batch_flags": batch_flags(recipe),
            "resumed_from_step": first_step,
            "steps": job.schedule.steps,
        }
    )
    if resumed and resumed.manifest["wandb_id"] and not folder.metadata()["wandb"]:
        folder.update(wandb={"id": resumed.manifest["wandb_id"]})
    # With the batch stated once, the file gives the same steps on any layout.
    batch = {"global_batch_size": job.layout.batch, "per_device_train_batch_size": None}
    write_text(folder.recipe_file, dump_recipe(redact(recipe.model_dump() | batch)))


def describe_weights(run: Run, step: int) -> dict[str, Any]:
    """What a checkpoint's manifest and the export need to know of the run."""
    recipe, identity = run.job.recipe, run.start.identity
    summary = {
        "base model": recipe.model_name_or_path,
        "parent checkpoint": recipe.parent_checkpoint,
        "config overrides": recipe.config_overrides or None,
        "datasets": recipe.tokenized_mds_train,
        "objective": None if recipe.objective_name == "sft" else recipe.objective_name,
        **{key.removesuffix("_name_or_path"): name for key, name in recipe.other_models.items()},
        "longest training document": run.job.longest_document,
        **{key: identity[key] for key in ("data", "global_batch_size", "learning_rate", "steps")},
    }
    return {
        "step": step,
        "identity": identity,
        "batch_flags": batch_flags(recipe),
        "run": digest(
            [{k: x for k, x in identity.items() if not k.startswith(SCRIPT)}, str(run.folder.path.resolve())]
        ),
        "origin": resuming.origin(recipe),
        "export_dtype": run.job.export_dtype,
        "export_rounding": recipe.export_rounding,
        "summary": redact(summary),
    }
