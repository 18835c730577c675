"""A sweep, from its finished runs to a ranking by a measure of the user's choice."""

import csv
import html

from ranks import train
from tiny import book_chats, write_jsonl

from finetune.support.files import read_lines


def test_a_sweep_is_judged_and_no_measure_replaces_another(forked_commands, cli, model_dir, tmp_path):
    records, sweep = book_chats(2, 4), tmp_path / "sweep"
    records[0]["messages"][0]["content"] += " <script>alert(1)</script>"
    chats = write_jsonl(tmp_path / "chats.jsonl", records)
    cli("pack", chats, "--tokenizer", model_dir, "--max_length", 500, "--output_dir", tmp_path / "data")
    settings = {f"tokenized_mds_{part}": tmp_path / "data" for part in ("train", "validation")}
    settings |= {"model_name_or_path": model_dir, "global_batch_size": 4, "max_steps": 60, "eval_steps": 20}
    train(settings | {"learning_rate": 1e-5, "output_dir": sweep / "slow"})
    argv = "eval", sweep, "--data", chats, "--max_new_tokens", 30
    assert "slow, step 60" in cli(*argv, "--group_by", "pair")
    train(settings | {"learning_rate": 1e-2, "output_dir": sweep / "fast"})
    said = cli(*argv, "--group_by", "pair")
    assert "slow: already evaluated" in said and "fast, step 60" in said

    def table(*more):
        shown = cli("report", sweep, "--csv", tmp_path / "a.csv", "--html", tmp_path / "a.html", *more)
        with (tmp_path / "a.csv").open() as file:
            return shown, list(csv.DictReader(file))

    shown, before = table()
    assert "already evaluated" not in cli(*argv)  # by this measure
    assert table()[1] == before and before[0]["accuracy_of"] == "accuracy per pair on chats.jsonl"
    assert "Validation loss by step" in shown and "best (step)" in shown and before[0]["evaluated_step"] == "60"
    shown, rows = table("--rank_by", "accuracy_per_example")
    assert [row["run"] for row in rows] == ["fast", "slow"] and float(rows[0]["accuracy"]) >= 0.5
    assert "Ranked by accuracy per example on chats.jsonl" in shown
    assert "several measures" in cli("report", sweep, "--rank_by", "accuracy", status=2)

    page, wrong = (tmp_path / "a.html").read_text(), read_lines(sweep / "slow/eval/chats/predictions.jsonl")[0]
    assert "<script" not in page and "8 wrong of 8" in page
    assert wrong["prompt_end"] in html.unescape(page) and "<script>" in wrong["prompt_end"]


def test_two_files_of_one_name_keep_their_own_results(cli, settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(settings)
    for name, books in {"books": 1, "traces": 2}.items():
        (tmp_path / name).mkdir()
        write_jsonl(f"{name}/validation.jsonl", book_chats(books, 2))

    def judge(name, *more):
        cli("eval", "run", "--data", f"{name}/validation.jsonl", "--max_new_tokens", 2, *more)
        return sorted(len(read_lines(path)) for path in tmp_path.glob("run/eval/*/predictions.jsonl"))

    assert (judge("books", "--group_by", "pair"), judge("traces"), judge("books")) == ([2], [2, 4], [2, 4])
    assert len(read_lines(tmp_path / "run/eval/validation/predictions.jsonl")) == 2
    shown = cli("report", "run")
    assert "per pair on books/validation.jsonl" in shown and "per example on traces/validation.jsonl" in shown
