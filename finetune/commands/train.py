"""finetune train"""

import contextlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator

from finetune.cli import report_error
from finetune.errors import RunError, UserError
from finetune.launch import detect_launch

_USAGE = """usage: torchrun [--nproc-per-node N] finetune.py [--recipe NAME_OR_PATH] [--key value ...]
       finetune train [--recipe NAME_OR_PATH] [--key value ...]

A recipe is flat YAML with the keys below. Flags override it, and are enough by themselves."""


@contextlib.contextmanager
def speaking_once() -> Iterator[None]:
    """All ranks usually meet the same mistake. Each node's first reports it; the launcher then ends the others."""
    try:
        yield
    except (UserError, RunError):
        if detect_launch().local_rank:
            time.sleep(20)
        raise


@contextlib.contextmanager
def ending_promptly() -> Iterator[None]:
    """After a failure, a rank's normal exit may wait for ever on a collective that the others have left."""
    try:
        yield
    except Exception as error:
        if detect_launch().ranks == 1:
            raise
        ours = isinstance(error, UserError | RunError)
        status = report_error(error) if ours else 1
        if not ours:
            traceback.print_exc()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def main(argv: list[str]) -> None:
    from finetune.recipe_files import recipe_from_flags, settings_help

    if not argv or {"-h", "--help"} & set(argv):
        print(_USAGE + "\n" + settings_help())
        return
    # A time-limit warning that comes while the libraries load is kept for the Trainer, not fatal.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # rows differ in length
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    with ending_promptly():
        with speaking_once():
            recipe = recipe_from_flags(argv)
            from finetune.parallel.world import leave
            from finetune.training.trainer import Trainer

            trainer = Trainer(recipe)
        trainer.train() if recipe.do_train else trainer.evaluate()
    leave()
