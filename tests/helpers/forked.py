"""A server that forks the `python -m finetune` commands of scripts and sweeps, which saves each its imports."""

import contextlib
import json
import os
import signal
import socket
import sys
import tempfile
import threading
from pathlib import Path

from ranks import fork

_ONE_AT_A_TIME = threading.Lock()


def _command(connection):
    from finetune.cli import main

    os.setsid()
    for number, stream in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(stream, number)
    argv, environment, folder, blocked = json.loads(connection.makefile().readline())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # so that the thread below takes none
    threading.Thread(target=lambda: connection.recv(1) or os.killpg(0, signal.SIGKILL), daemon=True).start()
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    connection.sendall(f"{os.getpid()}\n".encode())
    sys.argv = ["finetune", *argv]
    sys.stdout, sys.stderr = (os.fdopen(number, "w", 1, closefd=False) for number in (1, 2))
    sys.exit(main(argv))


def _answer(connection):
    with connection, contextlib.suppress(OSError):  # the stand-in may have been killed
        with _ONE_AT_A_TIME:
            process = fork(_command, connection)
        process.join()
        connection.sendall(f"{process.exitcode}\n".encode())


@contextlib.contextmanager
def serving():
    """Yields the variables that make a process's commands forked ones."""

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=_answer, args=(server.accept()[0],), daemon=True).start()

    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(path := f"{folder}/socket")
        server.listen()
        threading.Thread(target=accept, daemon=True).start()
        paths = str(Path(__file__).parent / "warm"), os.environ.get("PYTHONPATH")
        yield {"FORKED_COMMANDS": path, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
