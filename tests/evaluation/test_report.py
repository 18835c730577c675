"""Ranking runs: which results are alike, how sure a difference is, and what the report shows."""

import csv
import html
import json
import shutil

import numpy as np
import pytest
from callbacks import train_until_killed
from plain_objectives import pair_rows, write_rated
from ranks import Ranks, train
from tiny import book_chats, book_rows, flags, make_model, metadata_of, metrics_of, write_jsonl, write_rows

from finetune.evaluation.measures import LOSS, accuracy_per
from finetune.evaluation.outcomes import compare, estimate, outcomes, wilson
from finetune.evaluation.predict import Predictor
from finetune.evaluation.report.evaluations import FILES, Evaluation
from finetune.evaluation.report.verdicts import Contest, Entrant
from finetune.support.files import read_lines, write_lines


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


def _lines(correct, books):
    return [
        {"index": n, "book": book, "correct": x, "fields": {}}
        for n, (x, book) in enumerate(zip(correct, books, strict=True))
    ]


def test_intervals_and_comparisons_go_by_whole_books():
    measure, books, rng = accuracy_per("example"), np.arange(200) // 20, np.random.default_rng(0)
    assert estimate(_lines(books < 5, range(200)), measure).interval == wilson(100, 200)
    assert estimate(_lines(books < 5, books), measure).interval == pytest.approx(wilson(4.5, 9))

    def is_real(first, second, of):
        return compare(*(outcomes(_lines(x, of), measure) for x in (first, second))).is_real

    assert is_real(books < 7, books < 5, range(200)) and not is_real(books < 7, books < 5, books)
    assert is_real(np.arange(200) % 20 < 12, np.arange(200) % 20 < 10, books)
    # Two equal models, each of which happens to suit other books.
    assert sum(is_real(*(rng.random((2, 200)) < rng.random((2, 10))[:, books]), books) for _ in range(100)) <= 9


def test_a_report_that_decides(cli, settings, model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings |= {"tokenized_mds_validation": settings["tokenized_mds_train"], "max_steps": 1}
    train(settings | {"output_dir": tmp_path / "a"})
    train(settings | {"output_dir": tmp_path / "lora", "lora_r": 2, "learning_rate": 1e-4})
    shutil.copytree("a", "b")
    argv = "--data", write_jsonl("held.jsonl", book_chats(8, 2)), "--max_new_tokens", 2, "--base_model", model_dir
    alone, loaded = Predictor._alone, []
    monkeypatch.setattr(
        Predictor, "_alone", lambda self, mine, world: loaded.append(len(mine)) or alone(self, mine, world)
    )
    for run in ("a", "b", "lora"):
        cli("eval", run, *argv, "--cache_dir", "cache")
    assert loaded == [16, 16, 16, 0, 16, 0]

    for run in "ab":  # as if they had got all but one right
        lines = read_lines(path := tmp_path / run / "eval/held/predictions.jsonl")
        write_lines(path, [line | {"correct": bool(line["index"])} for line in lines])
        summary = json.loads(path.with_name("summary.json").read_text())
        summary["model"] |= {"accuracy": 15 / 16, "example_accuracy": 15 / 16}
        path.with_name("summary.json").write_text(json.dumps(summary))
    more = "--rank_by", "accuracy", "--html", "a.html", "--csv", "a.csv"
    said = cli("report", "lora", "b", "a", *more)
    assert said == cli("report", "a", "b", "lora", *more) and said.count("1=") == 2 and "93.8% of 16 (" in said
    assert (
        "a ties with b" in said
        and f"a is better than {model_dir} (base): +93.8 points" in said
        and "8 documents" in said
    )
    with open("a.csv") as file:
        rows = list(csv.DictReader(file))
    assert [(x["rank"], x["state"][0], x["cut off on held.jsonl"]) for x in rows] == [
        ("1", "f", "16"), ("1", "f", "16"), ("3", "f", "16"), ("", "b", "16"),
    ]  # fmt: skip
    page = (tmp_path / "a.html").read_text()
    assert page.index("Settings that differ") < page.index("Ranking") and "15 questions" in page
    train(settings | {"output_dir": tmp_path / "slow", "learning_rate": 1e-5})
    for others, has_map in ((["lora"], False), (["slow"], True), (["slow", "b"], False)):
        cli("report", "a", *others, "--html", "a.html")
        assert ("rows per step" in (tmp_path / "a.html").read_text()) == has_map

    base = make_model(tmp_path / "base")
    (base / "chat_template.jinja").write_text("{{ raise_exception('no') }}")
    assert f"The base model {base} cannot be asked" in cli("eval", "a", *argv[:-1], base, status=2)


def test_a_lower_loss_is_the_better_one(tmp_path):
    def entrant(name, loss, role="model"):
        (tmp_path / name).mkdir()
        write_lines(
            tmp_path / name / FILES[role], [{"index": n, "loss_sum": loss, "target_tokens": 1} for n in range(9)]
        )
        return Entrant(name, Evaluation(tmp_path / name, {role: {"loss": loss}}, 1, role))

    first, second = Contest("a", [entrant("a", 3), entrant("b", 2), entrant("base", 1, "base_model")]).verdicts(LOSS)
    assert first.startswith("b is better than a: -1 ") and second.startswith("b is worse than base: +1 ")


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


def _ranked(cli, tmp_path, *runs):
    cli("report", *runs, "--csv", tmp_path / "r.csv")
    head, *rows = (line.split(",") for line in (tmp_path / "r.csv").read_text().splitlines())
    return {row[1]: dict(zip(head, row, strict=False)) for row in rows}


def test_the_best_whole_checkpoint_is_exported_and_ranked(cli, settings, tmp_path):
    other = write_rows(tmp_path / "other", book_rows(1, seed=5))
    own = settings | {"tokenized_mds_validation": str(other), "eval_steps": 1, "save_steps": 1, "max_steps": 9}
    own |= {"load_best_model_at_end": True, "learning_rate": 0.03, "logging_steps": 4, "warmup_ratio": 0}
    Ranks(1, train_until_killed, own, 9).wait()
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
    Ranks(1, train_until_killed, own | {"tokenized_mds_validation": easy}, 6).wait()
    for name, data in (("run", hard), ("alike", hard), ("unlike", easy)):
        cli("train", *flags(own | {"tokenized_mds_validation": data, "output_dir": tmp_path / name}))
    found = _ranked(cli, tmp_path, *(tmp_path / name for name in ("unlike", "run", "alike")))
    assert [name for name, row in found.items() if not row["rank"]] == ["unlike"] and int(
        found["run"]["best_eval_step"]
    ) >= 5


def test_only_losses_that_measure_the_same_are_ranked(cli, settings, tmp_path):
    data = write_rated(tmp_path / "pairs", pair_rows(0))
    own = settings | {"tokenized_mds_train": data, "tokenized_mds_validation": data, "max_steps": 1}
    runs = {
        "dpo": {"objective": "dpo"},
        "dpo-faster": {"objective": "dpo", "learning_rate": 3e-3},
        "dpo-other-beta": {"objective": "dpo", "beta": 0.5},
        "plain": dict.fromkeys(("tokenized_mds_train", "tokenized_mds_validation"), settings["tokenized_mds_train"]),
    }
    for name, changes in runs.items():
        cli("train", *flags(own | changes | {"output_dir": tmp_path / name}))
    folders = [tmp_path / name for name in runs]
    assert [name for name, row in _ranked(cli, tmp_path, *folders).items() if row["rank"]] == ["dpo-faster", "dpo"]
    assert "Not ranked by eval loss: dpo-other-beta, plain" in cli("report", *folders)
    cli("report", *folders[:2], "--rank_by", "eval_margin", "--csv", tmp_path / "r.csv")
    assert (tmp_path / "r.csv").read_text().splitlines()[1].startswith("1,dpo-faster")


def test_a_report_replaces_only_an_earlier_report(cli, settings, tmp_path):
    cli("train", *flags(settings))
    run = settings["output_dir"]
    for flag, name in (("--html", "chats.jsonl"), ("--csv", "mine.csv")):
        (tmp_path / name).write_text("prompt,completion\n")
        assert "is not an earlier report" in cli("report", run, flag, tmp_path / name, status=2)
        assert (tmp_path / name).read_text() == "prompt,completion\n"
    for _ in range(2):
        cli("report", run, "--html", tmp_path / "r.html", "--csv", tmp_path / "r.csv")
