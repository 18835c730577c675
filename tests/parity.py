"""Train for real, on every rank, and compare each step with the plain loop."""

import itertools
import os
from pathlib import Path

import plain
import pytest
import torch
from ranks import Ranks
from tiny import weights_of, write_rows
from transformers import TrainerCallback

from finetune import Trainer, load_recipe

FP32, BF16 = 1e-5, 5e-2
_numbers = itertools.count()


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        assert {p.grad.dtype for p in trained.values()} == {p.dtype for p in trained.values()} == {torch.float32}
        device = next(model.parameters()).device_mesh.device_type
        self.steps.append({name: p.grad.to(device).full_tensor().cpu().clone() for name, p in trained.items()})


def distance(found, wanted):
    """The relative error over all tensors, and the worst of any one that is not itself mere rounding."""
    assert found.keys() == wanted.keys()
    errors, sizes = (
        torch.stack([x.norm() for x in each]) for each in ([found[k] - wanted[k] for k in wanted], wanted.values())
    )
    return float(errors.norm() / sizes.norm()), float((errors / sizes.clamp(min=1e-3 * sizes.norm())).max())


def check(rows, settings):
    recipe, seen = load_recipe(**settings), Gradients()
    trainer = Trainer(recipe, [seen])
    trainer.train()
    if not trainer.is_world_process_zero():
        return
    steps = [[rows[row] for _, row in trainer._job.order.rows(step)] for step in range(trainer.state.max_steps)]
    wanted, lines, tolerance = plain.train(recipe, steps), trainer.state.log_history, BF16 if recipe.bf16 else FP32
    assert [line["loss"] for line in lines] == pytest.approx(wanted.losses, rel=tolerance / (10 if recipe.bf16 else 1))
    assert [line["grad_norm"] for line in lines] == pytest.approx(wanted.norms, rel=tolerance)
    assert [line["learning_rate"] for line in lines] == pytest.approx(wanted.rates)
    assert [line["tokens"] for line in lines] == [sum(len(ids) for row in step for ids, _ in row) for step in steps]
    for found, gradient in zip(seen.steps, wanted.gradients, strict=True):
        overall, worst = distance(found, gradient)
        assert overall < tolerance and worst < 5 * tolerance, (overall, worst)
        assert not recipe.bf16 or overall > 1e-4, "bf16 did nothing"
    # The update is compared, since the weights themselves would agree even if nothing had been trained.
    start = weights_of(recipe.model_name_or_path)
    updates = [
        {k: w[k].detach() - start[k] for k in wanted.weights} for w in (weights_of(recipe.output_dir), wanted.weights)
    ]
    assert distance(*updates)[0] < (0.3 if recipe.bf16 else 2e-4)


def _check_all(cases, prepare):
    if prepare:
        prepare()
    for rows, settings in cases:
        print(f"rank {os.environ['RANK']}: {settings}", flush=True)
        check(rows, settings)


def case(folder, model, rows, **changes):
    folder = Path(folder) / f"case-{next(_numbers)}"
    settings = {
        "model_name_or_path": str(model), "tokenized_mds_train": str(write_rows(folder / "data", rows)),
        "output_dir": str(folder / "run"), "global_batch_size": 4, "max_steps": 3, "learning_rate": 3e-3,
        "adam_epsilon": 1e-4, "weight_decay": 0.1, "min_lr_ratio": 0.1, "save_steps": 0, "dataloader_num_workers": 0,
        "log_level": "warning",
    }  # fmt: skip
    return rows, settings | changes


def assert_parity(ranks, cases, prepare=None, **options):
    """`prepare` runs first on each rank."""
    Ranks(ranks, _check_all, cases, prepare, **options).wait()
