"""Judging an agent's turns and its tool calls."""

import pytest
from chats import OF_TRL, tokenizer_for
from tiny import TEMPLATES, make_tokenizer, write_jsonl

from finetune import UserError
from finetune.data.records.calls import CallReader
from finetune.data.records.fields import Fields
from finetune.data.records.record import Record
from finetune.data.records.tokens import ChatEncoder
from finetune.evaluation.answers import AnswerKey
from finetune.evaluation.questions import read_questions
from finetune.evaluation.score import summarize
from finetune.support.files import read_lines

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
