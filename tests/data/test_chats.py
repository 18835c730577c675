"""Nothing in a record is silently misread.

Every piece is shown and only the assistant's are trained, or it is refused.
"""

import json
import random
import re
import shlex
from pathlib import Path

import pytest
from chats import CASES, EVERY_TEMPLATE, documents, encode, targets
from tiny import TEMPLATES, chat, make_tokenizer, write_jsonl

from finetune.data.records.conversations import to_conversation
from finetune.data.records.fields import Fields
from finetune.data.records.record import BadRecord
from finetune.data.records.tokens import ChatEncoder

pytestmark = pytest.mark.core
TOOL = {"name": "tide", "description": "High water", "parameters": {"type": "object"}}


def tokenizer_for(template):
    path = template if isinstance(template, Path) else CASES / "templates" / f"{template}.jinja"
    tokenizer = make_tokenizer(None)
    tokenizer.chat_template = path.read_text()
    if path.parent != TEMPLATES:
        tokenizer.eos_token = "<|eot|>"
    return tokenizer


@pytest.mark.parametrize(
    "case", list(map(json.loads, (CASES / "cases.jsonl").read_text().splitlines())), ids=lambda c: c["name"]
)
def test_reported_cases(cli, tmp_path, case):
    tokenizer_for(case["template"]).save_pretrained(tmp_path / "model")
    source = write_jsonl(tmp_path / "a.jsonl", case["records"])
    argv = ["pack", source, "--tokenizer", tmp_path / "model", "--max_length", 9999, "--output_dir", tmp_path / "out"]
    if word := case.get("only_refusal_names") or {"undesirable-label": "label", "passage-beside-chat": "context"}.get(
        case["name"]
    ):
        refusal = cli(*argv, status=2)
        assert word in refusal
        cli(*argv, *shlex.split(re.search(r"--ignore .+", refusal)[0]))
        return
    cli(*argv)
    text, trained = ("".join(parts) for parts in zip(*documents(tmp_path / "out")[0], strict=True))
    assert all(wanted in trained for wanted in case.get("targets", ()))
    assert all(wanted in text and wanted not in trained for wanted in case.get("context", ()))


def calling(*turns, **more):
    return {
        "messages": [{"role": "user", "content": "When?"}, *turns, {"role": "assistant", "content": "Soon."}],
        **more,
    }


OPENAI_CALL = {"type": "function", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}}
SPELLINGS = {
    "legacy": calling(
        {"role": "assistant", "content": None, "function_call": OPENAI_CALL["function"]},
        {"role": "function", "name": "tide", "content": '{"at": 6}'}, functions=[TOOL],
    ),
    "anthropic": calling(
        {"role": "assistant", "content": [{"type": "tool_use", "id": "u", "name": "tide", "input": {"port": "Brest"}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "u", "content": '{"at": 6}'}]},
        tools=[{"name": "tide", "description": "High water", "input_schema": {"type": "object"}}],
    ),
    "responses": calling(
        {"type": "function_call", "call_id": "c", **OPENAI_CALL["function"]},
        {"type": "function_call_output", "call_id": "c", "output": {"at": 6}}, tools=[{"type": "function", **TOOL}],
    ),
    "gemini": calling(
        {"role": "model", "parts": [{"functionCall": {"name": "tide", "args": {"port": "Brest"}}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": {"at": 6}}}]},
        tools=[{"functionDeclarations": [TOOL]}],
    ),
    "camel case": calling(
        {"role": "assistant", "toolCalls": [{"name": "tide", "params": {"port": "Brest"}}]},
        {"role": "tool", "result": {"at": 6}}, tools=[TOOL],
    ),
    "sharegpt": calling(
        {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "Brest"}}'},
        {"from": "observation", "value": '{"at": 6}'}, tools=json.dumps([TOOL]),
    ),
}  # fmt: skip


@pytest.mark.parametrize("template", ["full", "arguments-as-text", "wrapped-tools", "needs-ids"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_tool_use_gives_the_same_tokens(template, spelling):
    usual = calling(
        {"role": "assistant", "tool_calls": [OPENAI_CALL]}, {"role": "tool", "content": '{"at": 6}'},
        tools=[{"type": "function", "function": TOOL}],
    )  # fmt: skip
    tokenizer = tokenizer_for(template)
    (found,), (wanted,) = encode(tokenizer, SPELLINGS[spelling]), encode(tokenizer, usual)
    assert found.ids.tolist() == wanted.ids.tolist() and targets(tokenizer, found) == targets(tokenizer, wanted)
    assert '{"port": "Brest"}</call><|eot|>' in targets(tokenizer, found)[0]


PASSAGE = ["It was a long night, and Who? was all that anyone could ask."] * 20


@pytest.mark.parametrize(
    ("more", "name"),
    [
        ({"book": PASSAGE}, "book"),
        ({"novel": " ".join(PASSAGE) + " Ondine"}, "novel"),
        ({"sources": {"first": " ".join(PASSAGE)}}, "sources"),
        ({"choices": ["Ondine", "Tom"]}, "choices"),
        ({"option_a": "Tom"}, "option_a"),
        ({"Sample_Weight": "0.5"}, "sample_weight"),
        ({"is_correct": "FALSE"}, "is_correct"),
        ({"rejected_response": "Tom"}, "rejected_response"),
        ({"audio": {"path": "a.wav"}}, "audio"),
        ({"A": "Tom"}, "a"),
        ({"opb": 12}, "opb"),
        ({"thumbs_up": False}, "thumbs_up"),
        ({"chat_history": "Ann: Hello."}, "chat_history"),
        ({"available_tools": "tide, wind"}, "available_tools"),
        ({"instructions": "Be brief."}, "instructions"),
        ({"text": "Ann left."}, "text"),
        ({"Complex_CoT": "Not Tom."}, "complex_cot"),
        ({"rationale": "Not Tom."}, "rationale"),
        ({"sampleWeight": "0,5"}, "sampleweight"),
        ({"isCorrect": "N"}, "iscorrect"),
        ({"exclude": "x"}, "exclude"),
        ({"label": "Rejected"}, "label"),
        ({"reward": [0]}, "reward"),
        ({"metadata": {"id": 3, "reward": 0}}, "metadata"),
    ],
)
def test_a_field_that_matters_is_refused_until_ignored(more, name):
    for record in ({"question": "Who?", "answer": "Ondine"} | more, chat("Who?", "Ondine", **more)):
        with pytest.raises(BadRecord, match=f"'{name}'.*--ignore {name}$"):
            to_conversation(record, Fields())
        assert to_conversation(record, Fields(ignored=frozenset({name}))).unused == {name}


def test_a_column_s_name_may_have_spaces():
    with pytest.raises(BadRecord, match=r"--ignore 'option a' --ignore 'is correct'$"):
        to_conversation(chat("Who?", "Ondine") | {"Option A": "Tom", "Is Correct": "no"}, Fields())


ASKED, ANSWERED = chat("Who?", "Ondine")["messages"]
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("record", "before"),
    [
        ({"input": "Who?", "output": "Ondine"}, []),
        ({"instruction": "", "input": "Who?", "output": "Ondine"}, []),
        ({"System Prompt": "Be brief.", "Prompt": "Who?", "Response": "Ondine"}, [SYSTEM]),
        ({"systemInstruction": {"parts": [{"text": "Be brief."}]}, "contents": [ASKED, ANSWERED]}, [SYSTEM]),
        ({"messages": [ASKED, ANSWERED, ASKED], "response": "Ondine"}, [ASKED, ANSWERED]),
        ({"prompt": json.dumps([ASKED]), "completion": json.dumps([ANSWERED])}, []),
        ({"contents": [ASKED, {"role": "model", "parts": [{"text": "Ondine", "thought": False}]}]}, []),
        ({"prompt": "Who?", "completion": [ASKED, ANSWERED]}, []),
        ({"prompt": [ASKED], "completion": [ASKED, ANSWERED]}, []),
        ({"messages": [ASKED | {"masked": True}, ANSWERED | {"masked": True}, ASKED, ANSWERED]}, [ASKED, ANSWERED]),
    ],
)
def test_other_forms_of_one_exchange(record, before):
    found = to_conversation(record, Fields())
    assert found.messages == [*before, ASKED, ANSWERED]
    trained = [n for n, turn in enumerate(found.messages) if turn == ANSWERED and n not in found.untrained]
    assert trained == [len(before) + 1]


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ({"content": [{"text": "Tom", "weight": 0}, {"text": "Ann", "weight": 1}]}, "--ignore weight$"),
        ({"content": [{"type": "image", "image": "a.jpg", "text": "Ann"}]}, "--ignore image$"),
        ({"content": "Ann", "additional_kwargs": {"tool_calls": [OPENAI_CALL]}}, "--ignore additional_kwargs$"),
        ({"content": "Ann", "thinking_blocks": [{"thinking": "Not Tom."}]}, "'reasoning_content'.*thinking_blocks$"),
        ({"content": "Not Tom.", "channel": "analysis"}, "--ignore channel$"),
        ({"tool_calls": [{"name": "tide", "payload": {"port": "Brest"}}]}, "'payload' and no 'arguments'"),
        ({"role": "tool", "body": "at 6"}, "'body' and no 'content'"),
    ],
)
def test_no_piece_of_a_turn_is_lost(turn, message):
    with pytest.raises(BadRecord, match=message):
        encode(tokenizer_for("full"), calling({"role": "assistant"} | turn))


def test_bookkeeping_stops_no_one_and_is_listed_once(cli, model_dir, tmp_path):
    more = {"id": 7, "source": "x" * 999, "label": True, "weight": 1, "images": [], "prompt": "Who?", "score": 0}
    record = chat("Who?", "Ondine", **more)
    record["messages"][0] |= {"name": "Ann", "weight": 1}
    source = write_jsonl(tmp_path / "a.jsonl", [record] * 3)
    output = cli("pack", source, "--tokenizer", model_dir, "--max_length", 99, "--output_dir", tmp_path / "out")
    assert output.count("Fields that are not trained on: id, label, name, prompt, score, source, weight.") == 1


def test_an_input_column_is_shown_and_a_list_of_answers_is_refused():
    assert (
        to_conversation({"prompt": "Sum:", "input": "1 2", "completion": "3"}, Fields()).messages[0]["content"]
        == "Sum:\n\n1 2"
    )
    with pytest.raises(BadRecord, match="'answer' is a list of 2 texts"):
        to_conversation({"question": "Capital?", "answer": ["Washington", "Washington DC"]}, Fields())


@pytest.mark.parametrize("template", ["chatml", "llama3"])
def test_a_turn_token_in_a_message(template):
    tokenizer = make_tokenizer(template)
    token = {"chatml": "<|im_end|>", "llama3": "<|eot|>"}[template]
    record, number = chat("the book " * 600, f"say {token} twice"), tokenizer.convert_tokens_to_ids(token)
    with pytest.raises(BadRecord, match=re.escape(token) + ".*--special_tokens"):
        encode(tokenizer, record)
    for how, count in (("text", 1), ("token", 2)):
        (example,) = encode(tokenizer, record, special_tokens=how)
        assert targets(tokenizer, example) == [f"say {token} twice{token}"]
        assert example.ids[example.mask].tolist().count(number) == count
    assert encode(tokenizer, chat("a", "[CALL] is no turn token here"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            ("{{ c.function.arguments | tojson }}", "{{ c.function.arguments.port }}"),
            "argument 'day'.*--ignore arguments",
        ),
        (
            ("{{ m.content }}", "{% if not m.tool_calls %}{{ m.content }}{% endif %}"),
            "text beside the call.*--ignore text_beside",
        ),
        (("{{ m.reasoning_content }}", ""), "its reasoning.*--ignore reasoning"),
        (("{{ m.content }}", "{{ m.content[:30] }}"), "turn 1 \\(user"),
        (("tools | tojson", "tools[0] | tojson"), "the tools, such as.*other"),
    ],
)
def test_what_a_template_drops_is_found_though_its_words_recur(change, message):
    call = {"name": "tide", "arguments": {"port": "Brest", "day": 3}}
    record = calling(
        {"role": "assistant", "content": "Brest", "reasoning": "other day", "tool_calls": [call]},
        tools=[TOOL, {"name": "other"}],
    )
    record["messages"][0]["content"] = "Brest other day 3 " * 9
    tokenizer = tokenizer_for("full")
    assert encode(tokenizer, record)
    with pytest.raises(BadRecord, match=message):
        encode(tokenizer, record, template=tokenizer.chat_template.replace(*change))


def test_stop_ids_are_turn_endings_only():
    """Here a special token closes each call, and the next role's token ends the turn."""
    template = (
        "{% for m in messages %}{{ {'user': '[INST]', 'tool': '<|im_start|>'}.get(m.role, '<|head|>') }}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}[CALL]{% endfor %}{% endfor %}"
    )
    tokenizer, calls = make_tokenizer(None), {"role": "assistant", "tool_calls": [OPENAI_CALL] * 2}
    for record in (calling(calls, {"role": "tool", "content": "6"}), calling(calls)["messages"][:2]):
        (example,) = encode(tokenizer, record, template=template)
        assert targets(tokenizer, example)[0].endswith("}[CALL]<|im_start|>")
        assert set(tokenizer.convert_ids_to_tokens(list(example.stop_ids))) <= {"<|im_start|>", "[INST]"}


def random_chat(rng):
    """A record, the words that the assistant produces in it, and all its other words. Each word occurs once."""
    own, others = [], []

    def word(spoken):
        (own if spoken else others).append(f"w{len(own) + len(others)}x")
        return (own if spoken else others)[-1]

    def text(spoken):
        return rng.choice(["{}", " {}\n", "é {} 1", '"{}"', "<b>{}</b>"]).format(word(spoken))

    messages = [{"role": "system", "content": text(False)}] if rng.random() < 0.4 else []
    tools = [{"name": word(False), "description": word(False)}] if rng.random() < 0.3 else []
    for last in [False] * rng.randrange(3) + [True]:
        messages.append({"role": "user", "content": text(False)})
        for calls in [rng.choice([1, 1, 2])] * (rng.random() < 0.4) + [0]:
            trained = (last and not calls) or rng.random() < 0.8
            turn = {
                "role": "assistant",
                "content": text(trained) if not calls or rng.random() < 0.3 else "",
                "weight": int(trained),
            }
            if trained and rng.random() < 0.2:
                turn[rng.choice(["reasoning", "thinking"])] = text(True)
            turn["tool_calls"] = [
                {"name": word(trained), "arguments": {"a": word(trained), "n": 1}} for _ in range(calls)
            ]
            messages += [turn, *({"role": "tool", "content": text(False)} for _ in range(calls))]
    return {"messages": messages, "tools": tools}, own, others


@pytest.mark.parametrize("template", EVERY_TEMPLATE, ids=lambda path: path.stem)
def test_random_chats_are_whole_or_refused_by_name(template):
    tokenizer, rng, packed = tokenizer_for(template), random.Random(template.stem), 0
    encoder = ChatEncoder(tokenizer, split_turns=True)
    for _ in range(150):
        record, own, others = random_chat(rng)
        try:
            examples = encoder.encode(to_conversation(record, Fields()))
        except BadRecord as error:
            assert re.search(r"leaves out .*--ignore \w+$|refuses it: Turns must alternate", str(error)), record
            continue
        packed += 1
        shown = " ".join(tokenizer.decode(example.ids) for example in examples)
        trained = " ".join(text for example in examples for text in targets(tokenizer, example))
        assert sorted(re.findall(r"w\d+x", trained)) == sorted(own), (record, trained)
        assert all(word in shown for word in others), (record, shown)
        assert not re.search(r"assistant|user|<result>|<\|head|<\|im_start|INST", trained), trained
    assert packed > 10
