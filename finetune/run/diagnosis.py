"""Why a run failed: the first real cause among its record and its logs, and what to do about it."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from finetune.run.folder import RunFolder


@dataclass(frozen=True)
class Cause:
    title: str
    pattern: str
    advice: str
    is_echo: bool = False  # what the other ranks see after any one of them fails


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
    return next((cause for cause in CAUSES if re.search(cause.pattern, text, re.IGNORECASE)), None)


@dataclass(frozen=True)
class Diagnosis:
    title: str
    evidence: str
    advice: str
    repeated: list[tuple[int, str]]  # error lines that differ only in their numbers, with how many there were


ATTEMPT_MARK = "finetune: attempt started"  # each attempt's output begins with it, in every log
_ERROR_LINE = re.compile(r"^(\[rank\d+\]: ?)?(Error( on rank \d+)?|[\w.]+(Error|Exception)): ")
_TAIL_BYTES = 2**24


def _last_attempt(path: Path) -> list[str]:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace").rpartition(ATTEMPT_MARK)[2].splitlines()


def _log_files(run: RunFolder) -> list[Path]:
    """The newest output of a job, then the log of each rank of the last attempt."""
    outputs = [
        path for folder in (run.job, run.path) for end in ("log", "out", "err") for path in folder.glob(f"*.{end}")
    ]
    newest = max(outputs, key=lambda path: path.stat().st_mtime, default=None)
    ranks = [run.logs / f"rank-{rank}.log" for rank in range(run.metadata().get("layout", {}).get("ranks", 0))]
    return [path for path in outputs if newest and path.stem == newest.stem] + [path for path in ranks if path.exists()]


def diagnose(run: RunFolder) -> Diagnosis:
    lines = [line.strip()[:400] for path in _log_files(run) for line in _last_attempt(path)]
    errors = [
        line for line in lines if (_ERROR_LINE.match(line) or advice_for(line)) and "ChildFailedError" not in line
    ]
    kinds = [re.sub(r"\d+", "0", line) for line in errors]
    repeated = [(count, errors[kinds.index(kind)]) for kind, count in Counter(kinds).most_common(5)]
    recorded = (run.failure() or run.metadata().get("failure") or {}).get("cause")
    found = [(text, advice_for(text)) for text in ([recorded] if recorded else []) + errors]
    for text, cause in sorted(found, key=lambda item: bool(item[1] and item[1].is_echo)):
        if cause:
            return Diagnosis(cause.title, text.removesuffix(cause.advice).strip(), cause.advice, repeated)
        return Diagnosis("An error", text, f"Fix it, and run the same command again. Logs are in {run.path}.", repeated)
    advice = "It was probably killed, or its node went down. The same command resumes the run."
    return Diagnosis("No cause was recorded", "", advice, repeated)
