"""The `finetune` command. Each subcommand is a module, which is imported on demand so that `--help` is instant."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from finetune import __version__
from finetune.support.errors import Echo, RunError, UserError, nearest

COMMANDS = {
    "demo": "Fine-tune a small model end to end, in a few minutes",
    "pack": "Turn chats, text or tokens into packed shards",
    "inspect": "Show what is in shards, with the targets highlighted",
    "plan": "Estimate memory, disk and hours before you queue",
    "train": "Train on your files or on shards, here or under a launcher",
    "chat": "Talk to a run, an adapter or a model",
    "submit": "Send a run to Slurm, PBS, Flux or Ray",
    "sweep": "Run a grid of settings",
    "report": "Show and compare runs, and say why one failed",
    "eval": "Measure loss and accuracy on held-out data",
    "generate": "Sample replies to prompts, as a file that pack reads",
    "probes": "Write questions that test whether a long context works",
    "export": "Turn a checkpoint into a Hugging Face model or adapter",
    "convert": "Translate a config of axolotl, LlamaFactory or TRL into a recipe",
    "doctor": "Check the installation, the devices and a recipe",
}
# Shells give these exit statuses to a process that SIGINT or SIGPIPE has ended.
_INTERRUPTED = 130
_BROKEN_PIPE = 141


def _usage() -> str:
    commands = "".join(f"  {name:<10}{text}\n" for name, text in COMMANDS.items())
    return (
        f"usage: finetune COMMAND [--help] ...\n\nFine-tune open language models on very long examples.\n\n{commands}"
    )


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0, or 2 after a user's mistake, or 1 after any other failure."""
    words = sys.argv[1:] if argv is None else argv
    name, *rest = words or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(f"long-finetune {__version__}" if name == "--version" else _usage())
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' text must print in any locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        if name not in COMMANDS:
            raise UserError(f"There is no command '{name}'.{nearest(name, COMMANDS)} See `finetune --help`.")
        module = importlib.import_module(f"finetune.cli.{name}")
        return int(module.main(rest) or 0)
    except (UserError, RunError) as error:
        return report_error(error)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:  # The reader has gone, as under `| head`. Python's last flush must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE


def report_error(error: Exception) -> int:
    """Print an error, unless it only echoes another rank's, and return the exit status for it."""
    from finetune.support.console import printable
    from finetune.support.secrets import redact

    if not isinstance(error, Echo):
        print(f"Error: {printable(redact(str(error)))}", file=sys.stderr, flush=True)
    return 2 if isinstance(error, UserError) else 1
