"""A newcomer's slips: the right thing in the wrong place, and settings that are allowed but seldom meant."""

import io
import json
import os
import re
import types

import pytest
from ranks import train
from tiny import book_chats, flags, make_model, metrics_of, write_jsonl

from finetune.run.progress import Progress


@pytest.fixture
def packed(cli, model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl("chats.jsonl", book_chats(4, 2))
    options = "--max_length 131072 --output_dir data --validation_fraction 0.25"
    return cli("pack", "chats.jsonl", "--tokenizer", model_dir, *options.split())


def test_a_run_of_one_step_learns(packed, settings):
    assert "1 row will give few steps" in packed
    train(settings | {"tokenized_mds_train": "data"})
    assert [line["learning_rate"] for line in metrics_of(settings["output_dir"])] == [settings["learning_rate"]]


def test_documents_beyond_the_model_s_positions(cli, settings, tmp_path):
    assert "is made for" not in cli("plan", *flags(settings))
    assert "is made for 16." in cli("plan", *flags(settings), "--config_overrides", "max_position_embeddings=16")
    short_model = make_model(tmp_path / "short", max_position_embeddings=16)
    short = flags(settings | {"max_steps": 1, "model_name_or_path": short_model})
    assert "--allow long_documents" in cli("train", *short, status=2)
    assert "is made for 16." in cli("train", *short, "--allow", "long_documents")
    asking = tmp_path / "short", "--data", write_jsonl(tmp_path / "a.jsonl", book_chats(1, 1)), "--max_new_tokens", 1
    for command in (
        ["eval", *asking, "--output_dir", tmp_path / "eval"],
        ["generate", *asking, "--output", tmp_path / "b.jsonl"],
    ):
        assert "--allow_long_prompts" in cli(*command, status=2)
        assert "read whole" in cli(*command, "--allow_long_prompts")
    teacher = make_model(tmp_path / "teacher", max_position_embeddings=16)
    settings["output_dir"] = tmp_path / "student"
    assert "would mean nothing" in cli("plan", *flags(settings), "--teacher_name_or_path", teacher, status=2)


def test_a_folder_with_one_file_in_two_forms(cli, model_dir, tmp_path):
    (tmp_path / "in").mkdir()
    files = write_jsonl(tmp_path / "in/a.jsonl", book_chats(1)), tmp_path / "in/a.json"
    files[1].write_text(json.dumps(book_chats(1)))
    argv = "--tokenizer", model_dir, "--max_length", 500, "--output_dir", tmp_path / "data"
    assert "may hold the same records" in cli("pack", tmp_path / "in", *argv, status=2)
    cli("pack", *files, *argv)


def test_records_and_shards_in_each_other_s_place(cli, packed, model_dir):
    assert "finetune pack chats.jsonl --tokenizer MODEL --max_length N --output_dir NEW_FOLDER" in cli(
        "inspect", "chats.jsonl", status=2
    )
    for shards in ("data", "data/validation"):
        assert "records are in data/validation.jsonl" in cli("eval", model_dir, "--data", shards, status=2)


def test_a_misspelt_folder(cli, packed):
    assert "Did you mean 'validation'?" in cli("eval", "./data/validaton", "--data", "chats.jsonl", status=2)


def test_missing_public_data_says_where_it_is(cli, model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for recipe, source in {"bookclaim": "chtmp223/CLIPPER", "prolong-sft": "hf download princeton-nlp/"}.items():
        assert source in cli("plan", "--recipe", recipe, "--model_name_or_path", model_dir, status=2)


def test_recipes_and_sweeps_in_each_other_s_place(cli, tmp_path):
    (tmp_path / "sweep.yaml").write_text("recipe: bookclaim.yaml\ngrid: {seed: [1, 2]}\n")
    assert "which `finetune sweep` runs" in cli("train", "--recipe", tmp_path / "sweep.yaml", status=2)
    assert "Remove --recipe" in cli("sweep", "--recipe", "bookclaim.yaml", status=2)
    assert "is a recipe" in cli("sweep", "bookclaim-fast.yaml", status=2)


def test_a_model_in_place_of_a_checkpoint(cli, settings, model_dir):
    output = cli("train", *flags(settings), "--init_from_checkpoint", model_dir, status=2)
    assert "give it as model_name_or_path" in output


def test_a_refused_resume_names_the_checkpoint(cli, settings, tmp_path):
    train(settings)
    other = {"output_dir": tmp_path / "new", "resume_from_checkpoint": tmp_path / "run/checkpoint-3", "seed": 1}
    assert "run/checkpoint-3 was trained with other settings" in cli("train", *flags(settings | other), status=2)


@pytest.mark.parametrize(("columns", "shown"), [(70, "loss 1.5000"), (200, "loss 1.5000  grad_norm 2  lr 1e-06")])
def test_the_bar_shows_only_figures_that_fit_whole(monkeypatch, columns, shown):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setenv("COLUMNS", str(columns))
    progress, state = Progress(False), types.SimpleNamespace(global_step=1, max_steps=9, is_world_process_zero=True)
    progress.on_train_begin(None, state, None)
    progress.on_log(None, state, None, logs={"loss": 1.5, "grad_norm": 2.0, "learning_rate": 1e-6})
    progress.on_train_end(None, state, None)
    assert re.search(rf"1/9 \[.*, {shown}\]", terminal.getvalue())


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


def test_probes_do_not_replace_their_own_haystack(cli, model_dir, tmp_path):
    haystack = write_jsonl(tmp_path / "a.jsonl", [{"text": "The road was long. " * 200}])
    before = haystack.read_bytes()
    argv = "--tokenizer", model_dir, "--lengths", 300, "--haystack", tmp_path, "--output", haystack, "--overwrite"
    assert "input" in cli("probes", *argv, status=2)
    assert haystack.read_bytes() == before
