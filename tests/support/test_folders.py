"""For every writer of a folder, a kill or a full disk at any point leaves the old content or the new.

Python's audit hook sees each call that changes a file system, just before it happens. What the folder holds at that
moment is what a kill would leave, and an error raised there is what a full disk would give.
"""

import contextlib
import errno
import itertools
import os
import shutil
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from ranks import Ranks
from tiny import book_chats, flags, weights_of, write_jsonl

from finetune import Learner, Trainer, UserError, load_recipe
from finetune.cli import main
from finetune.support import folders
from finetune.support.errors import RunError
from finetune.support.folders import StagedFolder, settle

EXAMPLES = [{"input_ids": [5, 6, 7, 8]}]
NEEDING_SPACE = ("open", "os.mkdir", "os.rename", "os.link", "os.symlink")


class Changes:
    """Calls `before` ahead of each change to the file system. An audit hook stays for ever, so use it in a rank."""

    def __init__(self):
        self.before = None
        self._busy = threading.Lock()
        sys.addaudithook(self._hear)

    def _hear(self, event, arguments):
        if not self.before or event not in (*NEEDING_SPACE, "os.remove", "os.rmdir"):
            return
        if (event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)) and self._busy.acquire(blocking=False):
            try:
                self.before(event, str(arguments[0]))
            finally:
                self._busy.release()


def content(folder):
    """Return the bytes of each file, apart from work in progress, which lies in hidden folders or in `parts`."""
    names = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    shown = [name for name in names if len(name.parts) == 1 or not name.parts[0].startswith((".", "parts"))]
    return {str(name): (folder / name).read_bytes() for name in shown}


@dataclass
class Writer:
    write: object  # It writes the new content into the folder. An error is a UserError, or a status other than 0.
    mark: str  # The file by which a reader knows that the folder is whole.


def _stepped(model, save, folder, **settings):
    learner = Learner(model, **settings)
    save(learner, folder)
    learner.forward_backward(EXAMPLES)
    learner.optim_step(0.01)
    return lambda: save(learner, folder)


def _command(*argv):
    return main([str(word) for word in argv])


def _prepare(kind, settings, work, folder):
    """Write the old content, and return the writer of the new."""
    model = settings["model_name_or_path"]
    if kind == "save_state":
        return Writer(_stepped(model, Learner.save_state, folder), "manifest.json")
    if kind == "save_model":
        return Writer(_stepped(model, Learner.save_model, folder), "config.json")
    if kind == "adapter":
        return Writer(_stepped(model, Learner.save_model, folder, lora_r=2), "adapter_config.json")
    if kind == "export":
        Trainer(load_recipe(**settings)).train()
        return Writer(lambda: _command("export", settings["output_dir"], "--output_dir", folder), "config.json")
    chats = write_jsonl(work / "chats.jsonl", book_chats(1, 2))
    if kind == "pack":
        argv = "pack", chats, "--tokenizer", model, "--output_dir", folder, "--workers", 1, "--overwrite"
        assert _command(*argv, "--max_length", 700) == 0
        return Writer(lambda: _command(*argv, "--max_length", 2000), "index.json")
    argv = "eval", model, "--data", chats, "--output_dir", folder
    assert _command(*argv, "--max_new_tokens", 1) == 0
    return Writer(lambda: _command(*argv, "--max_new_tokens", 2), "summary.json")


def _at_every_point(kind, settings, work, situation):
    folder = work / "place/out"
    folder.parent.mkdir()
    writer = _prepare(kind, settings, work, folder)
    if situation == "on a file system that cannot exchange names":
        folders._exchange = lambda *_: False
    if situation == "beside a file of the user's":
        (folder / "notes.txt").write_text("mine")
    old = content(folder)
    shutil.copytree(folder.parent, work / "old", symlinks=True)
    changes = Changes()

    moments = []

    def keep_a_copy(*_):
        moments.append(shutil.copytree(folder.parent, work / f"moment-{len(moments)}", symlinks=True) / folder.name)

    changes.before = keep_a_copy
    assert not writer.write()
    changes.before = None
    new = content(folder)
    assert new != old and len(moments) > 3
    for moment in moments:
        assert content(moment) in (old, new) or writer.mark not in content(moment), f"{moment} could load as a mixture"
        settle(moment)
        assert content(moment) in (old, new), moment

    changed = {name for name in new if new[name] != old.get(name)}
    for failing in itertools.count():
        shutil.rmtree(folder.parent)
        shutil.copytree(work / "old", folder.parent, symlinks=True)
        calls = itertools.count()

        def fill_the_disk(event, path, calls=calls, failing=failing):
            if event in NEEDING_SPACE and path.startswith(str(folder.parent)) and next(calls) == failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)

        changes.before = fill_the_disk
        has_failed = True
        with contextlib.suppress(UserError, RunError):
            has_failed = bool(writer.write())
        changes.before = None
        settle(folder)
        found = content(folder)
        is_new = found.keys() == new.keys() and all(found[name] != old.get(name) for name in changed)
        assert is_new or (has_failed and found == old), f"the disk was full at call {failing}"
        if next(calls) <= failing:
            assert failing > 2
            return


AS_IT_IS, NO_EXCHANGE, SHARED = "alone", "on a file system that cannot exchange names", "beside a file of the user's"


@pytest.mark.parametrize(
    ("kind", "situation"),
    [
        ("save_state", AS_IT_IS),
        ("save_state", NO_EXCHANGE),
        ("save_model", AS_IT_IS),
        ("save_model", SHARED),
        ("adapter", NO_EXCHANGE),
        ("export", AS_IT_IS),
        ("pack", AS_IT_IS),
        ("pack", NO_EXCHANGE),
        ("eval", AS_IT_IS),
        ("eval", SHARED),
    ],
)
def test_a_kill_or_a_full_disk_leaves_the_old_content_or_the_new(settings, tmp_path, kind, situation):
    Ranks(1, _at_every_point, kind, settings, tmp_path, situation).wait()


def _run_at_every_point(settings, work):
    run = Path(settings["output_dir"])
    moments = []

    def keep_a_copy(_event, path):
        if run.exists() and path.startswith(str(run)):
            moments.append(shutil.copytree(run, work / f"moment-{len(moments)}", symlinks=True))

    changes = Changes()
    changes.before = keep_a_copy
    Trainer(load_recipe(**settings)).train()
    changes.before = None
    whole = content(run)
    checkpoints = [path for moment in moments for path in moment.glob("checkpoint-*[0-9]")]
    assert checkpoints and all(content(path) == content(run / path.name) for path in checkpoints)
    for moment in moments:
        if (moment / "config.json").exists():
            assert (moment / "model.safetensors").read_bytes() == whole["model.safetensors"], moment
    # From each moment of its last writes, the same command finishes the run.
    for moment in moments[-16::3]:
        assert _command("train", *flags(settings | {"output_dir": moment})) == 0
        assert (moment / "model.safetensors").read_bytes() == whole["model.safetensors"], moment


def test_a_run_s_checkpoints_and_export_are_whole_or_absent(settings, tmp_path):
    Ranks(1, _run_at_every_point, settings | {"max_steps": 2, "save_steps": 1}, tmp_path).wait()


def test_of_two_writers_at_once_the_later_commit_stays_whole(tmp_path):
    folder = tmp_path / "out"
    writers = [StagedFolder(folder, lambda: folders.contents(folder), ["mark"]) for _ in range(2)]
    for number, writer in enumerate(writers):
        for name in ("mark", "data", f"only-{number}"):
            (writer.path / name).write_text(str(number))
    writers[1].commit()
    writers[0].commit()
    assert content(folder) == {"mark": b"0", "data": b"0", "only-0": b"0"}
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("save", [Learner.save_state, Learner.save_model])
def test_a_good_save_outlives_weights_that_are_not_finite_and_other_learners(model_dir, tmp_path, save):
    learner = Learner(model_dir)
    save(learner, tmp_path / "out")
    good = content(tmp_path / "out")
    for other in (Learner(model_dir, lora_r=2), Learner(model_dir, learning_rate=0.5)):
        with pytest.raises(UserError, match="of another run or Learner"):
            save(other, tmp_path / "out")
    with torch.no_grad():
        learner.model.lm_head.weight.to_local()[0] = torch.nan
    with pytest.raises(RunError, match="are not finite"):
        save(learner, tmp_path / "out")
    assert content(tmp_path / "out") == good
    save(Learner(model_dir), tmp_path / "out")  # The same script, run again, may replace its save.
    assert weights_of(tmp_path / "out")
