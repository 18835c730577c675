"""Turns `python -m finetune ...` into a stand-in for a process that is forked, with its imports done, by `forked.py`.

It hands over its arguments, environment and standard streams, passes signals on, and ends as that process does.
"""

import json
import os
import signal
import socket
import sys

if sys.orig_argv[1:3] == ["-m", "finetune"] or sys.orig_argv[1:4] == ["-u", "-m", "finetune"]:
    PASSED_ON = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
    server = socket.socket(socket.AF_UNIX)
    server.connect(os.environ["FORKED_COMMANDS"])
    socket.send_fds(server, [b"."], [0, 1, 2])
    argv = sys.orig_argv[sys.orig_argv.index("finetune") + 1 :]
    server.sendall(json.dumps([argv, dict(os.environ), os.getcwd(), list(map(int, blocked))]).encode() + b"\n")
    answers = server.makefile()
    pid = int(answers.readline())
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: os.kill(pid, number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
    if (status := int(answers.readline())) < 0:
        signal.signal(-status, signal.SIG_DFL) if -status in PASSED_ON else None
        os.kill(os.getpid(), -status)
    os._exit(status)
