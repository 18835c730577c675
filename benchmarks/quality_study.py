"""How soon does a pretrained model get better on real questions: beside TRL, by group size, and by method?

    python examples/fairytales.py FairytaleQAData fairytales
    python benchmarks/quality_study.py fairytales --output_dir study

The stories are divided into three sets. Models train on the first, rates and batches are chosen on the second, and
every figure comes from the third. Each result is written as it comes, so the same command goes on with a stopped study.
On a CPU, each job has one core, and as many jobs run at once as there are cores.
"""

import argparse
import csv
import math
import multiprocessing
import os
import random
import runpy
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import quality_report
from common import hardware
from quality_trials import MARKER, ON_GPU, Trial, judge, train

from finetune.support import host
from finetune.support.files import read_json, write_json

Item = TypeVar("Item")
Rows = list[dict[str, str]]
_PARTS = ("beside_trl", "by_group", "by_method")
_NOT_SETTINGS = ("source", "output_dir", "parts")
_LORA_RATES = (3e-4, 1e-3, 3e-3)
_RATES = {"all": (3e-5, 1e-4), "top": (1e-3, 3e-3), "alora": (1e-3, 3e-3), "evidence": (3e-4, 1e-3)}
_BATCHES = {"trl": (2, 4), "ours": (8, 16)}  # The rates are tried at the first batch, and the best at the second.
_SNAPSHOTS = (1 / 10, 1 / 5, 1 / 2)
_GROUPS = (1, 4, 16, 0)
_BATCH_OF_GROUPS = 16
_SMALLEST_BATCH = 4
_LONGEST_STORY = 30000 if ON_GPU else 5000  # Longer stories may not fit the context of the default model.
_STEPS_BESIDE_TEACHER = 0.75  # The teacher takes about a quarter of the time, and scores only the steps to come.


def _write_table(path: Path, rows: Rows) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)


def divide_stories(source: Path, data: Path, longest: int, tuning: int, test: int) -> dict[str, Any]:
    """Write the study's tables, and return their sizes."""
    by_story: dict[str, Rows] = defaultdict(list)
    for name in ("train.csv", "validation.csv"):
        with (source / name).open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                by_story[row["document"]].append(row | {"question": f"{MARKER} {row['question']}"})
    stories = source / "stories"
    names = sorted(name for name in by_story if len((stories / name).read_text(encoding="utf-8")) <= longest)
    random.Random(0).shuffle(names)
    sets = {"test": names[:test], "tuning": names[test : test + tuning], "train": names[test + tuning :]}
    tables = {table: [row for name in chosen for row in by_story[name]] for table, chosen in sets.items()}

    next_story = dict(zip(sets["test"], [*sets["test"][1:], sets["test"][0]], strict=True))
    tables["wrong-story"] = [row | {"document": next_story[row["document"]]} for row in tables["test"]]
    teacher_prompt = runpy.run_path(str(Path(__file__).parents[1] / "examples/evidence.py"))["teacher_prompt"]
    tables["evidence"] = [row | {"teacher_prompt": teacher_prompt(row, stories)} for row in tables["train"]]
    shutil.copytree(stories, data / "stories", dirs_exist_ok=True)
    for table, rows in tables.items():
        _write_table(data / f"{table}.csv", rows)
    return {table: {"stories": len(chosen), "questions": len(tables[table])} for table, chosen in sets.items()}


def at_once(function: Callable[[Item], Any], items: Iterable[Item]) -> list[Any]:
    """Call a function on all items side by side. Their jobs wait for the pool."""
    with ThreadPoolExecutor(64) as threads:
        return list(threads.map(function, items))


class Study:
    def __init__(self, model: str, folder: Path, seconds: float, pool: ProcessPoolExecutor) -> None:
        self.model = model
        self.folder = folder
        self.data = folder / "data"
        self.seconds = seconds
        self.pool = pool
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def _once(self, name: str, job: Callable[..., Any], *arguments: Any) -> Any:
        """Return a job's stored result, and run the job first if there is none."""
        path = self.folder / "results" / f"{name}.json"
        with self._locks[name]:
            if not path.exists():
                write_json(path, {"result": self.pool.submit(job, *arguments).result()})
                print(name, flush=True)
        return read_json(path)["result"]

    def points(self, trial: Trial) -> list[dict[str, Any]]:
        folder = self.folder / "models" / trial.name
        points = self._once(trial.name, train, trial, self.model, self.data, folder)["points"]
        return [point | {"trial": trial.name, "model": str(folder / point["model"])} for point in points]

    def judged(self, point: dict[str, Any], table: str, with_replies: bool = True) -> dict[str, Any]:
        name = f"{point['trial']}-at-{point['steps']}-on-{table}{'' if with_replies else '-loss'}"
        place = self.folder / "predictions" / name
        return point | {"lines": self._once(name, judge, point["model"], self.data, table, with_replies, place)}

    def final(self, trial: Trial, with_replies: bool = True) -> dict[str, Any]:
        return self.judged(self.points(trial)[-1], "test", with_replies)

    def best(self, trials: list[Trial]) -> tuple[Trial, dict[str, float]]:
        """Return the trial with the lowest loss on the tuning stories, and the losses of all."""

        def loss(trial: Trial) -> float:
            return quality_report.loss_of(self.judged(self.points(trial)[-1], "tuning", with_replies=False))

        losses = dict(zip(trials, at_once(loss, trials), strict=True))
        return min(losses, key=losses.__getitem__), {trial.name: value for trial, value in losses.items()}

    def tuned(self, trainer: str) -> tuple[Trial, dict[str, float]]:
        first, second = _BATCHES[trainer]

        def trial(rate: float, batch: int) -> Trial:
            group = batch if trainer == "ours" else 1
            return Trial(trainer, "lora", rate, batch, group, self.seconds, snapshots=_SNAPSHOTS)

        trials = [trial(rate, first) for rate in _LORA_RATES]
        best_rate = self.best(trials)[0].rate
        return self.best([*trials, trial(best_rate, second)])

    def beside_trl(self) -> dict[str, Any]:
        def curve(trial: Trial) -> list[dict[str, Any]]:
            """Replies take most of a judgement's time, so only the snapshot at a fifth and the last one give them."""
            points = self.points(trial)
            fifth = max(points, key=lambda point: (point["seconds"] <= self.seconds / 5) * point["seconds"])
            return at_once(lambda point: self.judged(point, "test", point in (fifth, points[-1])), points)

        def of_trainer(trainer: str) -> dict[str, Any]:
            best, tried = self.tuned(trainer)
            return {"tried": tried, "curves": at_once(curve, [best, replace(best, seed=1)])}

        trainers = dict(zip(_BATCHES, at_once(of_trainer, _BATCHES), strict=True))
        base = {"trial": "base", "steps": 0, "seconds": 0.0, "model": self.model}
        ours = trainers["ours"]["curves"][0][-1]
        jobs = {
            "base": (base, "test"),
            "base, wrong story": (base, "wrong-story"),
            "wrong story": (ours, "wrong-story"),
        }
        return trainers | dict(zip(jobs, at_once(lambda job: self.judged(*job), jobs.values()), strict=True))

    def by_group(self, steps: int) -> dict[str, Any]:
        """At equal examples every step has the same batch. At equal time, small groups may take small steps."""
        best = replace(self.tuned("ours")[0], snapshots=())
        trials = {}
        for group in _GROUPS:
            usual = replace(best, group=group, batch=_BATCH_OF_GROUPS)
            trials[f"equal examples {group}"] = replace(usual, seconds=math.inf, steps=steps)
            trials[f"equal time {group}"] = replace(usual, batch=max(_SMALLEST_BATCH, group or _BATCH_OF_GROUPS))
        return dict(zip(trials, at_once(lambda trial: self.final(trial, False), trials.values()), strict=True))

    def by_method(self) -> dict[str, Any]:
        lora = self.tuned("ours")[0]
        steps = {"evidence": round(self.points(lora)[-1]["steps"] * _STEPS_BESIDE_TEACHER)}

        def of_method(method: str) -> dict[str, Any]:
            usual = replace(lora, method=method, steps=steps.get(method, lora.steps), snapshots=())
            best, tried = self.best([replace(usual, rate=rate) for rate in _RATES[method]])
            return self.final(best) | {"tried": tried}

        return {"lora": self.final(lora)} | dict(zip(_RATES, at_once(of_method, _RATES), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path, help="the folder that examples/fairytales.py has written")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=300, help="the time that each model trains for")
    parser.add_argument("--steps", type=int, default=8, help="the steps of the runs on equal examples")
    parser.add_argument("--longest", type=int, default=_LONGEST_STORY, help="characters in a story")
    parser.add_argument("--tuning", type=int, default=5, help="stories on which rates and batches are chosen")
    parser.add_argument("--test", type=int, default=12, help="stories that give the figures")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS, help="run only some of the study")
    arguments = parser.parse_args()
    folder = arguments.output_dir.absolute()
    settings = {name: value for name, value in vars(arguments).items() if name not in _NOT_SETTINGS}
    if (folder / "summary.json").exists() and read_json(folder / "summary.json")["settings"] != settings:
        parser.error(f"{folder} holds a study with other settings. Give them again, or name a new folder.")
    (folder / "results").mkdir(parents=True, exist_ok=True)
    sizes = divide_stories(arguments.source, folder / "data", arguments.longest, arguments.tuning, arguments.test)
    summary = {"settings": settings, "hardware": hardware(), "sizes": sizes}
    write_json(folder / "summary.json", summary)

    os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "TRANSFORMERS_VERBOSITY": "error"}
    with ProcessPoolExecutor(1 if ON_GPU else host.cores(), multiprocessing.get_context("spawn")) as pool:
        study = Study(arguments.model, folder, arguments.seconds, pool)
        parts = dict(
            zip(_PARTS, (study.beside_trl, partial(study.by_group, arguments.steps), study.by_method), strict=True)
        )
        summary |= dict(zip(arguments.parts, at_once(lambda part: parts[part](), arguments.parts), strict=True))
    write_json(folder / "summary.json", summary)
    print(quality_report.tables(summary))
    if "beside_trl" in summary:
        quality_report.plot(summary, folder / "quality.png")


if __name__ == "__main__":
    main()
