"""With `profile_steps`, the torch profiler traces a few steps, after one step that warms up."""

from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from finetune.support.console import log


class Profiler(TrainerCallback):
    """Writes a Chrome trace of `steps` steps to `path`."""

    def __init__(self, steps: int, path: Path) -> None:
        self.steps = steps
        self.path = path
        self.profile: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # If only one step is left, that step is traced without a warm-up.
        self.first = min(state.global_step + 1, state.max_steps - 1)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == self.first:
            self.profile = torch.profiler.profile(record_shapes=True, acc_events=True)
            self.profile.start()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == self.first + self.steps:
            self.on_train_end(args, state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.profile:
            self.profile.stop()
            self.path.parent.mkdir(exist_ok=True)
            self.profile.export_chrome_trace(str(self.path))
            self.profile = None
            log.info(f"Wrote a profiler trace to {self.path}")
