import gc
import os
import tempfile
from pathlib import Path

import pytest

# Before any library reads them. Models come from the user's Hub cache; everything that we cache goes to a new folder.
_HOME = Path(os.environ.get("HF_HOME", "~/.cache/huggingface")).expanduser()
os.environ.setdefault("HF_HUB_CACHE", str(_HOME / "hub"))
_SCRATCH = tempfile.TemporaryDirectory(prefix="finetune-tests-")
os.environ.update(
    HF_HOME=_SCRATCH.name,
    WANDB_MODE="offline",
    WANDB_CONFIG_DIR=_SCRATCH.name,
    WANDB_ERROR_REPORTING="false",
    GLOO_SOCKET_IFNAME="lo" if os.uname().sysname == "Linux" else "lo0",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
)

SCORER = "def digits(record, reply):\n    return sum(map(str.isdigit, reply)) - record.get('handicap', 0)\n"


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    from tiny import make_model

    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def shards_dir(tmp_path_factory):
    from tiny import book_rows, write_rows

    return write_rows(tmp_path_factory.mktemp("shards"), book_rows())


@pytest.fixture
def settings(model_dir, shards_dir, tmp_path):
    """A run of 3 steps per epoch."""
    return {
        "model_name_or_path": str(model_dir),
        "tokenized_mds_train": str(shards_dir),
        "output_dir": str(tmp_path / "run"),
        "global_batch_size": 4,
        "learning_rate": 1e-3,
        "adam_epsilon": 1e-5,
        "weight_decay": 0.1,
        "warmup_ratio": 0.1,
        "min_lr_ratio": 0.1,
    }


@pytest.fixture
def cli(capsys):
    """Run a command in this process. Returns its output, after checking its exit status."""
    from finetune.cli import main

    def run(*argv, status=0):
        capsys.readouterr()
        found = main([str(word) for word in argv])
        captured = capsys.readouterr()
        assert found == status, captured.out + captured.err
        return captured.out if "--json" in argv else captured.out + captured.err

    return run


@pytest.fixture
def generate(cli, model_dir, tmp_path, monkeypatch):
    """Run `finetune generate` on some records. Returns its lines, or what it said if it is to fail."""
    from tiny import write_jsonl

    from finetune.support.files import read_lines

    monkeypatch.chdir(tmp_path)
    (tmp_path / "rating.py").write_text(SCORER)

    def run(records, *more, output="replies.jsonl", status=0):
        argv = "--data", write_jsonl(tmp_path / "prompts.jsonl", records), "--output", output, "--max_new_tokens", 12
        said = cli("generate", model_dir, *argv, *more, status=status)
        return said if status else read_lines(tmp_path / output)

    return run


@pytest.fixture(scope="module")
def forked_commands():
    """Scripts' and sweeps' `python -m finetune` start in a moment, since they are forked as ranks are."""
    from forked import serving

    with serving() as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield


def pytest_collection_finish():
    gc.freeze()  # what the tests import is never garbage, and would be walked by each collection
    gc.set_threshold(50_000)  # The collector then runs less often, which saves time.
