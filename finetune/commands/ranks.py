"""How a command that runs on many ranks reports a failure."""

import contextlib
import os
import sys
import time
import traceback
from collections.abc import Iterator

from finetune.cli import report_error
from finetune.errors import RunError, UserError
from finetune.launch import detect_launch


@contextlib.contextmanager
def speaking_once() -> Iterator[None]:
    """All ranks usually meet the same mistake. Each node's first reports it; the launcher then ends the others."""
    try:
        yield
    except (UserError, RunError) as error:
        if detect_launch().local_rank and not error.settled:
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
