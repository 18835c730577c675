"""A finished run's folder keeps the user's files and edits, and damaged caches are made again."""

import shutil

import pytest
from callbacks import At
from ranks import Ranks
from tiny import book_chats, change_a_middle_row, flags, metadata_of, write_jsonl

from finetune import Trainer, load_recipe
from finetune.cli import sweep
from finetune.models.export import writing
from finetune.run.folder import RunFolder


@pytest.fixture
def run(cli, settings, tmp_path):
    cli("train", *flags(settings))
    return tmp_path / "run"


def test_export_leaves_what_arrives_in_its_folder(cli, run, tmp_path, monkeypatch):
    write = writing.write_model
    out = tmp_path / "out"

    def write_while_files_arrive(*given):
        write(*given)
        shutil.copytree(run, out)

    monkeypatch.setattr(writing, "write_model", write_while_files_arrive)
    assert "not an empty folder" in cli("export", run, "--output_dir", out, status=2)
    assert metadata_of(out)["state"] == "finished"


def test_a_private_folder_stays_the_same_folder(cli, run, model_dir, tmp_path):
    chats = write_jsonl(tmp_path / "c.jsonl", book_chats())
    packing = "pack", chats, "--tokenizer", model_dir, "--max_length", 512, "--validation_fraction", 0.3, "--overwrite"
    for name, argv in (("a", ("export", run)), ("b", packing), ("b", packing)):
        (folder := tmp_path / name).mkdir(0o700, exist_ok=True)
        before = folder.stat()
        cli(*argv, "--output_dir", folder)
        assert (folder.stat().st_mode, folder.stat().st_ino) == (before.st_mode, before.st_ino)  # as a mount point must
        assert len(list(folder.glob("*.json"))) > 1 and not list(folder.glob(".*.partial"))


def test_edited_weights_outlive_a_repair_and_keep_the_checkpoints(cli, settings, run):
    change_a_middle_row(run)
    edited = (run / "model.safetensors").read_bytes()
    sweep._tidy(RunFolder(run))
    (run / "tokenizer.json").unlink()
    cli("train", *flags(settings))
    assert (run / "kept-model.safetensors").read_bytes() == edited and (run / "checkpoint-3").is_dir()
    sweep._tidy(RunFolder(run))
    assert not (run / "checkpoint-3").exists()


def test_a_finished_run_that_has_lost_its_records_is_not_overwritten(cli, settings, run):
    shutil.rmtree(run / "checkpoint-3")
    (run / "metadata.json").unlink()
    assert "holds a trained model" in cli("train", *flags(settings), status=2)


def _runtime(settings):
    class Sees(At):
        def on_log(self, *args, logs, **kwargs):
            self.logs = logs

    (trainer := Trainer(load_recipe(**settings, logging_steps=3), [sees := Sees(0, None)])).train()
    (line,) = trainer.state.log_history
    assert sees.logs["train_runtime"] > line["step_seconds"]


def test_the_runtime_counts_steps_that_are_not_logged(settings):
    Ranks(1, _runtime, settings).wait()


def test_a_damaged_cache_of_markers_is_made_again(cli, settings, model_dir, tmp_path):
    chats, data = write_jsonl(tmp_path / "c.jsonl", book_chats(1, 2)), tmp_path / "data"
    cli("pack", chats, "--tokenizer", model_dir, "--max_length", 512, "--output_dir", data)
    own = {"tokenized_mds_train": data, "lora_r": 2, "alora_invocation_string": "<|im_start|>assistant"}
    first = cli("plan", *(argv := flags(settings | own | {"cache_dir": tmp_path / "cache"})))
    (path,) = tmp_path.glob("cache/markers/*.npy")
    path.write_bytes(path.read_bytes()[:-9])
    assert cli("plan", *argv) == first
