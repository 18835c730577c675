"""Whether a long context works: probes, breakdowns, cut contexts and another rope."""

import json
import random
import re

import numpy as np
import plain
import pytest
from ranks import train
from tiny import make_model, make_tokenizer, write_jsonl

from finetune.data.records.fields import Fields
from finetune.data.records.record import Record
from finetune.data.records.tokens import ChatEncoder
from finetune.evaluation.answers import AnswerKey
from finetune.evaluation.questions import read_questions
from finetune.support.files import read_lines

YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4}}


def prose(sentences):
    rng, words = random.Random(0), ["the", "book", "says", "that", "it", "is", "true", "no", "yes"]
    return "".join(" ".join(rng.choices(words, k=9)) + rng.choice([". ", ".\n"]) for _ in range(sentences))


@pytest.fixture
def probes(cli, model_dir, tmp_path):
    (tmp_path / "book.txt").write_text(prose(700))

    def make(*more, status=0):
        argv = "--haystack", tmp_path / "book.txt", "--output", tmp_path / "probes.jsonl", "--overwrite", *more
        said = cli("probes", "--tokenizer", model_dir, *argv, status=status)
        return said if status else read_lines(tmp_path / "probes.jsonl")

    return make


def read_answer(task, text, question):
    """As a careful reader would. Returns it, and where its first sentence stands."""
    if task == "trace":
        name, sources = re.search("variable (\\w+)", question)[1], dict(re.findall(r"Let (\w+) = (\w+)\.", text))
        while name in sources:
            name = sources[name]
        return [name], text.index(name)
    asked = re.match(r"What is (.*)\?|Which lockers does (.*) rent", question)
    found = re.findall(rf"(?:{asked[1]} is|{asked[2]} rents locker) (\d+)", text, re.IGNORECASE)
    return found, text.index(found[0])


def test_probes_fill_their_length_and_only_the_haystack_answers_them(probes):
    records = probes("--lengths", 900, 6000, "--samples", 2)
    assert records == probes("--lengths", 900, 6000, "--samples", 2) and len(records) == 2 * 2 * 4 * 5
    for record in records:
        spelt = make_tokenizer().apply_chat_template(record["messages"], tokenize=False)
        assert 0 <= record["length"] - len(make_tokenizer().encode(spelt, add_special_tokens=False)) < 70
        text, _, question = record["messages"][0]["content"].rpartition("Question: ")
        found, place = read_answer(record["task"], text, question)
        assert ", ".join(found) == record["messages"][1]["content"] and not re.search(r"\d", question)
        assert all(text.count(number) == 1 for number in found)
        assert record["length"] < 6000 or place / len(text) == pytest.approx(record["depth"] / 100, abs=0.25)
    assert len({x["messages"][0]["content"].rpartition("Question")[0] for x in records[40:]}) <= 4
    assert "never repeated" in probes("--lengths", 10**6, status=2) and "no room" in probes("--lengths", 99, status=2)


def test_numbers_are_found_in_any_wording():
    turns = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": "654321, 123456"}]
    record = Record("1", {"messages": turns, "answer_kind": "numbers"}, 0)
    (question,) = read_questions([record], ChatEncoder(make_tokenizer()), Fields())
    replies = {
        "1. locker 123456\n2. locker 654,321.": True, "<think>111111</think>654321,123456": True, "123456": False,
        "123456 654321 111111": False, "1234567 654321": False,
    }  # fmt: skip
    assert {reply: AnswerKey(None).judge(question, {"reply": reply})["correct"] for reply in replies} == replies


def test_results_are_broken_down_and_drawn_beside_the_base(probes, cli, settings, model_dir, tmp_path):
    probes("--lengths", 400, 600, "--samples", 1, "--depths", 0, 100, "--tasks", "needle", "trace")
    train(settings)
    argv = "eval", tmp_path / "run", "--data", tmp_path / "probes.jsonl", "--max_new_tokens", 2, "--by"
    said = " ".join(cli(*argv, "task", "length", "depth", "--base_model", model_dir).split())
    assert "needle 0.0% of 4 (0.0% to 49.0%) 0.0% of 4" in said and "trace 600 100 0.0% of 1" in said
    rows = json.loads(cli(*argv, "prompt_length", "--json"))["base_model"]["by"]
    assert [(row["where"], row["loss"]["count"]) for row in rows] == [({"prompt_length": n}, 4) for n in (512, 1024)]
    assert "no field 'genre' for --by" in cli(*argv, "genre", status=2)
    cli("report", tmp_path / "run", "--html", tmp_path / "a.html")
    assert (tmp_path / "a.html").read_text().count(">0/2<") == 2 * 4


def test_the_same_tokens_with_a_cut_context_and_with_another_rope(cli, tmp_path):
    model = make_model(tmp_path / "model", max_position_embeddings=128)
    longer = make_model(
        tmp_path / "yarn",
        max_position_embeddings=512,
        rope_scaling=YARN["rope_scaling"] | {"original_max_position_embeddings": 128},
    )
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": prose(30)}])
    argv = (
        "--data",
        data,
        "--config_overrides",
        json.dumps(YARN),
        "--cut_context",
        50,
        "--output_dir",
        tmp_path / "eval",
    )
    found = json.loads(cli("eval", model, *argv, "--json"))["model"]["cut_context"]

    ids, stock = np.r_[make_tokenizer().encode(prose(30)), 1], plain.stock_model(longer)
    starts = range(len(ids) - 50, 99, -50)

    def loss(context):
        each = [context(start) for start in starts]
        return -np.mean([plain.log_probabilities(stock, x, np.arange(len(x)) >= len(x) - 50).tolist() for x in each])

    assert 128 < len(ids) < 512 and found["tokens"] == 50 * len(starts)
    assert found["full_loss"] == pytest.approx(loss(lambda start: ids[: start + 50]), rel=1e-5)
    assert found["cut_loss"] == pytest.approx(loss(lambda start: np.r_[0, ids[start - 50 : start + 50]]), rel=1e-5)
    halves = json.loads(cli("eval", model, *argv, "--max_length", 150, "--json"))["model"]["cut_context"]
    starts = [at + 100 for at in range(0, len(ids) - 149, 150)]
    assert len(starts) > 1 and halves["tokens"] == 50 * len(starts)
    assert halves["full_loss"] == pytest.approx(loss(lambda start: ids[start - 100 : start + 50]), rel=1e-5)
    assert "would not fit" in cli("eval", model, "--data", data, "--config_overrides", "hidden_size=64", status=2)
