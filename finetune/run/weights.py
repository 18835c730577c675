"""Loading a run's weights: those of step 0, of a checkpoint, or of its finished model."""

from functools import partial
from typing import Any

import torch

from finetune.learner.learner import Learner
from finetune.learner.state import TrainState
from finetune.models.adapter import adapter_folder
from finetune.models.checkpoint.format import Checkpoint, checkpoint_path, named_checkpoint
from finetune.models.checkpoint.storage import read_weight
from finetune.models.checkpoint.writer import verified
from finetune.models.identity import config_in
from finetune.models.model import open_saved
from finetune.models.shards import Shard, local, shard_of
from finetune.models.weight_files import grown_rows
from finetune.models.weights import Source
from finetune.run import identity, resuming
from finetune.run.assembly import Run
from finetune.support.console import log


def resumed_checkpoint(run: Run) -> Checkpoint | None:
    """The newest whole one of the run. A branch that has none yet takes its parent's state, as a run of its own."""
    if own := resuming.find_checkpoint(run.job.recipe, run.folder.path, run.world):
        identity.refuse_changes(own.path, own.manifest["identity"], run.start.identity)
        return own
    if not (parent := run.start.origin.parent) or not run.job.recipe.branch_from_checkpoint:
        return None
    no_best = dict.fromkeys(("best_metric", "best_step", "best_elsewhere"))
    fresh = {"wandb_id": None, "trainer": parent.manifest["trainer"] | no_best | {"callbacks": {}, "seconds": 0.0}}
    return Checkpoint(verified(parent, run.world).path, parent.manifest | fresh)


def exported_checkpoint(run: Run) -> Checkpoint | None:
    """The checkpoint of a finished run's exported weights, if it is still there."""
    stored = run.folder.metadata()
    path = checkpoint_path(run.folder.path, stored.get("exported_step", stored["step"]))
    return named_checkpoint(path) if path.is_dir() else None


def starting_value(start: Source | Checkpoint, name: str, parameter: torch.Tensor, shard: Shard) -> torch.Tensor:
    """A part of a weight at step 0."""
    if isinstance(start, Source):
        return shard.crop(start.rows(name, parameter, shard.rows))
    stored = start.weight_shapes[name][0]
    return shard.crop(grown_rows(partial(read_weight, start, name), stored, len(parameter), shard.rows))


def _has_grown(checkpoint: Checkpoint, name: str, parameter: torch.Tensor) -> bool:
    """Whether this is the embedding or the head, and a new stage has added tokens."""
    rows, *rest = checkpoint.weight_shapes.get(name, [0])
    config = config_in(checkpoint.manifest["identity"])
    vocabulary = config.get("text_config", config).get("vocab_size")
    return rows == vocabulary and rows < len(parameter) and rest == list(parameter.shape[1:])


class Weights:
    """It remembers which of them the model holds, so that `evaluate` and `save_model` load only what they must."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.step: int | None = None  # theirs, unless it is the one that training has reached
        self.are_behind = False  # whether they are the starting weights of a run that is further on

    def load_checkpoint(self, checkpoint: Checkpoint, optimizer: Any = None) -> None:
        """Also fill the optimizer, if one is given. The weights that an adapter freezes come from the source."""
        run, engine, source = self.run, self.run.engine, self.run.start.source
        engine.allocate(run.job.recipe.offloads)
        own = engine.own_parameters
        if source:
            run.world.each(
                lambda: source.load_into({name: p for name, p in engine.parameters.items() if name not in own})
            )
        grown = {} if optimizer else {name: p for name, p in own.items() if _has_grown(checkpoint, name, p)}
        for name, parameter in grown.items():
            local(parameter).copy_(starting_value(checkpoint, name, parameter, shard_of(parameter)))
        run.world.each(lambda: TrainState({k: p for k, p in own.items() if k not in grown}, optimizer).load(checkpoint))

    def _parent(self) -> Checkpoint:
        parent = self.run.start.origin.parent or named_checkpoint(self.run.job.recipe.parent_checkpoint or "")
        return verified(parent, self.run.world)

    def load_start(self, optimizer: Any = None) -> None:
        """Those of step 0: the source model's, or an earlier stage's."""
        recipe, start = self.run.job.recipe, self.run.start
        if start.source and not recipe.parent_checkpoint:
            self.run.learner.load(start.source.read)
            return
        self.load_checkpoint(parent := self._parent(), optimizer)
        if recipe.init_from_checkpoint:
            log.info(
                f"Starting a new stage from {parent.path}. The steps and the data start again from their beginning; "
                "branch_from_checkpoint would go on from its place."
            )
            identity.note_new_config(parent, start.identity)

    def copy_start_into(self, other: Learner) -> None:
        source, stage = self.run.start.source, self.run.job.recipe.init_from_checkpoint and self._parent()

        def read(name: str, parameter: torch.Tensor) -> torch.Tensor:
            start = stage if stage and name in stage.weight_shapes else source
            assert start
            return starting_value(start, name, parameter, shard_of(parameter))

        other.load(read)

    def load_newest(self) -> None:
        """Those that the run has reached in earlier attempts."""
        run, self.are_behind = self.run, False
        if not (own := run.world.first(lambda: resuming.earlier(run.job.recipe, run.folder))):
            self.load_start()
            self.step = 0
            return
        identity.refuse_changes(own["path"], own["identity"], run.start.identity)
        self.step = own.get("exported_step", own["step"])
        # A checkpoint has a finished run's weights unrounded.
        if checkpoint := exported_checkpoint(run) if own.get("state") == "finished" else named_checkpoint(own["path"]):
            self.load_checkpoint(verified(checkpoint, run.world))
        else:
            folder = adapter_folder(run.folder.path) or run.folder.path
            run.learner.load(open_saved(folder, run.learner.exporter.base, run.job.recipe.cache_dir).read)

    def ensure(self, newest: bool) -> None:
        """Load the newest, or else the starting ones, unless those or later ones are there."""
        if newest and (self.are_behind or not self.run.engine.parameters):
            self.load_newest()
        elif not self.run.engine.parameters:
            self.load_start()
            self.are_behind = bool(self.run.start.origin.earlier)
