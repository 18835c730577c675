"""Says why a run failed, and what to do about it.

When one rank fails, the others fail too, with errors that only echo the first. So the diagnosis is the first error
that is no such echo, among the failure that the run recorded and the lines of its last attempt's logs.
"""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from finetune.run.folder import RunFolder


@dataclass(frozen=True)
class Cause:
    """A known kind of failure."""

    title: str
    pattern: str  # This regular expression finds the failure in an error's text.
    advice: str
    is_echo: bool = False  # True if this is what the other ranks see after any one rank fails.


OUT_OF_MEMORY = Cause(
    "Out of memory",
    r"(?<!host )out of memory|OutOfMemoryError|can't allocate memory",
    "Set memory_level to lean, sparse or offload, set chunk_tokens, raise seq_parallel_size, "
    "or add offload to fsdp. `finetune plan` shows what fits.",
)
LOST_RANK = Cause(
    "A rank or node was lost",
    r"Connection (closed|reset) by (remote )?peer|NODE.FAIL|ncclRemoteError|rank or node was lost|Signal 9 \(SIGKILL\)"
    r"|Broken pipe|RendezvousConnectionError",
    "It was killed, perhaps for lack of host memory, or its node went down. The same command resumes the run.",
    is_echo=True,
)
CAUSES = [
    Cause(
        "The host ran out of memory",
        r"oom[-_]kill|Out of memory: Killed process|job killed: mem",
        "Ask the scheduler for more memory, or drop offload and async_save. `finetune plan` shows what the host needs.",
    ),
    OUT_OF_MEMORY,
    Cause(
        "The disk or quota is full",
        r"No space left on device|Disk quota exceeded",
        "Free some space or lower save_total_limit. The same command resumes the run.",
    ),
    Cause(
        "The loss or gradient was not finite",
        r"is not finite",
        "Look at the step's rows with `finetune inspect`, or try a lower learning_rate in a new output_dir.",
    ),
    Cause(
        "The time limit was reached",
        r"DUE TO TIME LIMIT|job killed: walltime",
        "Set max_runtime, or use `finetune submit`, which saves in time and requeues.",
    ),
    Cause(
        "A collective timed out",
        r"collective operation timeout|Timed out (waiting|after) \d+|RendezvousTimeoutError",
        "A rank hung, never started or was very slow. Run `finetune doctor` on the same nodes, or raise ddp_timeout.",
        is_echo=True,
    ),
    LOST_RANK,
]


def advice_for(text: str) -> Cause | None:
    """Return the first known cause that matches an error's text, if any does."""
    return next((cause for cause in CAUSES if re.search(cause.pattern, text, re.IGNORECASE)), None)


@dataclass(frozen=True)
class Diagnosis:
    title: str
    evidence: str
    advice: str
    # The most common error lines, each after its count. Lines that differ only in their numbers count as the same.
    repeated: list[tuple[int, str]]


ATTEMPT_MARK = "finetune: attempt started"  # Each attempt's output begins with this, in every log.
_ERROR_LINE = re.compile(r"^(\[rank\d+\]: ?)?(Error( on rank \d+)?|[\w.]+(Error|Exception)): ")
_TAIL_BYTES = 2**24
_LINE_CHARACTERS = 400
_MOST_REPEATED = 5


def _last_attempt(path: Path) -> list[str]:
    """Return the lines that the last attempt wrote to a log. Only the end of a large log is read."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace").rpartition(ATTEMPT_MARK)[2].splitlines()


def _log_files(run: RunFolder) -> list[Path]:
    """Return the files of the newest job's output, and then the log of each rank of the last attempt."""
    outputs = [
        path for folder in (run.job, run.path) for end in ("log", "out", "err") for path in folder.glob(f"*.{end}")
    ]
    newest = max(outputs, key=lambda path: path.stat().st_mtime, default=None)
    of_newest_job = [path for path in outputs if newest and path.stem == newest.stem]
    ranks = run.metadata().get("layout", {}).get("ranks", 0)
    rank_logs = [run.logs / f"rank-{rank}.log" for rank in range(ranks)]
    return of_newest_job + [path for path in rank_logs if path.exists()]


def _is_error(line: str) -> bool:
    if "ChildFailedError" in line:  # With this, torchrun only says that some rank has failed.
        return False
    return bool(_ERROR_LINE.match(line) or advice_for(line))


def _is_echo(text: str) -> bool:
    cause = advice_for(text)
    return cause is not None and cause.is_echo


def _most_repeated(errors: list[str]) -> list[tuple[int, str]]:
    """Return the count and the first line of each of the most common kinds of error."""
    kinds = [re.sub(r"\d+", "0", line) for line in errors]
    return [(count, errors[kinds.index(kind)]) for kind, count in Counter(kinds).most_common(_MOST_REPEATED)]


def diagnose(run: RunFolder) -> Diagnosis:
    """Return the likeliest reason why a run has failed or died."""
    lines = [line.strip()[:_LINE_CHARACTERS] for path in _log_files(run) for line in _last_attempt(path)]
    errors = [line for line in lines if _is_error(line)]
    repeated = _most_repeated(errors)
    failure = run.failure() or run.metadata().get("failure") or {}
    recorded = failure.get("cause")
    candidates = [recorded, *errors] if recorded else errors
    if candidates:
        text = next((candidate for candidate in candidates if not _is_echo(candidate)), candidates[0])
        cause = advice_for(text)
        if cause:
            return Diagnosis(cause.title, text.removesuffix(cause.advice).strip(), cause.advice, repeated)
        return Diagnosis("An error", text, f"Fix it, and run the same command again. Logs are in {run.path}.", repeated)
    advice = "It was probably killed, or its node went down. The same command resumes the run."
    return Diagnosis("No cause was recorded", "", advice, repeated)
