"""Callbacks that watch a run, stop it or kill it at a chosen moment."""

import os
import signal

import pytest
from transformers import TrainerCallback

from finetune import Trainer, load_recipe


class KillAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


class SignalInPass(TrainerCallback):
    """Rank 1 gets SIGTERM in a micro-batch or a chunk of the second step."""

    def __init__(self, number):
        self.number = number

    def on_step_begin(self, args, state, control, model, **kwargs):
        self.count = 0
        if state.global_step == 1:
            model.model.norm.register_forward_hook(self.hook)

    def hook(self, *_):
        self.count += 1
        print("pass", self.count)
        if self.count == self.number and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGTERM)


class At(TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == self.step:
            self.action(model)


class Killed(Exception):
    pass


def kill(_model):
    raise Killed


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            os.kill(os.getpid(), signal.SIGUSR1)


class During(TrainerCallback):
    """Keeps a torch mode on while the step's gradients are computed."""

    def __init__(self, mode):
        self.mode = mode

    def on_step_begin(self, *args, **kwargs):
        self.mode.__enter__()

    def on_pre_optimizer_step(self, *args, **kwargs):
        self.mode.__exit__(None, None, None)


def train_until_killed(settings, step):
    with pytest.raises(Killed):
        Trainer(load_recipe(**settings), [At(step, kill)]).train()
