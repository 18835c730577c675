"""These context managers help a command that runs on many ranks to start quickly, and to report a failure once."""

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

_WAIT_FOR_LAUNCHER_SECONDS = 20


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector off what the block imports. Those objects never die, and a walk takes seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def reporting_mistakes_once() -> Iterator[None]:
    """Let each node's first rank report a mistake, while the others wait for the launcher to end them."""
    try:
        yield
    except (UserError, RunError) as error:
        if detect_launch().local_rank and not error.settled:
            time.sleep(_WAIT_FOR_LAUNCHER_SECONDS)
        raise


@contextlib.contextmanager
def exiting_on_failure() -> Iterator[None]:
    """Exit at once after a failure. A normal exit may wait for ever on a collective that other ranks have left."""
    try:
        yield
    except Exception as error:
        if detect_launch().ranks == 1:
            raise
        if isinstance(error, UserError | RunError):
            status = report_error(error)
        else:
            status = 1
            traceback.print_exc()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
