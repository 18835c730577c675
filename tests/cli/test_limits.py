"""Input past a limit is refused with its true cause, by every reader."""

import json
import shutil
import sys

import pytest
from ranks import run
from tiny import book_rows, chat, flags, write_rows

from finetune import UserError, load_recipe
from finetune.support import limits

BOMB = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 10))
DEEP = "[" * 600 + "]" * 600


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BOMB, "aliases are not read"),
        ("config_overrides: " + "{a: " * 1000 + "1" + "}" * 1000, "nested more than 64"),
        ("a0: &a0 []\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99)), "aliases are not read"),
        ("config_overrides: &a {b: *a}", "aliases are not read"),
        ("seed: " + "9" * 5000, "more than 1,000 digits"),
        ("#" * 200_000, "longer than the limit"),
    ],
    ids=range(6),
)
def test_recipes_and_sweeps(cli, tmp_path, text, cause):
    (tmp_path / "a.yaml").write_text(text)
    for argv in (["plan", "--recipe"], ["sweep"]):
        assert cause in (output := cli(*argv, tmp_path / "a.yaml", status=2)) and len(output) < 500


def test_flags_grids_and_repeats(cli, settings, tmp_path):
    with pytest.raises(UserError, match="nested more than 64") as refusal:
        load_recipe(config_overrides_json=f'{{"a": {DEEP}}}')
    assert len(str(refusal.value)) < 400
    grid = {key: list(range(99)) for key in ("seed", "max_steps", "warmup_steps", "save_steps")}
    (tmp_path / "a.yaml").write_text(json.dumps({"output_dir": "x", "grid": grid}))
    assert "96,059,601 points" in cli("sweep", tmp_path / "a.yaml", status=2)
    settings["tokenized_mds_train"] += "#1e12"
    assert "100,000,000 rows" in cli("plan", *flags(settings), status=2)
    (tmp_path / "books.json").write_text("[[9, 99999999]]")
    assert "limit is 2,000,000" in cli("plan", *flags(settings), "--books", tmp_path / "books.json", status=2)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (DEEP, "nested more than 64"),
        ("[" * 99_999 + "]" * 99_999, "nested more than 64"),
        ("7" * 5000, "5,000 digits"),
    ],
    ids=range(3),
)
def test_records_indexes_manifests_and_configs(cli, model_dir, settings, tmp_path, value, cause):
    record = json.dumps(chat("a", "b", unused=None)).replace("null", value)
    chats = '"' + json.dumps([{"role": "user", "x": None}]).replace("null", value).replace('"', '""') + '"'
    for name, text in {"a.jsonl": record, "a.json": f"[{record}]", "a.csv": f"messages\n{chats}"}.items():
        (tmp_path / name).write_text(text)
        options = "--tokenizer", model_dir, "--max_length", 99, "--output_dir", tmp_path / "out"
        assert cause in cli("pack", tmp_path / name, *options, status=2), name
    for name in ("index.json", "manifest.json"):
        (write_rows(tmp_path / name[:5], book_rows()) / name).write_text(record)
        assert cause in cli("inspect", tmp_path / name[:5], status=2)
    (tmp_path / "config.json").write_text(record)
    assert cause in cli("plan", *flags(settings), "--config_name", tmp_path, status=2)
    (tmp_path / "checkpoint-1").mkdir()
    (tmp_path / "checkpoint-1/manifest.json").write_text(record)
    assert cause in cli("export", tmp_path / "checkpoint-1", "--output_dir", tmp_path / "out", status=2)


def test_refusals_do_not_wait_for_torch(tmp_path):
    (tmp_path / "a.yaml").write_text(f"config_overrides: {DEEP}")
    (tmp_path / "a.jsonl").write_text(f'{{"text": "a", "unused": {DEEP}}}')
    (tmp_path / "a.json").write_text(DEEP)
    commands = [f"{name} --recipe a.yaml" for name in ("plan", "train", "submit")]
    commands += ["sweep a.yaml", "plan --recipe bookclaim --books a.json", "eval . --data a.jsonl"]
    commands += ["pack a.jsonl --tokenizer . --max_length 9 --output_dir out"]
    script = "import sys, finetune.cli\nfor line in sys.argv[1:]: finetune.cli.main(line.split())\n"
    output = run(sys.executable, "-c", f"{script}assert 'torch' not in sys.modules", *commands, cwd=tmp_path)
    assert output.count("which is the limit") == len(commands), output


def test_a_huge_index_is_not_read(cli, tmp_path):
    with (tmp_path / "index.json").open("wb") as file:
        file.truncate(limits.JSON_BYTES + 1)
    assert "the limit is 134,217,728" in cli("inspect", tmp_path, status=2)


def test_mistakes_that_need_no_model_do_not_wait_for_torch(model_dir, shards_dir, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"q": "a"}')
    (tmp_path / "good.jsonl").write_text('{"text": "a"}')
    good = f"--model_name_or_path {model_dir} --tokenized_mds_train {shards_dir} --output_dir run"
    mistakes = ["--model_name_or_path ./none", "--tokenized_mds_train none", "--seq_parallel_size 3"]
    commands = [f"{name} {good} {mistake}" for name in ("train", "plan") for mistake in mistakes]
    commands += [f"train {good} --resume_from_checkpoint gone", "eval ./none --data good.jsonl", "inspect none"]
    commands += ["export none --output_dir out", "pack good.jsonl --tokenizer ./none --max_length 9 --output_dir out"]
    commands += [f"pack a.jsonl --tokenizer {model_dir} --max_length 9 --output_dir out"]
    script = "import sys, finetune.cli\nfor line in sys.argv[1:]:\n"
    script += "  assert finetune.cli.main(line.split()) == 2 and not {'torch', 'transformers'} & set(sys.modules), line"
    assert "Traceback" not in run(sys.executable, "-c", script, *commands, cwd=tmp_path)


def test_a_template_in_the_tokenizer_s_folder_has_the_limit_too(cli, model_dir, tmp_path):
    shutil.copytree(model_dir, tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").write_text("x" * (limits.TEXT_CHARACTERS + 1))
    (tmp_path / "a.jsonl").write_text('{"text": "a"}')
    argv = tmp_path / "a.jsonl", "--tokenizer", tmp_path / "model", "--max_length", 9, "--output_dir", tmp_path / "out"
    assert f"{limits.TEXT_CHARACTERS:,}" in cli("pack", *argv, status=2)
