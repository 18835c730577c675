"""How a command that runs on many ranks starts, and reports a failure."""

import contextlib
import gc
import os
import sys
import time
import traceback
from collections.abc import Iterator

from finetune.cli import report_error
from finetune.support.errors import RunError, UserError
from finetune.support.launch import detect_launch


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Keep the collector off what torch and transformers define. It lives for good, and walking it takes seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def speaking_once() -> Iterator[None]:
    """Let each node's first rank report a mistake, while the others wait for the launcher to end them."""
    try:
        yield
    except (UserError, RunError) as error:
        if detect_launch().local_rank and not error.settled:
            time.sleep(20)
        raise


@contextlib.contextmanager
def ending_promptly() -> Iterator[None]:
    """Exit at once after a failure. A normal exit may wait for ever on a collective that other ranks have left."""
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
