"""What is the user's stays, what is ranked is alike, and a bad file or value is no traceback."""

import json
import os
import shutil

import pytest
from ranks import Ranks
from test_identity import At, Killed, change_a_middle_row, kill
from test_objectives import pair_rows, write_rated
from tiny import book_chats, book_rows, flags, metadata_of, metrics_of, write_jsonl, write_rows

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


def test_evaluations_do_not_replace_each_other(cli, model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ds").mkdir()
    for split in ("test", "validation"):
        write_jsonl(tmp_path / f"ds/{split}.jsonl", book_chats(1, len(split) // 4))
    for owner in "ab":
        shutil.copytree(model_dir, tmp_path / owner / "final")
    for model, split in (("a/final", "test"), ("a/final", "validation"), ("b/final", "validation")):
        cli("eval", model, "--data", "ds", "--split", split, "--max_new_tokens", 1)
    found = [json.loads(path.read_text())["model"] for path in tmp_path.glob("eval/*/summary.json")]
    assert sorted((x["name"], x["examples"]) for x in found) == [("a/final", 1), ("a/final", 2), ("b/final", 2)]


def test_eval_reads_held_out_records_as_pack_did(cli, model_dir, tmp_path):
    records = [{"prompt": f"{n} " * 80, "answer": "a long story", "verdict": "yes"} for n in range(10)]
    data, options = (
        tmp_path / "data",
        ("--max_length", 512, "--validation_fraction", 0.3, "--completion_field", "verdict"),
    )
    cli("pack", write_jsonl(tmp_path / "c.jsonl", records), "--tokenizer", model_dir, "--output_dir", data, *options)
    cli("eval", model_dir, "--data", data / "validation.jsonl", "--max_new_tokens", 1, "--output_dir", tmp_path / "e")
    lines = (tmp_path / "e/predictions.jsonl").read_text().splitlines()
    assert {json.loads(line)["reference"] for line in lines} == {"yes"}


def _until(settings, step):
    with pytest.raises(Killed):
        Trainer(load_recipe(**settings), [At(step, kill)]).train()


def _ranked(cli, tmp_path, *runs):
    cli("report", *runs, "--csv", tmp_path / "r.csv")
    head, *rows = (line.split(",") for line in (tmp_path / "r.csv").read_text().splitlines())
    return {row[1]: dict(zip(head, row, strict=False)) for row in rows}


def test_the_best_whole_checkpoint_is_exported_and_ranked(cli, settings, tmp_path):
    other = write_rows(tmp_path / "other", book_rows(1, seed=5))
    own = settings | {"tokenized_mds_validation": str(other), "eval_steps": 1, "save_steps": 1, "max_steps": 9}
    own |= {"load_best_model_at_end": True, "learning_rate": 0.03, "logging_steps": 4, "warmup_ratio": 0}
    Ranks(1, _until, own, 9).wait()
    run = tmp_path / "run"
    losses = {line["step"]: line["eval_loss"] for line in metrics_of(run) if "eval_loss" in line}
    best, second = sorted(losses, key=losses.get)[:2]
    (run / f"checkpoint-{best}/model-00000.safetensors").write_bytes(b"")
    assert f"Step {best} had a better" in cli("train", *flags(own))
    assert metadata_of(run)["exported_step"] == second
    assert float(_ranked(cli, tmp_path, run)["run"]["eval_loss"]) == losses[second]


def test_only_losses_on_the_same_data_are_ranked(cli, settings, tmp_path):
    easy, hard = settings["tokenized_mds_train"], str(write_rows(tmp_path / "other", book_rows(1, seed=5)))
    own = settings | {"eval_steps": 1, "save_steps": 1, "max_steps": 6, "learning_rate": 0.03}
    Ranks(1, _until, own | {"tokenized_mds_validation": easy}, 6).wait()
    for name, data in (("run", hard), ("alike", hard), ("unlike", easy)):
        cli("train", *flags(own | {"tokenized_mds_validation": data, "output_dir": tmp_path / name}))
    found = _ranked(cli, tmp_path, *(tmp_path / name for name in ("unlike", "run", "alike")))
    assert [name for name, row in found.items() if not row["rank"]] == ["unlike"] and int(
        found["run"]["best_eval_step"]
    ) >= 5


def _runtime(settings):
    class Sees(At):
        def on_log(self, *args, logs, **kwargs):
            self.logs = logs

    (trainer := Trainer(load_recipe(**settings, logging_steps=3), [sees := Sees(0, None)])).train()
    (line,) = trainer.state.log_history
    assert sees.logs["train_runtime"] > line["step_seconds"]


def test_the_runtime_counts_steps_that_are_not_logged(settings):
    Ranks(1, _runtime, settings).wait()


def test_a_files_name_cannot_drive_the_terminal(cli, settings, model_dir, tmp_path):
    (folder := tmp_path / "a\x1b[2Jb").mkdir()
    chats, data, run = write_jsonl(folder / "c\x1b[2J.jsonl", book_chats(1, 2)), folder / "data", folder / "run"
    for argv in (
        ("pack", chats, "--tokenizer", model_dir, "--max_length", 512, "--output_dir", data),
        ("inspect", data),
        ("train", *flags(settings | {"tokenized_mds_train": data, "output_dir": run})),
        ("export", run, "--output_dir", folder / "model"),
        ("eval", run, "--data", chats, "--max_new_tokens", 1),
        ("report", run, "--csv", folder / "r.csv"),
    ):
        assert "\x1b[2J" not in cli(*argv), argv[0]


@pytest.mark.parametrize(
    "argv", [("--max_steps", 10**18), ("--lora_r", 10**12), ("--nodes", 10**9), ("--num_train_epochs", 9e7)], ids=str
)
def test_absurd_values_are_refused(cli, settings, argv):
    assert argv[0][2:] in cli("plan", *flags(settings), *argv, status=2)


def test_a_folder_that_cannot_be_written(cli, settings, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert "lies under the file" in cli("train", *flags(settings | {"output_dir": tmp_path / "file/run"}), status=2)
    monkeypatch.setattr(os, "access", lambda *_, **__: False)  # root may write anywhere
    assert "Cannot write" in cli("train", *flags(settings), status=2)


def test_a_damaged_cache_of_markers_is_made_again(cli, settings, model_dir, tmp_path):
    chats, data = write_jsonl(tmp_path / "c.jsonl", book_chats(1, 2)), tmp_path / "data"
    cli("pack", chats, "--tokenizer", model_dir, "--max_length", 512, "--output_dir", data)
    own = {"tokenized_mds_train": data, "lora_r": 2, "alora_invocation_string": "<|im_start|>assistant"}
    first = cli("plan", *(argv := flags(settings | own | {"cache_dir": tmp_path / "cache"})))
    (path,) = tmp_path.glob("cache/markers/*.npy")
    path.write_bytes(path.read_bytes()[:-9])
    assert cli("plan", *argv) == first


def test_only_losses_that_measure_the_same_are_ranked(cli, settings, tmp_path):
    data = write_rated(tmp_path / "pairs", pair_rows(0))
    own = settings | {"tokenized_mds_train": data, "tokenized_mds_validation": data, "max_steps": 1}
    runs = {
        "dpo": {"objective": "dpo"},
        "dpo-faster": {"objective": "dpo", "learning_rate": 3e-3},
        "dpo-other-beta": {"objective": "dpo", "beta": 0.5},
        "plain": {"objective": "sft"},
    }
    for name, changes in runs.items():
        cli("train", *flags(own | changes | {"output_dir": tmp_path / name}))
    folders = [tmp_path / name for name in runs]
    assert [name for name, row in _ranked(cli, tmp_path, *folders).items() if row["rank"]] == ["dpo-faster", "dpo"]
    assert "Not ranked by eval loss: dpo-other-beta, plain" in cli("report", *folders)
    cli("report", *folders[:2], "--rank_by", "eval_margin", "--csv", tmp_path / "r.csv")
    assert (tmp_path / "r.csv").read_text().splitlines()[1].startswith("1,dpo-faster")


def test_a_report_replaces_only_an_earlier_report(cli, run, tmp_path):
    for flag, name in (("--html", "chats.jsonl"), ("--csv", "mine.csv")):
        (tmp_path / name).write_text("prompt,completion\n")
        assert "is not an earlier report" in cli("report", run, flag, tmp_path / name, status=2)
        assert (tmp_path / name).read_text() == "prompt,completion\n"
    for _ in range(2):
        cli("report", run, "--html", tmp_path / "r.html", "--csv", tmp_path / "r.csv")


def test_probes_do_not_replace_their_own_haystack(cli, model_dir, tmp_path):
    haystack = write_jsonl(tmp_path / "a.jsonl", [{"text": "The road was long. " * 200}])
    before = haystack.read_bytes()
    argv = "--tokenizer", model_dir, "--lengths", 300, "--haystack", tmp_path, "--output", haystack, "--overwrite"
    assert "input" in cli("probes", *argv, status=2)
    assert haystack.read_bytes() == before
