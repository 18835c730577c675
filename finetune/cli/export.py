"""finetune export"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from finetune.cli.flags import Parser
from finetune.config.recipe import DTYPES
from finetune.support.console import say
from finetune.support.errors import UserError

if TYPE_CHECKING:
    from finetune.models.checkpoint.format import Checkpoint


def _exported_checkpoint(run: Path) -> Path | None:
    """Where a finished run's final weights were saved. With load_best_model_at_end, that may not be its newest."""
    from finetune.models.checkpoint.format import checkpoint_path
    from finetune.run.folder import RunFolder

    step = RunFolder(run).metadata().get("exported_step")
    return None if step is None else checkpoint_path(run, step)


def _chosen_checkpoint(path: Path) -> "Checkpoint":
    from finetune.models.checkpoint.format import named_checkpoint

    return named_checkpoint(_exported_checkpoint(path) or path)


def _merge(arguments: argparse.Namespace, folder: Path, dtype: str | None) -> None:
    import torch

    from finetune.models.adapter import adapter_folder
    from finetune.models.checkpoint.format import named_checkpoint
    from finetune.models.export.merge import export_merged
    from finetune.models.model import open_saved
    from finetune.models.rounding import Rounding

    path = Path(arguments.checkpoint).expanduser()
    saved = open_saved(adapter_folder(path) or _chosen_checkpoint(path), arguments.adapter_base)
    rounding = Rounding(getattr(torch, dtype or saved.spec.dtype), arguments.export_rounding != "nearest")
    if saved.checkpoint:
        about = saved.checkpoint.manifest
    elif (exported := _exported_checkpoint(path)) and exported.is_dir():
        about = named_checkpoint(exported).manifest
    else:
        about = {"summary": {"merged adapter": path.absolute().name}}
    export_merged(saved, folder, rounding, about)


def main(argv: list[str]) -> None:
    parser = Parser("export", "Runs on one CPU process. Only an adapter may need its base model.")
    parser.add_argument("checkpoint", help="a checkpoint-N folder, or a run for its final weights, or else its newest")
    parser.flag("--output_dir", "a new folder for the model", type=Path, required=True)
    parser.flag("--export_dtype", "the type of the weights (default: the run's)", choices=[*DTYPES.values(), *DTYPES])
    parser.flag(
        "--export_rounding", "how they are rounded to 16 bits (default: the run's)", choices=["stochastic", "nearest"]
    )
    parser.switch("--merge", "fold a LoRA adapter into its base model; also takes an adapter's folder")
    parser.flag("--adapter_base", "where an adapter's base model is, if it has moved", metavar="MODEL")
    arguments = parser.parse(argv)
    from finetune.support.files import contents, staged_folder

    checkpoint = None if arguments.merge else _chosen_checkpoint(Path(arguments.checkpoint).expanduser())
    folder, dtype = arguments.output_dir.expanduser(), DTYPES.get(arguments.export_dtype, arguments.export_dtype)

    def nothing() -> set[Path]:
        if contents(folder):
            raise UserError(f"{folder} is not an empty folder. Choose a new one, so that nothing is overwritten.")
        return set()

    nothing()

    from finetune.models.export.tensors import stored_checkpoint
    from finetune.models.export.writing import write_export

    with staged_folder(folder, nothing, "config.json") as staging:
        if checkpoint:
            stored = stored_checkpoint(checkpoint, dtype, arguments.export_rounding)
            write_export(stored, staging, checkpoint.manifest, folder, arguments.adapter_base)
        else:
            _merge(arguments, staging, dtype)
    say(f"Exported step {checkpoint.step} to {folder}" if checkpoint else f"Merged the adapter into {folder}")
