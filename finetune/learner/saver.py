"""Writes a Learner's sharded weights as a checkpoint or as an export. All ranks call each method together."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from finetune.config.layout import Layout
from finetune.config.recipe import Recipe
from finetune.engine.engine import Engine
from finetune.learner.optimizer import describe_optimizer, state_tensors
from finetune.learner.random_state import random_state
from finetune.models.checkpoint.format import ASSETS, FORM, read_form
from finetune.models.checkpoint.writer import PendingCheckpoint
from finetune.models.config import export_dtype
from finetune.models.export.assets import build_assets
from finetune.models.export.files import ExportPlace, Provenance, staged_export, write_model
from finetune.models.export.tensors import ExportedWeights, export_from_ranks
from finetune.models.export.writing import write_export
from finetune.models.model import Model
from finetune.models.rounding import Rounding
from finetune.support.errors import NotFinite
from finetune.support.folders import Replaceable, refuse_contents


class Saver:
    """`source` gives the small files that go beside the weights, and `engine` holds the weights."""

    def __init__(self, source: Model, recipe: Recipe, layout: Layout, engine: Engine) -> None:
        self._source = source
        self._recipe = recipe
        self._layout = layout
        self._engine = engine
        self._world = engine.mesh.world
        self._assets: dict[str, bytes] | None = None

    def read_assets(self) -> dict[str, bytes]:
        """Return the small files. They are read once, and only rank 0 has their content."""
        if self._assets is None:
            built: dict[str, bytes] = {}

            def build() -> dict[str, bytes]:
                built.update(build_assets(self._source, "bfloat16" if self._recipe.bf16 else "float32"))
                return {name: data if name == FORM else b"" for name, data in built.items()}

            self._assets = self._world.first(build) | built
        return self._assets

    @property
    def export_rounding(self) -> Rounding:
        dtype = getattr(torch, export_dtype(self._recipe, self._source.spec))
        in_float32 = frozenset(read_form(self.read_assets())["float32"])
        return Rounding(dtype, self._recipe.export_rounding == "stochastic", in_float32)

    def start_checkpoint(
        self,
        folder: Path,
        optimizer: torch.optim.Optimizer,
        provenance: Provenance,
        details: dict[str, Any],
        replaceable: Replaceable | None = None,
        in_background: bool = False,
    ) -> PendingCheckpoint:
        """Begin to write the weights and the optimizer's state. The folder appears when the result is committed.

        Args:
            details: More for the manifest.
            replaceable: Says which files of an existing folder may be replaced. By default none may.
            in_background: If True, training may go on before the commit.
        """
        world = self._world
        parameters = self._finite_parameters(provenance)
        assets = self.read_assets()
        small_files = {f"random-{world.rank:05}.json": json.dumps(random_state(world.device)).encode()}
        if world.rank == 0:
            small_files |= {f"{ASSETS}/{name}": data for name, data in assets.items()}
        manifest = provenance.to_manifest() | details
        manifest["export_dtype"] = export_dtype(self._recipe, self._source.spec)
        manifest["export_rounding"] = self._recipe.export_rounding
        manifest["optimizer"] = describe_optimizer(parameters, optimizer)
        tensors = state_tensors(parameters, optimizer)
        replaceable = replaceable or partial(refuse_contents, folder)
        return PendingCheckpoint(world, folder, tensors, small_files, manifest, replaceable, copy=in_background)

    def export(self, folder: Path, provenance: Provenance, check_folder: Callable[[], object] = lambda: None) -> None:
        """Write the present weights as a model or an adapter. `check_folder` refuses one that must not be written."""
        self._world.first(check_folder)
        base_folder = self._source.base_folder

        def write(weights: ExportedWeights) -> None:
            write_export(weights, folder, provenance, base_folder, self._recipe.cache_dir, check_folder)

        self._write_from_ranks(write, provenance)

    def export_adapter_alone(self, folder: Path, step: int) -> None:
        """Write the adapter into a new folder, without any base model beside it, for a server that has the base."""
        provenance = Provenance("", step, {})

        def write(weights: ExportedWeights) -> None:
            with staged_export(folder, lambda: None) as staging:
                write_model(ExportPlace(staging, folder), weights.tensors(), weights.assets, provenance)

        self._write_from_ranks(write, provenance)

    def _write_from_ranks(self, write: Callable[[ExportedWeights], None], provenance: Provenance) -> None:
        parameters = self._finite_parameters(provenance)
        holders = self._layout.holders
        export_from_ranks(parameters, self._world, holders, self.read_assets(), self.export_rounding, write)

    def _finite_parameters(self, provenance: Provenance) -> dict[str, torch.nn.Parameter]:
        """Return the parameters that are saved, and refuse if any of their values is not finite."""
        if not self._engine.weights_are_finite():
            raise NotFinite(
                f"The weights after step {provenance.step} are not finite, so they were not saved, and any earlier "
                "save is as it was."
            )
        return self._engine.own_parameters
