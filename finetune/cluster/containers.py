"""This module makes the commands that run a job's ranks in a container, with Apptainer or Slurm's Pyxis plugin."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from finetune.config.recipe import Recipe
from finetune.data.shards.mixture import split_weight
from finetune.support.errors import UserError
from finetune.support.store import cache_root


def _is_local(name: str) -> bool:
    """Return whether a setting names a file. It may instead hold a Hub name, or a question too long for a path."""
    return os.path.exists(os.path.expanduser(name))


def _folders_of(recipe: Recipe) -> list[str]:
    """Return every path that a run reads or writes, apart from those that lie inside another of them."""
    from huggingface_hub.constants import HF_HOME, HF_HUB_CACHE

    datasets = [split_weight(entry)[0] for entry in (*recipe.tokenized_mds_train, *recipe.tokenized_mds_validation)]
    names = (*recipe.paths(), *datasets, HF_HOME, HF_HUB_CACHE)
    inputs = [Path(name).expanduser().absolute() for name in names if _is_local(name)]
    inputs.append(cache_root(recipe.cache_dir).absolute())
    run = Path(recipe.output_dir).expanduser().absolute()
    output = run if recipe.objective_name == "sft" else run.parent  # A second model's scores lie beside the run.
    paths = {Path.cwd(), output, *filter(Path.exists, inputs)}
    return sorted(str(path) for path in paths if paths.isdisjoint(path.parents))


@dataclass(frozen=True)
class Container:
    runtime: str  # The runtime is "apptainer" or "pyxis".
    image: str
    python: str  # This Python in the image has long-finetune installed.
    mounts: tuple[str, ...]  # The user asks for these further mounts, each as SOURCE or SOURCE:TARGET.

    def _mounts(self, recipe: Recipe) -> str:
        """Return all mounts as `SOURCE:TARGET,...`. The run's folders have the same paths inside the container."""
        folders = _folders_of(recipe)
        for path in folders:
            if re.search("[,:]", path):
                raise UserError(f"{path} cannot be mounted in a container, for its comma or colon. Rename it.")
        pairs = [mount if ":" in mount else f"{mount}:{mount}" for mount in (*folders, *self.mounts)]
        return ",".join(pairs)

    def apptainer_command(self, recipe: Recipe, gpus: int) -> list[str]:
        """Return the words that go before the command on each node. Pyxis needs none."""
        gpu_options = ["--nv"] if gpus else []
        options = [*gpu_options, "--bind", self._mounts(recipe), "--pwd", str(Path.cwd())]
        return ["apptainer", "exec", *options, self.image] if self.runtime == "apptainer" else []

    def srun_options(self, recipe: Recipe) -> list[str]:
        """Return the options that make `srun` start the container. Apptainer needs none."""
        options = {"image": self.image, "mounts": self._mounts(recipe), "workdir": Path.cwd()}
        if self.runtime != "pyxis":
            return []
        return [f"--container-{name}={value}" for name, value in options.items()]
