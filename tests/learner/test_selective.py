"""Selective learning, and the teacher's losses on disk."""

import json
import os
import signal

import numpy as np
import plain
import pytest
from callbacks import KillAt
from families import make_family
from parity import LEVELS, assert_parity, case, small_tiles
from ranks import Ranks, _command, train, train_with
from tiny import (
    assert_same_run,
    awkward_rows,
    book_rows,
    flags,
    make_model,
    make_tokenizer,
    metadata_of,
    metrics_of,
    tree_rows,
    write_rows,
)

from finetune.learner.objectives.selective import highest
from finetune.run import second_model as scores


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another family and size, with a padded vocabulary, and with dropout that must stay off."""
    return str(
        make_family(
            tmp_path_factory.mktemp("teacher"), "gemma3_text", hidden_size=48, vocab_size=384, attention_dropout=0.5
        )
    )


def test_the_top_share_is_rounded_up_and_ties_go_to_the_earliest():
    assert highest(np.arange(100.0), 0.07).sum() == 7 and highest(np.arange(10.0), 0.11).tolist() == [0] * 8 + [1] * 2
    assert highest(np.array([1, 2, 1 + 1e-6, 1 - 1e-6, 1 + 2e-6]), 0.5).tolist() == [1, 1, 1, 0, 0]
    assert highest(np.array([5, np.nan, 9]), 0.3).tolist() == [0, 1, 0]


@pytest.mark.parity
@pytest.mark.parametrize("ranks", [1, 2])
def test_both_schemes_equal_the_plain_loop(tmp_path, model_dir, teacher, ranks):
    cases = []
    for seed in range(6):
        own = {
            "selection_scheme": ["token", "batch"][seed % 2], "selection_ratio": [0.3, 0.55, 1][seed % 3],
            "memory_level": LEVELS[seed % 5], "seq_parallel_size": ranks if seed < 3 else 1, "fsdp": "full_shard",
            "per_device_max_tokens": 300 if seed > 1 else None, "lora_r": 2 if seed == 4 else None,
        }  # fmt: skip
        rows = awkward_rows(seed) if seed % 4 < 2 else tree_rows(seed)
        cases.append(case(tmp_path, model_dir, rows, teacher_name_or_path=teacher, **own))
    assert_parity(ranks, cases, small_tiles)


def test_with_nothing_but_ties_every_layout_keeps_the_same_targets(settings, model_dir, tmp_path):
    settings |= {"teacher_name_or_path": model_dir, "selection_ratio": 0.4, "max_steps": 1, "warmup_ratio": 0}
    train(settings | {"output_dir": tmp_path / "one/run", "share_prefixes": False})
    train(settings | {"seq_parallel_size": 3}, 3)
    assert_same_run(tmp_path / "run", tmp_path / "one/run", 2e-5)


def test_metrics_and_the_plan(cli, settings, teacher, shards_dir, tmp_path):
    settings |= {"tokenized_mds_validation": shards_dir, "learning_rate": 0}
    own = {
        "teacher_name_or_path": teacher,
        "selection_scheme": "batch",
        "selection_ratio": 0.5,
        "share_prefixes": False,
    }
    train(settings | {"output_dir": tmp_path / "plain"})
    train(settings | own)
    (*found, last), (*wanted, unselected) = metrics_of(tmp_path / "run", None), metrics_of(tmp_path / "plain", None)
    for line, whole in zip(found, wanted, strict=True):
        assert line["all_targets_loss"] == pytest.approx(whole["loss"]) != line["loss"]
        assert line["target_tokens"] == whole["target_tokens"] and 0 < line["kept_share"] < 1
    assert last["eval_loss"] == pytest.approx(unselected["eval_loss"])

    def plan(**changes):
        return json.loads(cli("plan", *flags(settings | own | changes), "--gpus", 1, "--json"))["flops_by_part"]

    half, whole = plan(), plan(selection_ratio=1)
    assert half["arithmetic"] == pytest.approx(whole["arithmetic"] / 2, rel=0.1)
    assert half["scoring"] == pytest.approx(whole["arithmetic"] / 3) and half["teacher"] > 0


def _scoring(argv, stop_after, number):
    scores.ROWS_PER_FILE, score_file = 3, scores.Scores._score_rows

    def counted(self, *arguments):
        score_file(self, *arguments)
        if self.written == stop_after:
            os.kill(os.getpid(), number)

    scores.Scores._score_rows = counted
    return _command(argv)


def test_scoring_resumes_and_is_shared(settings, teacher, tmp_path):
    def attempt(ranks=1, stop_after=None, number=None, **changes):
        argv = ["train", *flags(settings | {"teacher_name_or_path": teacher, "fsdp": "full_shard"} | changes)]
        return Ranks(ranks, _scoring, argv, stop_after, number)

    def files():
        return {path: path.stat().st_mtime_ns for path in sorted(tmp_path.glob("teacher-losses/*/*.npy"))}

    attempt(2, 1, signal.SIGKILL).wait(ok=False)
    first = files()
    assert "Stopped by SIGTERM after step 0" in attempt(1, 1, signal.SIGTERM).wait().output()
    assert len(first) == 1 and len(files()) == 2 and metadata_of(tmp_path / "run")["state"] == "preempted"
    together = [attempt(), attempt(output_dir=tmp_path / "second", learning_rate=1e-4)]
    assert sum(each.wait().output().count("Teacher: ") for each in together) == 2
    assert first.items() < files().items() and len(files()) == 4

    stock, stored = plain.stock_model(teacher), np.concatenate([np.load(path) for path in files()])
    wanted = np.concatenate([-plain.log_probabilities(stock, *row[0]).detach() for row in book_rows()])
    assert stored == pytest.approx(wanted, rel=1e-5)
    next(iter(first)).write_bytes(b"cut")
    assert "1 file still to compute" in attempt(output_dir=tmp_path / "third").wait().output()
    assert_same_run(tmp_path / "third", tmp_path / "run", 1e-5)
    other = write_rows(tmp_path / "other", book_rows(1, seed=1))
    assert "2 files still" in attempt(output_dir=tmp_path / "fourth", tokenized_mds_train=other).wait().output()


def test_killed_and_resumed(cli, settings, teacher, model_dir, tmp_path):
    settings |= {"teacher_name_or_path": teacher, "save_steps": 1}
    train(settings | {"output_dir": tmp_path / "unbroken"})
    train_with(settings, KillAt(2), ranks=2, ok=False)
    assert "selection_ratio: was 0.6" in cli("train", *flags(settings | {"selection_ratio": 0.5}), status=2)
    assert "teacher: was" in cli("train", *flags(settings | {"teacher_name_or_path": model_dir}), status=2)
    train(settings)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 2e-5)


def test_refusals(cli, settings, tmp_path):
    make_tokenizer(corpus="other words entirely").save_pretrained(foreign := make_model(tmp_path / "foreign"))
    assert "another vocabulary" in cli("train", *flags(settings), "--teacher_name_or_path", foreign, status=2)
    assert "does nothing without teacher" in cli("train", *flags(settings), "--selection_ratio", 0.5, status=2)


def test_the_teacher_scores_only_the_rows_that_the_run_trains_on(cli, settings, teacher, tmp_path):
    cli("train", *flags(settings | {"teacher_name_or_path": teacher, "max_steps": 1, "global_batch_size": 2}))
    stored = np.concatenate([np.load(path) for path in tmp_path.glob("teacher-losses/*/*.npy")])
    assert np.isfinite(stored).sum() == metrics_of(tmp_path / "run")[0]["target_tokens"] < len(stored)
