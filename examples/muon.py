"""Muon for the layers' matrices, beside AdamW for all other weights. The run saves and resumes the state of both.

python examples/muon.py RECIPE
"""

import sys
from typing import Any

import torch

from finetune import Trainer, load_recipe


class SideBySide(torch.optim.Optimizer):
    """Several optimizers as one. Each of them has a single group of parameters."""

    def __init__(self, *parts: torch.optim.Optimizer) -> None:
        super().__init__([part.param_groups[0] for part in parts], {})
        self.parts = parts
        for part in parts:
            part.state = self.state  # A checkpoint holds this one table.

    def step(self, closure: Any = None) -> None:
        for part in self.parts:
            part.step()


class MuonTrainer(Trainer):
    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        matrices = []
        others = []
        for name, parameter in self.model.named_parameters():
            is_matrix_of_layer = parameter.ndim == 2 and ".layers." in name
            (matrices if is_matrix_of_layer else others).append(parameter)
        rate = self.args.learning_rate
        muon = torch.optim.Muon(matrices, rate, self.args.weight_decay, adjust_lr_fn="match_rms_adamw")
        return SideBySide(muon, torch.optim.AdamW(others, rate, weight_decay=0))


if __name__ == "__main__":
    MuonTrainer(load_recipe(sys.argv[1])).train()
