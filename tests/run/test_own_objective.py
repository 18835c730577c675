"""A user's own objective: its secrets are never shown or stored, and its code is part of the run."""

import pytest
from callbacks import KillAt
from ranks import start, train, train_with
from tiny import flags, metrics_of

from finetune.support.secrets import HIDDEN, redact, redact_arguments

LOSS = '''
import torch

SCALE = 1.0


def mean(log_probs):
    return -torch.cat(log_probs).mean()


def loss(log_probs, fail=False, **others):
    """A docstring."""
    if fail:
        raise ValueError(f"The judge did not take {others['judge']['auth']} or {others['api_key']}")
    assert all("dummy" in str(value) or len(value) == 32 for value in others.values())
    return SCALE * mean(log_probs)
'''


@pytest.fixture
def own(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    (tmp_path / "mine.py").write_text(LOSS)
    return settings | {"objective": "mine:loss", "save_steps": 1}


def test_no_secret_of_its_arguments_is_shown_or_stored(cli, own, tmp_path):
    secrets = {"api_key": "dummy-one-1", "judge": {"auth": "dummy-two-2"}, "pwd": "dummy3", "x": "0123456789abcdef" * 2}
    said = train(own | {"objective_args": secrets}).output()
    failing = own | {"objective_args": secrets | {"fail": True}, "output_dir": tmp_path / "failed"}
    said += start(failing).wait(ok=False).output().partition("Traceback")[0]
    said += cli("report", tmp_path / "run", tmp_path / "failed", "--html", "r.html", "--csv", "r.csv")
    stored = [path for path in tmp_path.rglob("*") if path.is_file() and not path.name.startswith("mine.")]
    for secret in (b"dummy", secrets["x"].encode()):
        assert secret not in said.encode() and not [path for path in stored if secret in path.read_bytes()]
    assert "give --objective_args again" in cli("train", "--recipe", tmp_path / "run/recipe.yaml", status=2)
    assert "already finished" in train(own | {"objective_args": secrets | {"api_key": "dummy-renewed"}}).output()


@pytest.mark.parametrize(
    "name",
    ["api_key", "apiKey", "OPENAI_KEY", "hf_token", "password", "client-secret", "Authorization", "key", "token"],
)
def test_a_secret_is_known_by_its_name(name):
    assert redact({"judge": [{name: "Zx81-dummy"}]}) == {"judge": [{name: HIDDEN}]}
    assert "dummy" not in str(redact_arguments(["--objective_args", f"a=1,{name}=Zx81-dummy,b=2"]))
    assert "dummy" not in str(redact_arguments([f'--objective_args={{"{name}": "Zx81-dummy"}}']))


def test_ordinary_settings_are_no_secrets():
    settings = {"pad_token": "<pad>", "sort_key": "length_2", "key": "reward", "token": 7, "max_tokens": 123456789}
    assert redact(settings) == settings


def test_edited_code_does_not_resume_a_run_but_may_branch_it(own, tmp_path):
    train_with(own, KillAt(2), ok=False)
    for old, new in (("SCALE = 1.0", "SCALE = -2.0"), (".mean()", ".sum()")):
        (tmp_path / "mine.py").write_text(LOSS.replace(old, new))
        assert "code of the objective: was" in start(own).refusal()
    train(own | {"branch_from_checkpoint": tmp_path / "run", "output_dir": tmp_path / "branch"})
    (tmp_path / "mine.py").write_text(LOSS.replace("A docstring.", "Other words.") + "\n\ndef unused():\n    pass\n")
    train(own)
    assert [line["step"] for line in metrics_of(tmp_path / "run")] == [1, 2, 3]


def test_a_queued_job_takes_no_secret(cli, own):
    argv = *flags(own | {"objective_args": {"api_key": "dummy-one-1"}}), "--scheduler", "slurm", "--dry_run"
    assert "dummy" not in cli("submit", *argv)
