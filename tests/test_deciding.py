"""Agents' turns and calls, and a report that says which run to ship."""

import csv
import json
import shutil

import numpy as np
import pytest
from ranks import train
from test_masks import OF_TRL, tokenizer_for
from tiny import TEMPLATES, book_chats, make_model, make_tokenizer, write_jsonl

from finetune import UserError
from finetune.data.records.fields import Fields
from finetune.data.records.record import Record
from finetune.data.records.tokens import ChatEncoder
from finetune.evaluation.answers import AnswerKey
from finetune.evaluation.calls import CallReader
from finetune.evaluation.measures import LOSS, accuracy_per
from finetune.evaluation.outcomes import compare, estimate, outcomes, wilson
from finetune.evaluation.predict import Predictor
from finetune.evaluation.questions import read_questions
from finetune.evaluation.report.evaluations import FILES, Evaluation
from finetune.evaluation.report.verdicts import Contest, Entrant
from finetune.evaluation.score import summarize
from finetune.support.files import read_lines, write_lines

PAIRS = "{% for k, v in c.function.arguments.items() %}"
SPELLINGS = {
    "one object": "<call>\n{{ c.function | tojson }}\n</call>",
    "a bare object": "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}",
    "a name, then JSON": " to=functions.{{ c.function.name }}<|head|>json<|/head|>{{ c.function.arguments | tojson }}",
    "tags": "<call>\n<function={{ c.function.name }}>\n" + PAIRS + "<parameter={{ k }}>\n"
    "{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}</function>\n</call>",
    "braces": "<|call>call:{{ c.function.name }}{{ '{' }}" + PAIRS + "{{ k }}:{{ '<q>' ~ v ~ '<q>' if v is string else "
    "v | tojson }}{{ ',' if not loop.last }}{% endfor %}}<call|>",
}


def trace(*calls):
    calling = {"role": "assistant", "tool_calls": [{"name": name, "arguments": given} for name, given in calls]}
    results = [{"role": "tool", "content": "high"}] * len(calls)
    return {
        "messages": [{"role": "user", "content": "When?"}, calling, *results, {"role": "assistant", "content": "Six."}]
    }


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_calls_are_judged_by_their_parts_in_any_spelling(spelling):
    encoder = ChatEncoder(
        make_tokenizer(),
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
        + SPELLINGS[spelling]
        + "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    )

    def turns(*calls):
        return read_questions([Record("1", trace(*calls), 0)], encoder, Fields())

    given, key = {"port": "Brest, France", "day": 1, "with": [1, {"a": 2}]}, AnswerKey(None, CallReader.of(encoder))
    (asked, last), others = turns(("tide", given), ("now", {})), [("now", {})]
    cases = [
        ([("tide", dict(reversed(given.items())) | {"day": 1.0}), *others], [True, True, True]),
        ([("tide", given | {"port": "brest, france"}), *others], [True, True, False]),
        ([("tide", given | {"day": True}), *others], [True, True, False]),
        ([("tide", given | {"more": 1}), *others], [True, True, False]),
        ([("tides", given), *others], [True, False, False]),
        ([("tide", given)], [True, False, False]),
    ]
    replies = [("Let me look. " + turns(*calls)[0].reference, wanted) for calls, wanted in cases]
    replies += [(asked.reference.partition("France")[0], [False] * 3), ("Six.", [False] * 3)]
    for reply, wanted in replies:
        assert list(key.judge(asked, {"reply": reply})["calls"].values()) == wanted, reply

    counts = {"cut_off": False, "loss_sum": 1.0}
    lines = [
        key.judge(x, counts | {"index": n, "reply": "six.", "target_tokens": n}) for n, x in enumerate((asked, last))
    ]
    found = summarize(lines, None)
    assert (found["examples"], found["accuracy"], found["calls"]["parse"]["value"]) == (1, 0, 0)
    assert [each["value"] for each in found["turns"].values()] == [0.5, 1]


@pytest.mark.parametrize("path", [x for x in OF_TRL if "tool_calls" in x.read_text()], ids=lambda path: path.stem)
def test_the_calls_of_published_templates_are_understood(path):
    encoder, given = ChatEncoder(tokenizer_for(path), split_turns=True), {"port": "Brest, France", "day": 1}
    try:
        asked, _ = read_questions([Record("1", trace(("tide", given)), 0)], encoder, Fields())
    except UserError:
        pytest.skip("it shows no calls")
    key = AnswerKey(None, CallReader.of(encoder))
    for reply, is_right in ((asked.reference, True), (asked.reference.replace("France", "Italy"), False)):
        assert key.judge(asked, {"reply": reply})["calls"] == {"parse": True, "name": True, "arguments": is_right}


def test_eval_asks_each_turn_with_the_true_history(cli, model_dir, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [trace(("tide", {"day": 1}))])
    argv = "--data", data, "--max_new_tokens", 3, "--output_dir", tmp_path / "eval"
    said = cli("eval", model_dir, *argv, "--chat_template", TEMPLATES / "qwen3.jinja")
    first, last = read_lines(tmp_path / "eval/predictions.jsonl")
    assert first["place"].endswith("turn 2") and "tide" not in first["prompt_end"] and '"day": 1' in last["prompt_end"]
    assert "calls that parse" in said and "accuracy per turn" in said and "1 records" in said


def _lines(correct, books):
    return [
        {"index": n, "book": book, "correct": x, "fields": {}}
        for n, (x, book) in enumerate(zip(correct, books, strict=True))
    ]


def test_intervals_and_comparisons_go_by_whole_books():
    measure, books, rng = accuracy_per("example"), np.arange(200) // 20, np.random.default_rng(0)
    assert estimate(_lines(books < 5, range(200)), measure)["interval"] == wilson(100, 200)
    assert estimate(_lines(books < 5, books), measure)["interval"] == pytest.approx(wilson(4.5, 9))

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
        "a ties with b" in said and f"a is better than {model_dir} (base): +93.8 points" in said and "8 books" in said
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
