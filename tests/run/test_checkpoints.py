"""Whatever happens, the same command carries on and reaches the same result."""

import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import chaos
import numpy as np
import psutil
import pytest
import torch
from callbacks import SignalInPass
from ranks import start, train, train_with, until
from tiny import assert_same_run, book_rows, flags, make_model, metadata_of, metrics_of, weights_of, write_rows
from transformers import TrainerCallback

from finetune.cli import main
from finetune.models.shards import local


class At(TrainerCallback):
    """Call `action` on one rank, at the given event of the given step."""

    def __init__(self, step, action, rank=0, event="on_step_end"):
        self.when, self.action = (event, step, str(rank)), action

    def _fire(self, event, state, model):
        if (event, state.global_step, os.environ["RANK"]) == self.when:
            self.action(model)

    def on_step_begin(self, args, state, control, model, **kwargs):
        self._fire("on_step_begin", state, model)

    def on_step_end(self, args, state, control, model, **kwargs):
        self._fire("on_step_end", state, model)


class Signal:
    """To this rank and to its loader workers, as a scheduler would."""

    def __init__(self, number):
        self.number = number

    def __call__(self, model):
        for process in (psutil.Process(), *psutil.Process().children()):
            if process.name() != "wandb-core":
                process.send_signal(self.number)


class Draws(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        self.drawn = random.random(), np.random.rand(), torch.rand(1).item()

    def on_step_end(self, args, state, control, **kwargs):
        print("drew", state.global_step, os.environ["RANK"], self.drawn)


@pytest.fixture
def longer(settings, shards_dir):
    return settings | {
        "max_steps": 7,
        "fsdp": "full_shard",
        "save_steps": 2,
        "eval_steps": 2,
        "tokenized_mds_validation": str(shards_dir),
        "max_eval_rows": 3,
    }


def checkpoints(folder):
    return sorted(path.name for path in Path(folder).glob("*checkpoint-*"))


def test_resuming_twice_across_an_epoch_is_bit_identical(longer, tmp_path):
    longer |= {"seq_parallel_size": 2, "prefix_group_size": 2, "save_total_limit": 2, "async_save": True}
    unbroken = train_with(longer | {"output_dir": tmp_path / "unbroken"}, Draws(), ranks=2).output()
    longer, output = longer | {"report_to": "wandb"}, ""
    # The first stop comes between a step and its validation, and the second as a step begins.
    for stop in (At(2, Signal(signal.SIGTERM), 1), At(5, Signal(signal.SIGUSR1), 0, "on_step_begin")):
        output += train_with(longer, Draws(), stop, ranks=2).output()
        assert (metadata_of(tmp_path / "run")["state"], metadata_of(tmp_path / "run")["step"]) == (
            "preempted",
            stop.when[1],
        )
    output += train_with(longer, Draws(), ranks=2).output()
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    draws = [
        sorted(line for line in text.splitlines() if line.startswith("drew") and line[5] in "345")
        for text in (output, unbroken)
    ]
    assert draws[0] == draws[1] and len(draws[0]) == 6
    snapshot = metadata_of(tmp_path / "run")
    assert [attempt["stop_reason"] for attempt in snapshot["attempts"]] == ["SIGTERM", "SIGUSR1"]
    assert {path.name.rpartition("-")[2] for path in tmp_path.glob("run/wandb/offline-run-*")} == {
        snapshot["wandb"]["id"]
    }
    assert checkpoints(tmp_path / "run") == ["checkpoint-6", "checkpoint-7"]


@pytest.mark.core
def test_resuming_on_4_then_1_then_2_ranks(longer, tmp_path):
    model = make_model(tmp_path / "tied", tie_word_embeddings=True)
    longer |= {"model_name_or_path": str(model), "global_batch_size": None, "gradient_accumulation_steps": 2}
    train_with(longer | {"output_dir": tmp_path / "unbroken"}, ranks=2)
    train_with(longer | {"seq_parallel_size": 2}, At(2, Signal(signal.SIGINT), 3), ranks=4)
    train_with(longer | {"seq_parallel_size": 2, "fsdp": ""}, At(5, Signal(signal.SIGTERM)))
    train_with(longer | {"fsdp": "full_shard offload"}, ranks=2)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 1e-5)
    assert "lm_head.weight" not in weights_of(tmp_path / "run")


def test_an_unfinished_step_is_dropped_within_one_micro_batch(settings, tmp_path):
    settings |= {"per_device_max_tokens": 100, "seq_parallel_size": 2}
    output = train_with(settings, SignalInPass(2), ranks=2).output(0)
    assert "pass 2" in output and "pass 3" not in output and checkpoints(tmp_path / "run") == ["checkpoint-1"]
    train(settings, 2)
    train(settings | {"output_dir": tmp_path / "unbroken"}, 2)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_the_clock_saves_and_stops(settings, tmp_path):
    train(
        settings
        | {"max_steps": 10**6, "save_steps": 0, "save_minutes": 0.005, "save_total_limit": 9, "max_runtime": "12s"}
    )
    assert (metadata_of(tmp_path / "run")["state"], metadata_of(tmp_path / "run")["stop_reason"]) == (
        "preempted",
        "max_runtime",
    )
    assert len(checkpoints(tmp_path / "run")) > 1


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, model_dir, shards_dir):
    """A run stopped after 4 of 6 steps, and the same run unbroken."""
    folder = tmp_path_factory.mktemp("stopped")
    settings = {
        "model_name_or_path": str(model_dir),
        "tokenized_mds_train": str(shards_dir),
        "global_batch_size": 4,
        "max_steps": 6,
        "save_steps": 2,
    }
    train_with(settings | {"output_dir": folder / "run"}, At(4, Signal(signal.SIGTERM)))
    train(settings | {"output_dir": folder / "unbroken"})
    return folder, settings


@pytest.fixture
def copied(stopped, tmp_path):
    shutil.copytree(stopped[0] / "run", tmp_path / "run")
    return stopped[1] | {"output_dir": tmp_path / "run"}


def flip(path, at=-100):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "bytes, not": lambda folder: os.truncate(folder / "model-00000.safetensors", 1000),
    "fails its checksum": lambda folder: flip(folder / "optimizer-00000.safetensors"),
    "optimizer-00000.safetensors is missing": lambda folder: (folder / "optimizer-00000.safetensors").unlink(),
    "has no manifest.json": lambda folder: (folder / "manifest.json").unlink(),
    "manifest.json is damaged": lambda folder: flip(
        folder / "manifest.json", (folder / "manifest.json").read_text().index('"step": 4') + 8
    ),
}


@pytest.mark.parametrize("problem", DAMAGE)
def test_a_damaged_checkpoint_is_passed_over_and_kept(copied, stopped, tmp_path, problem):
    DAMAGE[problem](tmp_path / "run/checkpoint-4")
    output = train(copied).output()
    assert problem in output and "Resuming from" in output and (tmp_path / "run/damaged-checkpoint-4").is_dir()
    assert_same_run(tmp_path / "run", stopped[0] / "unbroken")


def test_with_no_usable_checkpoint_it_stops_every_time(cli, copied, tmp_path):
    for step in (2, 4):
        flip(tmp_path / f"run/checkpoint-{step}/model-00000.safetensors")
    for _ in range(2):
        assert "No checkpoint is usable" in cli("train", *flags(copied), status=2)
    assert len(metrics_of(tmp_path / "run")) == 4


def test_changed_settings_are_refused_and_moved_data_is_not(cli, copied, stopped, tmp_path):
    changes = {
        "seed: was 42, is now 1": {"seed": 1},
        "global_batch_size: was 4, is now 3": {"global_batch_size": 3},
        "steps: was 6, is now 8": {"max_steps": 8},
        "learning_rate: was 5e-05, is now 0.1": {"learning_rate": 0.1},
        "config rope_theta: was 10000.0, is now 9": {"config_overrides": "rope_theta=9"},
        "data: was": {"tokenized_mds_train": write_rows(tmp_path / "other", book_rows(seed=1))},
        "starting weights: was": {"model_name_or_path": make_model(tmp_path / "another", seed=1)},
    }
    for message, change in changes.items():
        assert message in cli("train", *flags(copied | change), status=2)
    moved = {
        "tokenized_mds_train": write_rows(tmp_path / "moved", book_rows(), limit=10**6),
        "model_name_or_path": make_model(tmp_path / "same"),
    }
    train(copied | moved)
    assert_same_run(tmp_path / "run", stopped[0] / "unbroken")


def test_resuming_from_a_named_checkpoint_goes_back_only_once(copied, stopped, tmp_path):
    copied |= {"resume_from_checkpoint": tmp_path / "run/checkpoint-2"}
    assert "superseded-checkpoint-4" in train_with(copied, At(3, Signal(signal.SIGTERM))).output()
    assert f"Resuming from {tmp_path}/run/checkpoint-3" in train(copied).output()
    assert_same_run(tmp_path / "run", stopped[0] / "unbroken")


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_a_new_stage(stopped, tmp_path, with_optimizer):
    stage = {"init_from_checkpoint": stopped[0] / "unbroken/checkpoint-6", "init_optimizer_state": with_optimizer}
    own = {"output_dir": tmp_path, "learning_rate": 0, "max_steps": 1, "config_overrides": "rope_theta=8e6"}
    assert "config rope_theta: was 10000.0, is now 8000000.0" in train(stopped[1] | stage | own).output()
    torch.testing.assert_close(weights_of(tmp_path), weights_of(stopped[0] / "unbroken"), rtol=0, atol=0)
    scalars = json.loads((tmp_path / "checkpoint-1/manifest.json").read_text())["optimizer"]["scalars"]
    assert {each["step"]["value"] for each in scalars.values()} == {1 + 6 * with_optimizer}


def test_a_new_stage_measures_the_rounding_of_its_own_update(stopped, tmp_path):
    stage = {
        "init_from_checkpoint": stopped[0] / "unbroken",
        "export_dtype": "bfloat16",
        "fsdp": "full_shard",
        "export_rounding": "nearest",
    }
    own = {"output_dir": tmp_path, "learning_rate": 1e-5, "max_steps": 2}
    assert "Rounding to bfloat16" in train(stopped[1] | stage | own, 2).output()
    start, exported = weights_of(stopped[0] / "unbroken"), weights_of(tmp_path)
    assert main(["export", str(tmp_path), "--output_dir", str(tmp_path / "whole"), "--export_dtype", "float32"]) == 0
    trained = weights_of(tmp_path / "whole")
    lost, moved = (
        torch.cat([(trained[name] - other[name].float()).flatten() for name in trained]) for other in (exported, start)
    )
    assert metadata_of(tmp_path)["exported_update"]["error"] == pytest.approx(
        float(lost.norm() / moved.norm()), rel=1e-3
    )


def test_a_finished_run_is_left_as_it_is(cli, stopped):
    folder = stopped[0] / "unbroken"
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    assert "already finished" in cli("train", "--recipe", folder / "recipe.yaml")
    assert "was 6, is now 9" in cli("train", "--recipe", folder / "recipe.yaml", "--max_steps", 9, status=2)
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


def test_someone_elses_folder_is_refused(cli, settings, model_dir):
    assert "not a long-finetune run" in cli("train", *flags(settings | {"output_dir": model_dir}), status=2)


def test_one_writer_and_no_stale_lock(settings, tmp_path):
    settings |= {"max_steps": 10**6, "save_steps": 0}
    for _ in range(2):  # the second starts just after the first was killed
        first = start(settings)
        try:
            until(lambda: "step 2/" in first.output())  # noqa: B023
            second = start(settings, 2)
            assert "Another job is writing" in second.refusal() and not second.output(1)
            assert metadata_of(tmp_path / "run")["state"] == "running"
        finally:
            first.kill()
    assert [attempt["state"] for attempt in metadata_of(tmp_path / "run")["attempts"]] == ["dead"]


def test_a_live_job_on_another_node_is_noticed_without_locks(copied, tmp_path, monkeypatch):
    from finetune import UserError
    from finetune.run import folder

    run = folder.RunFolder(tmp_path / "run")
    run.update(state="running", host="elsewhere")
    monkeypatch.setattr(folder, "STALE_SECONDS", 2)
    run.claim()  # its heart has stopped
    run.update()
    monkeypatch.setattr(folder.time, "sleep", lambda _: run.update())
    with pytest.raises(UserError, match="on elsewhere"):
        run.claim()


def test_disk_space_is_checked_first(cli, settings):
    output = cli("train", *flags(settings | {"max_steps": 10**8, "save_steps": 1}), status=2)
    assert "Lower save_total_limit" in output and settings["output_dir"] in output


def fill_disk(model):
    real = Path.open
    Path.open = lambda path, *a, **k: real(Path("/dev/full") if "optimizer" in path.name else path, *a, **k)


def poison(model):
    local(model.model.layers[1].mlp.up_proj.weight)[0, 0] = torch.nan


def exhaust(model):
    torch.empty(2**48)


def crash(model):
    raise ValueError("the first real cause")


FAILURES = {
    "full disk": (fill_disk, "optimizer-00001.safetensors: No space left on device"),
    "nan": (poison, "Step 4 is not finite"),
    "killed": (Signal(signal.SIGKILL), "A rank or node was lost"),
    "out of memory": (exhaust, "set chunk_tokens"),
    "crash": (crash, "ValueError: the first real cause"),
}


@pytest.mark.parametrize("kind", FAILURES)
def test_a_failure_on_one_rank_ends_all_and_loses_nothing(stopped, tmp_path, kind):
    action, cause = FAILURES[kind]
    settings = stopped[1] | {"output_dir": tmp_path, "fsdp": "full_shard", "save_total_limit": 1}
    ranks = train_with(settings, At(3, action, 1, "on_step_begin"), ranks=2, ok=False)
    snapshot = metadata_of(tmp_path)
    assert all(ranks.codes) and snapshot["state"] == "failed" and cause in snapshot["failure"]["cause"]
    assert cause in ranks.output() and (kind != "nan" or ".mds, row " in ranks.output())
    assert checkpoints(tmp_path) == ["checkpoint-2"] and len(metrics_of(tmp_path)) == (4 if kind == "full disk" else 3)
    train(settings)
    assert_same_run(tmp_path, stopped[0] / "unbroken", 1e-5)


def slow_disk(model):
    real = os.fsync
    os.fsync = lambda file: (time.sleep(0.3), real(file))


def test_a_save_in_flight_survives_a_nan(stopped, tmp_path):
    settings = stopped[1] | {"output_dir": tmp_path, "async_save": True}
    train_with(settings, At(2, slow_disk), At(2, poison, event="on_step_begin"), ok=False)
    assert metadata_of(tmp_path)["state"] == "failed" and checkpoints(tmp_path) == ["checkpoint-2"]


class Stuck(TrainerCallback):
    """Like a rank inside a GPU collective, which no closed socket wakes."""

    def on_step_begin(self, args, state, control, **kwargs):
        if os.environ["RANK"] == "0" and state.global_step == 1:
            time.sleep(3600)


def test_a_stuck_rank_ends_when_another_dies(settings):
    ranks = train_with(settings, Stuck(), At(1, Signal(signal.SIGKILL), 1, "on_step_begin"), ranks=2, ok=False)
    assert ranks.codes == [1, -9] and "was lost" in metadata_of(settings["output_dir"])["failure"]["cause"]


def test_chaos(tmp_path):
    landed = chaos.survive(tmp_path, kills=4, seed=0)
    assert sum(landed.values()) == 4 and landed["save"] and landed["export"]
