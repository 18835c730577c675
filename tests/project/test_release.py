"""What was released keeps working. Add to `release/`; never change what is there."""

import inspect
import json
import re
import shutil
import sys
from pathlib import Path

import plain
import pytest
import torch
from chats import NO_THOUGHT, encode
from ranks import ROOT, train
from tiny import metadata_of, metrics_of

import finetune
from finetune import cli as commands
from finetune.batching.microbatch import Document, Targets
from finetune.config.spellings import KEYS
from finetune.data.tokenizer import load_tokenizer
from finetune.engine.decoder import Predictions
from finetune.engine.head import Head
from finetune.learner.objectives.base import Prepared
from finetune.models.checkpoint.format import _checksum
from finetune.support.files import read_lines

RELEASE = ROOT / "tests" / "release"
pytestmark = pytest.mark.core


def surface(capsys):
    flags = {}
    for name in commands.COMMANDS:
        with pytest.raises(SystemExit):
            raise SystemExit(commands.main([name, "--help_all" if name == "train" else "--help"]))
        flags[name] = sorted(set(re.findall(r"^  (--\w+)", capsys.readouterr().out, re.MULTILINE)))
    callables = {
        "Trainer": finetune.Trainer,
        "Trainer.train": finetune.Trainer.train,
        "load_recipe": finetune.load_recipe,
    }
    for kind, names in {
        finetune.Learner: "forward forward_backward generate optim_step save_state load_state save_model losses "
        "arrange",
        finetune.Objective: "begin prepare step_loss loss for_validation",
        Head: "cross_entropy log_probabilities sum_over",
        Predictions: "column",
    }.items():
        callables |= {f"{kind.__name__}.{name}": getattr(kind, name) for name in names.split()}
    handed = Document, Targets, Prepared
    return {
        "names": [name for name in finetune.__all__ if hasattr(finetune, name)],
        "parameters": {name: list(inspect.signature(function).parameters) for name, function in callables.items()},
        "handed to an objective": {kind.__name__: list(kind.__dataclass_fields__) for kind in handed},
        "flags": flags,
        "defaults": {key: field.default for key, field in KEYS.items()},
        "recipes": sorted(str(path.relative_to(ROOT / "recipes")) for path in ROOT.glob("recipes/**/*.yaml")),
    }


def test_the_public_surface_is_pinned(capsys):
    """A new name is added to the file. None may leave it, and no default may change."""
    assert surface(capsys) == json.loads((RELEASE / "surface.json").read_text())


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A model, shards, and a run that two ranks left at step 2 of 6."""
    monkeypatch.chdir(shutil.copytree(RELEASE / "v1", tmp_path / "v1"))
    return tmp_path / "v1"


def test_version_1_opens_and_resumes(cli, stored):
    assert "[[<answer>" in cli("inspect", "shards", "--verify", "--tokenizer", "model")
    assert "preempted" in cli("report", "run")
    cli("export", "run/checkpoint-2", "--output_dir", "exported")
    train({"recipe": "run/recipe.yaml"})
    assert (metadata_of("run")["state"], metadata_of("run")["resumed_from_step"]) == ("finished", 2)
    for found, wanted in zip(metrics_of("run"), json.loads((stored / "unbroken.json").read_text()), strict=True):
        assert found == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("file", ["shards/manifest.json", "run/metadata.json", "run/checkpoint-2/manifest.json"])
def test_a_later_format_is_refused_and_left_alone(cli, stored, file):
    later = json.loads((stored / file).read_text()) | {"format_version": 99}
    (stored / file).write_text(json.dumps(later | {"checksum": _checksum(later)}))
    assert "Upgrade long-finetune" in cli("train", "--recipe", "run/recipe.yaml", status=2)
    assert (stored / "run/checkpoint-2").is_dir()


@pytest.mark.parametrize("run", ["adapter", "experts"])
def test_version_2_opens_and_resumes(cli, tmp_path, monkeypatch, run):
    """Two ranks left each at step 2 of 4, on traces in named groups. One is an activated adapter with a teacher."""
    pytest.importorskip("peft")
    monkeypatch.chdir(shutil.copytree(RELEASE / "v2", tmp_path / "v2"))
    assert "[[" in cli("inspect", "shards", "--verify", "--tokenizer", "model")
    cli("export", f"{run}/checkpoint-2", "--output_dir", "exported")
    said = train({"recipe": f"{run}/recipe.yaml"}).output()
    assert metadata_of(run)["resumed_from_step"] == 2 and ("0 files still to compute" in said) == (run == "adapter")
    for found, wanted in zip(metrics_of(run), json.loads(Path("unbroken.json").read_text())[run], strict=True):
        assert found == pytest.approx(wanted, rel=1e-4)


def test_a_version_2_adapter_and_its_evaluation(cli, tmp_path, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.chdir(shutil.copytree(RELEASE / "v2", tmp_path / "v2"))
    stored = json.loads(Path("finished/eval/traces/summary.json").read_text())
    assert "accuracy per task on traces.jsonl" in cli("report", "finished")
    argv = "--data", "traces.jsonl", "--last_turn_only", "--max_new_tokens", 2, "--output_dir", "again", "--json"
    found = json.loads(cli("eval", "finished", "--adapter_base", "model", *argv))
    # It was judged when the empty thought that opens each answer was no target.
    model, tokenizer = plain.with_adapter("model", "finished"), load_tokenizer(Path("finished"))
    records = map(json.loads, Path("traces.jsonl").read_text().splitlines())
    examples = [encode(tokenizer, record, last_turn_only=True)[0] for record in records]
    losses = torch.stack([-plain.log_probabilities(model, example.ids, example.mask) for example in examples])
    assert losses[:, len(tokenizer.encode(NO_THOUGHT, add_special_tokens=False)) :].mean().item() == pytest.approx(
        stored["model"]["loss"], rel=1e-4
    )
    assert found["model"]["loss"] == pytest.approx(losses.mean().item(), rel=1e-4)


@pytest.mark.parametrize("run", ["mesh", "student"])
def test_version_3_opens_and_resumes(cli, tmp_path, monkeypatch, run):
    """Two ranks left each at step 2 of 4: split by tensor and experts on rollouts, or in 4 bits with a teacher."""
    pytest.importorskip("peft")
    monkeypatch.chdir(shutil.copytree(RELEASE / "v3", tmp_path / "v3"))
    moved = ["--adapter_base", "model"] if run == "student" else []
    cli("export", f"{run}/checkpoint-2", "--output_dir", "exported", *moved)
    said = train({"recipe": f"{run}/recipe.yaml", "tensor_parallel_size": 1, "expert_parallel_size": 1}).output()
    assert metadata_of(run)["resumed_from_step"] == 2 and (run == "mesh" or "0 files still to compute" in said)
    for found, wanted in zip(metrics_of(run), json.loads(Path("unbroken.json").read_text())[run], strict=True):
        assert found == pytest.approx(wanted, rel=1e-4, abs=1e-6)


def test_version_3_replies_and_evaluation(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE / "v3", tmp_path / "v3"))
    said = cli("report", "finished")
    assert "finished ties with model (base)" in said and "0.0% of 8 (" in said
    argv = "--tokenizer", "model", "--max_length", 128, "--reward_field", "reward", "--group_by", "prompt_index"
    cli("pack", "replies.jsonl", *argv, "--output_dir", "again")
    assert cli("inspect", "again", "--verify").replace("again", "rollouts") == cli(
        "inspect", "rollouts", "--verify", "--tokenizer", "model"
    )


def test_version_4_shards_with_a_teacher_s_prompt_and_version_2_replies(cli, tmp_path, monkeypatch):
    """The shards were packed from the replies, which the model of version 3 sampled."""
    monkeypatch.chdir(shutil.copytree(RELEASE / "v4", tmp_path / "v4"))
    shutil.copytree(RELEASE / "v3/model", "model")
    cli("pack", "replies.jsonl", "--tokenizer", "model", "--max_length", 128, "--output_dir", "again")
    for shards in ("taught", "again"):
        argv = "--tokenized_mds_train", shards, "--objective", "distill", "--max_steps", 2, "--learning_rate", 1e-3
        cli("train", "--model", "model", *argv, "--output_dir", f"{shards}-run")
        for found, wanted in zip(
            metrics_of(f"{shards}-run"), json.loads(Path("unbroken.json").read_text()), strict=True
        ):
            assert found == pytest.approx(wanted, rel=1e-3, abs=1e-6)


@pytest.fixture
def runs_on_own_files(tmp_path, monkeypatch):
    """Two runs of `train --data` on a table and its documents. Each was left at step 2 of 4."""
    pytest.importorskip("peft")
    monkeypatch.chdir(shutil.copytree(RELEASE / "v4", tmp_path / "v4"))
    shutil.copytree(RELEASE / "v3/model", "model")


def test_a_run_on_own_files_with_dropout_resumes_and_keeps_its_held_out_records(cli, runs_on_own_files):
    cli("train", "--recipe", "own/recipe.yaml")
    assert metadata_of("own")["resumed_from_step"] == 2
    for found, wanted in zip(metrics_of("own"), json.loads(Path("own-unbroken.json").read_text()), strict=True):
        assert found == pytest.approx(wanted, rel=1e-4)
    judged = json.loads(cli("eval", "own", "--loss_only", "--json"))
    assert judged["model"]["loss"] == pytest.approx(metrics_of("own")[-1]["eval_loss"], rel=1e-4)


def test_an_online_run_resumes_and_keeps_its_replies_of_version_1(cli, runs_on_own_files, monkeypatch):
    Path("rating.py").write_text("def length(record, reply):\n    return len(reply)\n")
    monkeypatch.delitem(sys.modules, "rating", raising=False)
    stored = {path: path.read_text() for path in Path("online/replies").iterdir()}
    cli("train", "--recipe", "online/recipe.yaml")
    assert (metadata_of("online")["state"], metadata_of("online")["resumed_from_step"]) == ("finished", 2)
    assert len(stored) == 2 and all(path.read_text() == text for path, text in stored.items())
    old, new = (read_lines(Path(f"online/replies/step-00000{step}.jsonl"))[0] for step in (2, 4))
    assert (old.keys(), old["format_version"]) == (new.keys(), new["format_version"])
