"""This module makes it safe to fork a worker process.

A forked worker inherits its parent's garbage, and must never free it. That garbage can own pinned memory, or a thread
that the worker does not have, and freeing either one ends the worker.
"""

import contextlib
import gc
import os
from collections.abc import Iterator

from finetune.support.host import when_orphaned


@contextlib.contextmanager
def forking() -> Iterator[None]:
    """A worker that is forked within the block collects no garbage until it has called `begin_as_worker`."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def begin_as_worker() -> None:
    """Set aside all that this worker has inherited, and have it end when its parent does."""
    gc.freeze()
    gc.enable()
    when_orphaned(lambda: os._exit(1))
