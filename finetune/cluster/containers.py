"""Running a job's ranks in a container: Apptainer's, or that of Slurm's Pyxis plugin."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from finetune.config.recipe import Recipe
from finetune.data.shards.mixture import split_weight
from finetune.support.errors import UserError
from finetune.support.store import cache_root


def _is_local(name: str) -> bool:
    """A setting that may name a file may also hold a Hub name, or a long question."""
    return os.path.exists(os.path.expanduser(name))


@dataclass(frozen=True)
class Container:
    runtime: str  # apptainer or pyxis
    image: str
    python: str  # in the image, where long-finetune is installed
    mounts: tuple[str, ...]  # the user's own, as SOURCE or SOURCE:TARGET

    def _mounts(self, recipe: Recipe) -> str:
        """Every folder that the run reads or writes, at its own path."""
        from huggingface_hub.constants import HF_HOME, HF_HUB_CACHE

        datasets = [split_weight(entry)[0] for entry in (*recipe.tokenized_mds_train, *recipe.tokenized_mds_validation)]
        names = [name for name in (*recipe.paths(), *datasets, HF_HOME, HF_HUB_CACHE) if _is_local(name)]
        given = [Path(name).expanduser().absolute() for name in names] + [cache_root(recipe.cache_dir).absolute()]
        run = Path(recipe.output_dir).expanduser().absolute()
        # A second model's scores lie beside the run.
        folders = {Path.cwd(), run if recipe.objective_name == "sft" else run.parent, *filter(Path.exists, given)}
        outermost = sorted(str(path) for path in folders if not folders & set(path.parents))
        for path in outermost:
            if re.search("[,:]", path):
                raise UserError(f"{path} cannot be mounted in a container, for its comma or colon. Rename it.")
        pairs = [mount if ":" in mount else f"{mount}:{mount}" for mount in (*outermost, *self.mounts)]
        return ",".join(pairs)

    def apptainer_command(self, recipe: Recipe, gpus: int) -> list[str]:
        """What goes before the command on each node."""
        options = [*(["--nv"] if gpus else []), "--bind", self._mounts(recipe), "--pwd", str(Path.cwd())]
        return ["apptainer", "exec", *options, self.image] if self.runtime == "apptainer" else []

    def srun_options(self, recipe: Recipe) -> list[str]:
        options = {"image": self.image, "mounts": self._mounts(recipe), "workdir": Path.cwd()}
        return [f"--container-{name}={value}" for name, value in options.items() if self.runtime == "pyxis"]
