"""`finetune export`: turn a checkpoint into a Hugging Face model or an adapter, or merge an adapter into its base."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from finetune.cli.schema import Parser
from finetune.config.flags import REQUIRED, argument, flag, home_path, switch
from finetune.config.recipe import DTYPES
from finetune.models.checkpoint.format import Checkpoint, checkpoint_path, named_checkpoint
from finetune.support.console import say
from finetune.support.folders import refuse_contents
from finetune.support.run_metadata import read_metadata


@dataclass(frozen=True, kw_only=True)
class Options:
    checkpoint: Path = argument(
        "a checkpoint-N folder, or a run for its final weights, or else its newest", read=home_path
    )
    output_dir: Path = flag("a new folder for the model", REQUIRED, read=home_path)
    export_dtype: str | None = flag("the type of the weights (default: the run's)", choices=[*DTYPES.values(), *DTYPES])
    export_rounding: str | None = flag(
        "how they are rounded to 16 bits (default: the run's)", choices=["stochastic", "nearest"]
    )
    merge: bool = switch("fold a LoRA adapter into its base model; also takes an adapter's folder")
    adapter_base: str | None = flag("where an adapter's base model is, if it has moved", metavar="MODEL")

    @property
    def dtype(self) -> str | None:
        return DTYPES.get(self.export_dtype or "", self.export_dtype)


def _exported_checkpoint(run: Path) -> Path | None:
    """Return where a finished run's final weights were saved. That may not be its newest checkpoint."""
    step = read_metadata(run).get("exported_step")
    return None if step is None else checkpoint_path(run, step)


def _chosen_checkpoint(path: Path) -> Checkpoint:
    return named_checkpoint(_exported_checkpoint(path) or path)


def _merge(options: Options) -> None:
    """Fold an adapter into its base model, and write the result as a whole model."""
    import torch

    from finetune.models.adapter import adapter_folder
    from finetune.models.export.files import Provenance
    from finetune.models.export.writing import write_merged
    from finetune.models.opening import open_model
    from finetune.models.rounding import Rounding

    path = options.checkpoint
    model = open_model(adapter_folder(path) or _chosen_checkpoint(path), base=options.adapter_base)
    dtype = getattr(torch, options.dtype or model.spec.dtype)
    rounding = Rounding(dtype, stochastic=options.export_rounding != "nearest")
    exported = _exported_checkpoint(path)
    if model.checkpoint:
        provenance = Provenance.of(model.checkpoint)
    elif exported and exported.is_dir():
        provenance = Provenance.of(named_checkpoint(exported))
    else:
        provenance = Provenance(summary={"merged adapter": path.absolute().name})
    is_empty = partial(refuse_contents, options.output_dir)
    write_merged(model, options.output_dir, rounding, provenance.without_paths(), is_empty)
    say(f"Merged the adapter into {options.output_dir}")


def _export(options: Options, checkpoint: Checkpoint) -> None:
    from finetune.models.export.files import Provenance
    from finetune.models.export.tensors import exported_from
    from finetune.models.export.writing import write_export

    folder = options.output_dir
    weights = exported_from(checkpoint, options.dtype, options.export_rounding)
    is_empty = partial(refuse_contents, folder)
    write_export(
        weights, folder, Provenance.of(checkpoint).without_paths(), options.adapter_base, check_folder=is_empty
    )
    say(f"Exported step {checkpoint.step} to {folder}")


def main(argv: list[str]) -> None:
    options = Parser("export", Options, "Runs on one CPU process. Only an adapter may need its base model.").parse(argv)
    checkpoint = None if options.merge else _chosen_checkpoint(options.checkpoint)
    refuse_contents(options.output_dir)
    if checkpoint:
        _export(options, checkpoint)
    else:
        _merge(options)
