"""One attempt at a run: from claiming its folder and loading its state, to its checkpoints and its final state."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator
from typing import Any

import torch

from finetune.console import log, size
from finetune.errors import UserError
from finetune.launch import Launch
from finetune.layout import batch_flags, resolve_layout
from finetune.model.spec import source_folder
from finetune.model.weights import SourceWeights, empty_model, local, local_rows
from finetune.parallel.ring import load_library
from finetune.parallel.world import World
from finetune.recipe import Recipe
from finetune.recipe_files import dump_recipe
from finetune.runs import checkpoints
from finetune.runs.checkpoints import Checkpoint, named_checkpoint
from finetune.runs.diagnosis import ATTEMPT_MARK
from finetune.runs.folder import RunFolder
from finetune.runs.secrets import redact
from finetune.runs.snapshot import hardware, take_snapshot
from finetune.storage import read_json, write_text
from finetune.training import resume
from finetune.training.assets import build_assets
from finetune.training.engine import Engine
from finetune.training.export import export_live, surviving_update
from finetune.training.job import checked_tokenizer, prepare
from finetune.training.state import count_updates, named_state, restore_random, set_updates
from finetune.training.supervision import supervised
from finetune.training.tensor_files import load_tensors


class Attempt:
    def __init__(self, recipe: Recipe, launch: Launch) -> None:
        """Checks all that can be checked alone. Downloads and scans come here, so that no collective waits on them."""
        if not recipe.output_dir:
            raise UserError("No output_dir is set. Give --output_dir a new folder for the run.")
        self.recipe, self.folder = recipe, RunFolder(recipe.output_dir)
        self.folder.check_ours()
        earlier = resume.earlier(recipe, self.folder)
        layout = resolve_layout(recipe, launch.ranks, launch.local_ranks, resume.kept_batch(recipe, earlier))
        if layout.ring > 1:
            load_library()
        self.job = prepare(recipe, layout)
        self.tokenizer = checked_tokenizer(self.job)
        self.source: SourceWeights | None = None
        self.stage: Checkpoint | None = None
        self.identity = resume.identity(self.job, self._starting_weights(earlier))
        if earlier:
            resume.refuse_changes(earlier["path"], earlier["identity"], self.identity)
        self.resumed: Checkpoint | None = None
        self.assets: dict[str, bytes] = {}
        self.wandb_id: str | None = None

    def _starting_weights(self, earlier: dict[str, Any]) -> str:
        recipe = self.recipe
        if not recipe.init_from_checkpoint:
            self.source = SourceWeights(source_folder(recipe, weights=True))
            self.source.check(empty_model(self.job.spec))
            return self.source.fingerprint()
        try:
            self.stage = named_checkpoint(recipe.init_from_checkpoint)
        except UserError:
            if not earlier:
                raise
            return str(earlier["identity"]["starting weights"])  # it has served its purpose, and may be gone
        return f"checkpoint {self.stage.manifest['checksum']}" + " with its optimizer" * recipe.init_optimizer_state

    @contextlib.contextmanager
    def claimed(self, world: World) -> Iterator[bool]:
        """Hold the folder, and yield whether its run is already finished."""
        try:
            world.first(self.folder.claim)
            stored = world.first(self.folder.metadata)
            if stored.get("state") == "finished":
                resume.refuse_changes(self.folder.path, stored["identity"], self.identity)
            yield stored.get("state") == "finished"
        finally:
            self.folder.release()

    @contextlib.contextmanager
    def running(self, engine: Engine) -> Iterator[None]:
        world = engine.world
        self.resumed = resume.find_checkpoint(self.recipe, self.folder.path, world)
        if self.resumed:
            resume.refuse_changes(self.resumed.path, self.resumed.manifest["identity"], self.identity)
        nodes = [node for node in world.gather(hardware() if world.launch.local_rank == 0 else None) if node]
        world.first(lambda: self._begin(engine, nodes))
        with supervised(world, self.folder):
            log.debug(ATTEMPT_MARK)
            yield

    @property
    def start(self) -> int:
        return self.resumed.step if self.resumed else 0

    def _begin(self, engine: Engine, nodes: list[dict[str, Any]]) -> None:
        job, run = self.job, self.folder.path
        for path in checkpoints.clear_staging(run):
            log.warning(f"Removed {path.name}, a save that was cut short.")
        if not self.resumed and self.folder.metrics():
            log.warning(f"The earlier attempt left no checkpoint in {run}, so this one starts from step 0.")
        needed = job.disk_bytes(self.start, len(checkpoints.list_checkpoints(run)))
        if needed > (free := shutil.disk_usage(run).free):
            raise UserError(
                f"The run needs {size(needed)} in {run}, which has {size(free)} free. "
                f"A checkpoint takes {size(job.checkpoint_bytes())}. "
                "Lower save_total_limit, free some space, or choose another output_dir."
            )
        self.assets = build_assets(job, self.tokenizer)
        nccl = torch.cuda.nccl.version() if engine.world.device.type == "cuda" else None
        self.folder.begin(
            {
                **take_snapshot(),
                "nccl": ".".join(map(str, nccl)) if nccl else None,
                "torch_cuda": torch.version.cuda,
                "nodes": nodes,
                "layout": {**dataclasses.asdict(job.layout), "data": job.layout.data, "offload": self.recipe.offloads},
                "kernel": engine.kernel,
                "memory_levels": list(engine.memory.levels),
                "data_fingerprint": [dataset.index.fingerprint for dataset in job.train],
                "validation_fingerprint": [[d.index.fingerprint for d in job.validation], self.recipe.max_eval_rows],
                "identity": self.identity,
                "batch_flags": batch_flags(self.recipe),
                "resumed_from_step": self.start,
                "steps": job.schedule.steps,
            }
        )
        # With the batch stated once, the file gives the same steps on any layout.
        batch = {
            "global_batch_size": job.layout.batch,
            "per_device_train_batch_size": None,
            "gradient_accumulation_steps": None,
        }
        write_text(run / "recipe.yaml", dump_recipe(redact(self.recipe.model_dump() | batch)))
        inherited = self.resumed.manifest["wandb_id"] if self.resumed else None
        self.wandb_id = (self.folder.metadata()["wandb"] or {}).get("id") or inherited

    def load(self, engine: Engine, optimizer: Any) -> None:
        """Fill the weights and the optimizer from the checkpoint, the earlier stage or the source model."""
        world, checkpoint = engine.world, self.resumed or self.stage
        if not checkpoint:
            source = self.source
            assert source
            world.each(lambda: source.load_into(engine.parameters))
            return
        if not self.resumed and (problem := resume.damage(checkpoint, world)):
            raise UserError(f"init_from_checkpoint {checkpoint.path} is damaged: {problem}. Use another checkpoint.")
        with_optimizer = self.resumed or self.recipe.init_optimizer_state
        world.each(
            lambda: load_tensors(checkpoint, named_state(engine.parameters, optimizer if with_optimizer else None))
        )
        if with_optimizer:
            set_updates(optimizer, checkpoint.manifest["optimizer_updates"])
        log.info(f"{'Resuming' if self.resumed else 'Starting a new stage'} from {checkpoint.path}")
        if not self.resumed:
            resume.note_new_config(checkpoint, self.identity)

    def restore_random(self, world: World) -> None:
        if self.resumed:
            name = f"random-{world.rank % self.resumed.manifest['ranks']:05}.json"
            restore_random(read_json(self.resumed.path / name), world.device)

    def manifest(self, step: int, optimizer: Any) -> dict[str, Any]:
        recipe = self.recipe
        summary = {
            "base model": recipe.model_name_or_path,
            "longest training document": self.job.longest_document,
            **{key: self.identity[key] for key in ("data", "global_batch_size", "learning_rate", "steps")},
        }
        return {
            "step": step,
            "optimizer_updates": count_updates(optimizer),
            "identity": self.identity,
            "batch_flags": batch_flags(recipe),
            "origin": resume.origin(recipe),
            "wandb_id": self.wandb_id,
            "export_dtype": recipe.export_dtype or self.job.spec.dtype,
            "summary": redact(summary),
        }

    def _starting_value(self, name: str, parameter: torch.Tensor) -> torch.Tensor:
        """This rank's rows of a weight at step 0."""
        if self.source:
            return self.source.read(name, local_rows(parameter))
        assert self.stage
        value = torch.empty_like(parameter.detach())
        load_tensors(self.stage, {f"weight/{name}": value})
        return local(value).cpu()

    def export(self, engine: Engine, about: dict[str, Any]) -> None:
        world, dtype, run = engine.world, about["export_dtype"], self.folder.path
        export_live(engine.parameters, world, self.job.layout.shards, run, self.assets, about)
        start_known = self.source or all(world.gather(bool(self.stage and self.stage.path.is_dir())))
        rounded = dtype != "float32" and start_known
        kept = surviving_update(engine.parameters, self._starting_value, dtype, world) if rounded else {}
        if kept and kept["error"] > 0.25:
            log.warning(
                f"Rounding to {dtype} kept {kept['along']:.0%} of the update that training made, with an error of "
                f"{kept['error']:.0%} of its size. To keep all of it, set export_dtype float32, "
                f"or run: finetune export {run} --export_dtype float32 --output_dir DIR"
            )
        world.first(lambda: self.folder.update(state="finished", step=about["step"], exported_update=kept or None))
        log.info(f"Finished. The model is in {run}")
