"""The weights in the ranks' memory, as an export has them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from finetune.engine.engine import Engine
from finetune.engine.parallel.apply import compute_dtype
from finetune.models.config import export_dtype
from finetune.models.export.assets import FORM, Product, build_assets, read_form
from finetune.models.export.tensors import export_live
from finetune.models.export.writing import write_export
from finetune.models.rounding import Rounding
from finetune.models.shards import local, shard_of
from finetune.models.weight_files import SourceWeights


@dataclass(frozen=True)
class Exporter:
    """All ranks use it together."""

    engine: Engine
    product: Product

    @cached_property
    def assets(self) -> dict[str, bytes]:
        """The files beside the weights. Only rank 0 writes them. The others get their names, and the weights' form."""
        built: dict[str, bytes] = {}

        def build() -> dict[str, bytes]:
            built.update(build_assets(self.product))
            return {name: data if name == FORM else b"" for name, data in built.items()}

        return self.engine.mesh.world.first(build) | built

    @property
    def rounding(self) -> Rounding:
        recipe, kept = self.product.recipe, frozenset(read_form(self.assets)["float32"])
        dtype = getattr(torch, export_dtype(recipe, self.product.spec))
        return Rounding(dtype, recipe.export_rounding == "stochastic", kept)

    @property
    def base(self) -> str | None:
        """Where the source model's weights are, if they are at hand."""
        return str(self.product.stored.folder) if isinstance(self.product.stored, SourceWeights) else None

    def write(self, folder: Path, about: dict[str, Any]) -> None:
        cache_dir = self.product.recipe.cache_dir
        write = partial(write_export, folder=folder, about=about, home=folder, base=self.base, cache_dir=cache_dir)
        export_live(self.engine.own_parameters, self.engine.mesh, self.assets, self.rounding, write)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """For a while, give the weights the values that the export would have. The true ones wait on the host."""
        engine, rounding, dtype, true = self.engine, self.rounding, compute_dtype(self.product.recipe), {}
        try:
            for name, parameter in engine.own_parameters.items():
                if rounding.dtype_of(name) != torch.float32 or dtype != torch.float32:
                    true[name], shard = local(parameter).to("cpu", copy=True), shard_of(parameter)
                    local(parameter).copy_(rounding.apply(name, true[name], shard))
            engine.drop_gathered_weights()
            yield
        finally:
            engine.drop_gathered_weights()
            for name, values in true.items():
                local(engine.parameters[name]).copy_(values)
