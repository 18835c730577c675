"""finetune export"""

from pathlib import Path

from finetune.commands.flags import Parser
from finetune.config.recipe import DTYPES
from finetune.errors import UserError


def main(argv: list[str]) -> None:
    parser = Parser("export", "Runs on one CPU process, and needs neither the base model nor the network.")
    parser.add_argument("checkpoint", help="a checkpoint-N folder, or a run folder for its newest")
    parser.flag("--output_dir", "a new folder for the model", type=Path, required=True)
    parser.flag("--export_dtype", "the type of the weights (default: the run's)", choices=[*DTYPES.values(), *DTYPES])
    parser.flag(
        "--export_rounding", "how they are rounded to 16 bits (default: the run's)", choices=["stochastic", "nearest"]
    )
    arguments = parser.parse(argv)
    from finetune.checkpoint.format import named_checkpoint
    from finetune.storage import atomic_folder

    checkpoint, folder = named_checkpoint(arguments.checkpoint), arguments.output_dir.expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder. Choose a new one, so that nothing is overwritten.")
    from finetune.checkpoint.export import export_checkpoint, rounding_of

    dtype = DTYPES.get(arguments.export_dtype, arguments.export_dtype)
    with atomic_folder(folder) as staging:
        export_checkpoint(checkpoint, staging, rounding_of(checkpoint.manifest, dtype, arguments.export_rounding))
    print(f"Exported step {checkpoint.step} to {folder}")
