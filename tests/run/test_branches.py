"""Changing course from a checkpoint."""

import json
import shutil

import pytest
import torch
from callbacks import KillAt
from ranks import train, train_with
from tiny import flags, metrics_of, weights_of
from transformers import get_wsd_schedule

from finetune import load_recipe
from finetune.run.schedule import make_schedule


def test_four_steps_and_a_branch_equal_eight(cli, settings, tmp_path):
    settings |= {"lr_scheduler_type": "constant", "warmup_ratio": 0, "save_steps": 2}
    train(settings | {"max_steps": 4})
    parent, branch = tmp_path / "run/checkpoint-4", tmp_path / "branch"
    own = settings | {"branch_from_checkpoint": parent, "output_dir": branch, "max_steps": 8}
    assert "seed: was 42, is now 1" in cli("train", *flags(own | {"seed": 1}), status=2)
    assert "would end at step 4" in cli("train", *flags(own | {"max_steps": 4}), status=2)
    assert "a folder of its own" in cli("train", *flags(own | {"output_dir": parent.parent}), status=2)

    decay = {"lr_scheduler_type": "warmup_stable_decay", "decay_steps": 3}
    for name, changes in (("decayed", decay), ("branch", {})):
        train(settings | changes | {"max_steps": 8, "output_dir": tmp_path / f"unbroken-{name}"})
    train(own | decay | {"output_dir": tmp_path / "decayed"})
    train_with(own, KillAt(7), ok=False)
    shutil.rmtree(parent)
    train(own)
    for name in ("decayed", "branch"):
        found, wanted = tmp_path / name, tmp_path / f"unbroken-{name}"
        torch.testing.assert_close(weights_of(found), weights_of(wanted), rtol=0, atol=0)
        assert metrics_of(found) == metrics_of(wanted)[4:]


@pytest.mark.parametrize("limit", [None, 1])
def test_a_branch_from_a_run_folder_resumes_after_that_run_has_moved_on(cli, settings, tmp_path, limit):
    settings |= {"lr_scheduler_type": "constant", "warmup_ratio": 0, "save_steps": 2, "max_steps": 6}
    parent = settings | ({"save_total_limit": limit} if limit else {})
    own = settings | {"branch_from_checkpoint": tmp_path / "run", "output_dir": tmp_path / "branch"}
    train_with(parent, KillAt(3), ok=False)
    assert json.loads(cli("plan", *flags(own), "--json"))["steps"] == 4
    assert "warms up again" in cli("submit", *flags(own | {"warmup_steps": 4}), "--scheduler", "slurm", "--dry_run")
    train_with(own, KillAt(5), ok=False)
    train(parent)
    train(own)
    torch.testing.assert_close(weights_of(tmp_path / "branch"), weights_of(tmp_path / "run"), rtol=0, atol=0)


def test_a_new_start_replaces_that_of_a_run_s_own_recipe(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("init_from_checkpoint: a\ninit_optimizer_state: true\nresume_from_checkpoint: b\n")
    assert load_recipe(path, branch_from_checkpoint="c") == load_recipe(branch_from_checkpoint="c")
    path.write_text("branch_from_checkpoint: a\n")
    assert load_recipe(path, init_from_checkpoint="c") == load_recipe(init_from_checkpoint="c")


def test_warmup_stable_decay_is_that_of_transformers():
    recipe = load_recipe(lr_scheduler_type="warmup_stable_decay", max_steps=20, warmup_steps=3, decay_ratio=0.3)
    stock = get_wsd_schedule(torch.optim.SGD([torch.zeros(1)]), 3, 6, 20).lr_lambdas[0]
    assert list(map(make_schedule(recipe, 5).factor, range(20))) == pytest.approx(list(map(stock, range(20))))


def test_a_longer_branch_does_not_warm_up_again(cli, settings, tmp_path):
    settings |= {"lr_scheduler_type": "constant", "warmup_ratio": 0.5, "max_steps": 2}
    cli("train", *flags(settings))
    branch = settings | {"branch_from_checkpoint": tmp_path / "run", "output_dir": tmp_path / "branch", "max_steps": 8}
    train_with(branch | {"save_steps": 1}, KillAt(4), ok=False)
    cli("train", *flags(branch))
    assert {line["learning_rate"] for line in metrics_of(tmp_path / "branch")} == {settings["learning_rate"]}
