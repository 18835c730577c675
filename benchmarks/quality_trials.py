"""The two jobs of `quality_study.py`: to train one model within a budget, and to judge one model on some stories.

Every trainer has the same callback for its rate and its end. The rate falls from its peak to 0 as the budget is spent.
The clock starts at the call of `train`, and stands still while a snapshot is written.
"""

import contextlib
import dataclasses
import io
import math
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from story_records import trl_records
from transformers import AutoConfig, PrinterCallback, TrainerCallback, set_seed

from finetune import Trainer, cli, load_recipe
from finetune.support.files import read_lines

MARKER = "Question:"  # Every question begins with this, for all methods.
RANK = 16
_NO_END = 10**4  # No budget of time reaches this many steps.
_REPLY_TOKENS = 24
ON_GPU = torch.cuda.is_available()


@dataclass(frozen=True)
class Trial:
    """One training. It ends after `seconds`, or after `steps`, whichever comes first."""

    trainer: str  # "ours" or "trl"
    method: str  # "lora", "all", "top", "alora" or "evidence"
    rate: float
    batch: int
    group: int  # This is `prefix_group_size`, or 0 for whole stories.
    seconds: float
    steps: int = _NO_END
    seed: int = 0
    snapshots: tuple[float, ...] = field(default=(), compare=False)  # Each is a share of `seconds`.

    @property
    def name(self) -> str:
        budget = f"{self.steps}-steps" if self.seconds == math.inf else f"{self.seconds:g}-s"
        return f"{self.trainer}-{self.method}-lr{self.rate:g}-b{self.batch}-g{self.group}-{budget}-seed{self.seed}"


class Budget(TrainerCallback):
    """Sets the rate, writes the snapshots, and stops before the step that would overrun the budget."""

    def __init__(self, trial: Trial, folder: Path) -> None:
        self.trial = trial
        self.folder = folder
        self.save: Callable[[str], object] = print
        self.started = time.perf_counter()
        self.points: list[dict[str, Any]] = []
        self._due = sorted(trial.snapshots)

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._before_steps = self.elapsed

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        of_time = (self.elapsed - self._before_steps) / (self.trial.seconds - self._before_steps)
        self._spent = max(of_time, state.global_step / state.max_steps)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        for group in optimizer.param_groups:
            group["lr"] = self.trial.rate * max(0.0, 1 - self._spent)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        after_next_step = self.elapsed + (self.elapsed - self._before_steps) / state.global_step
        is_last = after_next_step > self.trial.seconds or state.global_step >= state.max_steps
        passed = [share for share in self._due if after_next_step > share * self.trial.seconds]
        self._due = self._due[len(passed) :]
        if passed or is_last:
            self._snapshot(state)
        control.should_training_stop = is_last

    def _snapshot(self, state: Any) -> None:
        seconds = self.elapsed
        name = f"step-{state.global_step}"
        self.save(str(self.folder / name))
        self.points.append({"model": name, "seconds": seconds, "steps": state.global_step, "epoch": state.epoch})
        self.started = time.perf_counter() - seconds


def _ours(trial: Trial, model: str, data: Path, folder: Path, budget: Budget) -> Any:
    layers = AutoConfig.from_pretrained(model).get_text_config().num_hidden_layers
    of_method: dict[str, Any] = {
        "all": {"lora_r": None},
        "lora": {},
        "top": {"layers_to_transform": list(range(math.ceil(layers * 3 / 4), layers))},
        "alora": {"alora_invocation_string": MARKER},
        "evidence": {"data": str(data / "evidence.csv"), "beta": 0},
    }[trial.method]
    grouping: dict[str, Any] = {"prefix_group_size": trial.group} if trial.group else {"group_by": "document"}
    settings = {
        "model": model,
        "data": str(data / "train.csv"),
        "documents": str(data / "stories"),
        "output_dir": folder / "run",
        "validation_fraction": 0,
        "lora_r": RANK,
        "learning_rate": trial.rate,
        "global_batch_size": trial.batch,
        "max_steps": trial.steps,
        "seed": trial.seed,
        "bf16": ON_GPU,
        "save_steps": 0,
        "dataloader_num_workers": 0,
        "workers": 1,
        "log_level": "error",
    }
    return Trainer(load_recipe(**settings | grouping | of_method), [budget])


def _of_trl(trial: Trial, model: str, data: Path, folder: Path, budget: Budget) -> Any:
    """TRL runs at its fastest: on a CPU it recomputes nothing, and one example at a time needs no padding."""
    import datasets
    import trl
    from compare import CHECKPOINTING
    from peft import LoraConfig

    datasets.disable_progress_bars()
    set_seed(trial.seed)
    config = trl.SFTConfig(
        str(folder / "run"),
        model_init_kwargs={"dtype": torch.bfloat16 if ON_GPU else torch.float32},
        max_length=None,
        per_device_train_batch_size=trial.batch if ON_GPU else 1,
        gradient_accumulation_steps=1 if ON_GPU else trial.batch,
        learning_rate=trial.rate,
        max_steps=trial.steps,
        seed=trial.seed,
        bf16=ON_GPU,
        use_cpu=not ON_GPU,
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **{CHECKPOINTING: ON_GPU},
    )
    records = datasets.Dataset.from_list(trl_records(data / "train.csv", data / "stories"))
    adapter = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = trl.SFTTrainer(model, config, train_dataset=records, peft_config=adapter, callbacks=[budget])
    trainer.remove_callback(PrinterCallback)
    return trainer


def train(trial: Trial, model: str, data: Path, folder: Path) -> dict[str, Any]:
    """Train, and return the trial with a point for each of its snapshots. The last point is the final model."""
    shutil.rmtree(folder, ignore_errors=True)  # A trial that was stopped begins again, so that its clock is whole.
    budget = Budget(trial, folder)
    trainer = (_ours if trial.trainer == "ours" else _of_trl)(trial, model, data, folder, budget)
    budget.save = trainer.save_model
    budget.started = time.perf_counter()
    trainer.train()
    shutil.rmtree(folder / "run")
    return {"trial": dataclasses.asdict(trial), "points": budget.points}


def judge(model: str, data: Path, table: str, with_replies: bool, folder: Path) -> list[dict[str, Any]]:
    """Return each question's figures from `finetune eval`, whoever has trained the model."""
    shutil.rmtree(folder, ignore_errors=True)
    argv = ["eval", model, "--data", data / f"{table}.csv", "--documents", data / "stories", "--output_dir", folder]
    argv += ["--max_new_tokens", _REPLY_TOKENS] if with_replies else ["--loss_only"]
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.redirect_stderr(said):
        status = cli.main(list(map(str, argv)))
    if status:
        raise RuntimeError(said.getvalue())
    kept = ("index", "book", "loss_sum", "target_tokens", "f1")
    return [{name: line[name] for name in kept if name in line} for line in read_lines(folder / "predictions.jsonl")]
