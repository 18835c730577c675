"""The forms in which other programs export a conversation all give the same one."""

import json

import pyarrow
import pyarrow.parquet
import pytest
from chats import encode, targets
from tiny import chat, make_tokenizer

from finetune.data.files.inputs import Inputs
from finetune.data.records.conversations import to_conversation
from finetune.data.records.fields import Fields
from finetune.data.records.record import BadRecord

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = {"name": "tide", "description": "High water", "parameters": SCHEMA}
ASK, SAY = chat("When?", "At six.")["messages"]
CALL = {"name": "tide", "arguments": {"port": "Brest"}}
CALLING, RESULT = (
    {"role": "assistant", "reasoning": "Look it up.", "tool_calls": [CALL]},
    {"role": "tool", "content": "6"},
)
TURNS = [ASK, CALLING, RESULT, SAY]


def read(record, **fields):
    """Its messages, without what only links a result to its call, and its tools."""
    found = to_conversation(record, Fields(**fields))
    for message in found.messages:
        for part in (message, *message.get("tool_calls", ())):
            for link in ("id", "tool_call_id", "name"):
                part.pop(link, None)
    return found.messages, found.tools


def _parts(*pairs):
    return [{"type": kind, "value": value} for kind, value in pairs]


FORMS = {
    "OpenAI Responses": {
        "input": [{"role": "user", "content": [{"type": "input_text", "text": "When?"}]}],
        "output": [
            {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Look it up."}]},
            {"type": "function_call", "call_id": "c", "name": "tide", "arguments": '{"port": "Brest"}'},
            {"type": "function_call_output", "call_id": "c", "output": "6"},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "At six."}]},
        ],
        "tools": [{"type": "function", **TIDE}],
    },
    "Bedrock": {
        "messages": [
            {"role": "user", "content": [{"text": "When?"}]},
            {"role": "assistant", "content": [
                {"reasoningContent": {"reasoningText": {"text": "Look it up.", "signature": "s"}}},
                {"toolUse": {"toolUseId": "u", "name": "tide", "input": {"port": "Brest"}}},
            ]},
            {"role": "user", "content": [{"toolResult": {"toolUseId": "u", "content": [{"text": "6"}]}}]},
            {"role": "assistant", "content": [{"text": "At six."}]},
        ],
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "tide", "description": "High water", "inputSchema": {"json": SCHEMA}}}]
        },
    },
    "LLaMA-Factory's typed parts": {
        "messages": [
            {"role": "user", "content": _parts(("text", "When?")), "loss_weight": 0.0},
            {"role": "assistant", "content": _parts(("reasoning", "Look it up."), ("tool_call", json.dumps(CALL)))},
            {"role": "tool", "content": _parts(("text", "6")), "loss_weight": 0.0},
            {"role": "assistant", "content": _parts(("text", "At six.")), "loss_weight": 1.0},
        ],
        "tools": json.dumps([TIDE]),
    },
    "a prompt that is an object": {"prompt": {"messages": TURNS[:3], "tools": [TIDE]}, "completion": "At six."},
    "a text part with content": {
        "messages": [{"role": "user", "content": [{"type": "text", "content": "When?"}]}, *TURNS[1:]], "tools": [TIDE],
    },
    "tools on a turn": {"messages": [ASK | {"tools": [TIDE]}, *TURNS[1:]]},
    "tools under any name": {"messages": TURNS, "apis": json.dumps([TIDE])},
    "tools inside another field": {"messages": TURNS, "env": {"id": 4, "offered": [TIDE]}},
    "tools by their names": {"messages": TURNS, "apis": {"tide": {"description": "High water", "parameters": SCHEMA}}},
    "a call in two fields": {
        "messages": [
            ASK, CALLING | {"content": f"<tool_call>{json.dumps(CALL)}</tool_call>", "thinking": "Look it up."},
            *TURNS[2:],
        ],
        "tools": [TIDE],
    },
}  # fmt: skip


@pytest.mark.parametrize("form", FORMS)
def test_one_exchange_in_many_forms(form):
    assert read(FORMS[form]) == read({"messages": TURNS, "tools": [TIDE]})


def test_tools_on_the_system_turn():
    system = {"role": "system", "content": "Be brief."}
    wanted = read({"messages": [system, *TURNS], "tools": [TIDE]})
    assert read({"messages": [system | {"functions": json.dumps([TIDE])}, *TURNS]}) == wanted


@pytest.mark.parametrize("pair", [["When?", "At six."], {"human": "When?", "assistant": "At six."}])
def test_turns_that_are_stored_as_pairs(pair):
    assert read({"conversation": [pair, pair]}) == ([ASK, SAY] * 2, None)


@pytest.mark.parametrize("link", ["tool_call_id", "name"])
def test_results_belong_to_their_calls(link):
    calls = [{"id": name, "name": name, "arguments": {}} for name in ("tide", "wind", "moon")]
    results = [{"role": "tool", link: name, "content": f"The {name}."} for name in ("moon", "tide", "wind")]
    messages, _ = read([ASK, {"role": "assistant", "tool_calls": calls}, *results, SAY])
    assert [message["content"] for message in messages[2:5]] == ["The tide.", "The wind.", "The moon."]
    with pytest.raises(BadRecord, match="has no result"):
        read([ASK, {"role": "assistant", "tool_calls": calls}, results[0], SAY])


@pytest.mark.parametrize("mark", [{"finish_reason": "length"}, {"stop_reason": "max_tokens"}])
def test_an_answer_that_was_cut_off_does_not_teach_the_model_to_stop(mark):
    tokenizer = make_tokenizer()
    for record in ({"messages": [ASK, SAY], **mark}, [ASK, SAY | mark]):
        assert targets(tokenizer, encode(tokenizer, record)[0]) == ["At six."]
    assert targets(tokenizer, encode(tokenizer, [ASK, SAY | {"finish_reason": "stop"}])[0]) == ["At six.<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "gone"), [("reasoning", "Look it up"), ("tools", "High water"), ("system", "Be brief"), ("calls", "Brest")]
)
def test_what_is_ignored_is_gone(name, gone):
    record = {"messages": TURNS, "tools": [TIDE], "system": "Be brief."}
    assert gone in str(read(record)) and gone not in str(read(record, ignored=frozenset({name})))


def _values(path):
    return [record.value for record in Inputs([str(path)], None, Fields())]


def test_a_wrapper_around_the_records(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"data": [chat("a", "b"), chat("c", "d")]}))
    assert _values(tmp_path / "a.json") == [chat("a", "b"), chat("c", "d")]


def test_a_json_column_gives_the_values_that_datasets_reads_back(tmp_path):
    datasets = pytest.importorskip("datasets")
    call = {"name": "tide", "arguments": {"port": 'Le "Havre"', "day": None}}
    records = [{"messages": [ASK, {"role": "assistant", "tool_calls": [call]}], "note": "é\n"}]
    features = datasets.Features({"messages": datasets.List(datasets.Json()), "note": datasets.Json()})
    datasets.Dataset.from_list(records, features).to_parquet(tmp_path / "a.parquet")
    assert "json" in str(pyarrow.parquet.read_schema(tmp_path / "a.parquet"))
    assert _values(tmp_path / "a.parquet") == records
