"""Exactly the template's tokens, and exactly the answers as targets."""

import re
from datetime import date

import numpy as np
import pytest
from chats import NO_THOUGHT, encode, targets
from tiny import SMOL, chat, make_tokenizer

from finetune.data.records.conversations import to_conversation
from finetune.data.records.fields import Fields
from finetune.data.records.record import BadRecord
from finetune.data.records.tokens import ChatEncoder
from finetune.data.tokenizer import load_tokenizer
from finetune.support.hub import fetch

pytestmark = pytest.mark.core

TURNS = [
    {"role": "system", "content": "Say yes."},
    {"role": "user", "content": "answer yes or no"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": [{"type": "text", "text": "yes"}, {"type": "text", "text": "? 你好"}]},
    {"role": "assistant", "content": "no, é 🙂"},
]
CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": '{"page": 3}'}}
TOOLS = [
    {"role": "user", "content": "Look."},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": 'It says "no".'},
    {"role": "assistant", "content": "No."},
]
THOUGHTS = chat("a", "<think>\nhm\n</think>\n\nb")["messages"] + chat("c", "<think>\nso\n</think>\n\nd")["messages"]


@pytest.mark.parametrize(
    ("template", "end"),
    [
        ("chatml", "<|im_end|>"),
        ("llama3", "<|eot|>"),
        ("mistral", "</s>"),
        ("qwen3", "<|im_end|>"),
        pytest.param(SMOL, "<|im_end|>", marks=pytest.mark.network),
    ],
)
def test_tokens_and_targets(template, end):
    tokenizer = load_tokenizer(fetch(SMOL)) if template == SMOL else make_tokenizer(template)
    *earlier, example = encode(tokenizer, {"messages": TURNS})
    assert len(earlier) == (template in ("mistral", "qwen3")), "these two rewrite a turn once another follows"
    messages = to_conversation(TURNS, Fields()).messages
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    text = re.sub(r"Today is [^.]*", "Today is 26 Jul 2024", text)
    assert example.ids.tolist() == tokenizer(text, add_special_tokens=False).input_ids
    opening = {"mistral": " ", "qwen3": NO_THOUGHT}.get(template, "")
    found = [text for each in (*earlier, example) for text in targets(tokenizer, each)]
    assert found == [f"{opening}yes{end}", f"{opening}no, é 🙂{end}"]
    assert example.stop_ids == {tokenizer.convert_tokens_to_ids(end)}
    assert template == SMOL or example.ids.tolist().count(tokenizer.bos_token_id) == (template in ("llama3", "mistral"))
    assert len(targets(tokenizer, encode(tokenizer, TURNS, last_turn_only=True)[0])) == 1


@pytest.mark.parametrize(
    ("template", "shown"),
    [("llama3", "{}<|eot|>"), ("mistral", "[CALL]{}</s>"), ("qwen3", "<call>{}</call><|im_end|>")],
)
def test_tool_calls_are_targets_and_results_are_not(template, shown):
    tokenizer = make_tokenizer(template)
    examples = encode(tokenizer, {"messages": TOOLS, "tools": '[{"name": "look"}]' if template == "llama3" else ""})
    call, answer = (text.removeprefix(NO_THOUGHT) for each in examples for text in targets(tokenizer, each))
    assert call == shown.format('{"name": "look", "arguments": {"page": 3}}') and answer.lstrip().startswith("No.")


def test_stripped_reasoning_is_refused_or_split():
    tokenizer = make_tokenizer("qwen3")
    with pytest.raises(BadRecord, match=r"leaves out part of turn 2.*--split_turns"):
        encode(tokenizer, THOUGHTS)
    found = [targets(tokenizer, example) for example in encode(tokenizer, THOUGHTS, split_turns=True)]
    assert found == [[THOUGHTS[turn]["content"] + "<|im_end|>"] for turn in (1, 3)]
    apart = [THOUGHTS[0], {"role": "assistant", "content": "b", "reasoning_content": "hm"}]
    assert targets(tokenizer, encode(tokenizer, apart)[0]) == found[0]


@pytest.mark.parametrize(
    ("template", "record", "message"),
    [
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", chat("a", "b"), "never learn to stop"),
        ("{% for m in messages if m.role != 'system' %}{{ m.content }}</s>{% endfor %}", TURNS, "leaves out turn 1"),
        (None, TOOLS, "leaves out the tool call"),
        ("{{ raise_exception('no') }}", chat("a", "b"), "refuses it: no"),
    ],
)
def test_templates_that_would_lose_something(template, record, message):
    with pytest.raises(BadRecord, match=message):
        encode(make_tokenizer(), record, template=template)


@pytest.mark.parametrize("template", ["chatml", "llama3", "mistral", "qwen3"])
def test_a_model_is_judged_on_the_prompt_that_it_was_trained_on(template):
    encoder, conversation = ChatEncoder(make_tokenizer(template)), to_conversation(chat("a", "yes"), Fields())
    (example,) = encoder.encode(conversation)
    assert encoder.prompt(conversation, 1).tolist() == example.ids[: example.mask.argmax()].tolist()


@pytest.mark.parametrize("template", ["chatml", "llama3", "mistral", "qwen3"])
def test_the_shortcut_after_a_long_prompt_changes_nothing(template):
    encoder = ChatEncoder(make_tokenizer(template))
    conversation = to_conversation([{"role": "user", "content": "the é book " * 600}, *TURNS[2:]], Fields())
    quick = encoder.encode(conversation)[-1]
    encoder._mark = encoder._mark_by_offsets
    slow = encoder.encode(conversation)[-1]
    assert np.array_equal(quick.ids, slow.ids) and np.array_equal(quick.mask, slow.mask)


def test_the_clock_is_pinned():
    tokenizer = make_tokenizer("llama3")
    assert "26 Jul 2024" in tokenizer.decode(encode(tokenizer, chat("a", "b"))[0].ids)
    assert "02 Jan 2030" in tokenizer.decode(encode(tokenizer, chat("a", "b"), today=date(2030, 1, 2))[0].ids)


def test_plain_text_has_one_start_and_one_end():
    tokenizer = make_tokenizer(None)
    (example,) = encode(tokenizer, {"text": "the book"})
    assert tokenizer.decode(example.ids) == "<s>the book</s>" and targets(tokenizer, example) == ["the book</s>"]


@pytest.mark.parametrize(
    "record",
    [
        {
            "conversations": [
                {"from": "System", "value": "S"},
                {"from": "Human", "value": "Q\n\nI"},
                {"from": "gpt", "value": "A"},
            ]
        },
        {"system_prompt": "S", "context": "Q", "instruction": "I", "response": "A"},
        {"system": "S", "prompt": "Q\n\nI", "completion": "A"},
        {"System": "S", "Instruction": "Q", "Input": "I", "Output": "A", "text": "Task: Q\nInput: I\nReply: A"},
        {
            "prompt": [{"role": "system", "content": "S"}, {"role": "user", "content": "Q\n\nI"}],
            "completion": [{"role": "assistant", "content": "A"}],
        },
    ],
)
def test_record_forms(record):
    wanted = [{"role": "system", "content": "S"}, *chat("Q\n\nI", "A")["messages"]]
    assert to_conversation(record, Fields()).messages == wanted


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"q": "a"}, "--prompt_field"),
        ({"prompt": "a", "completion": ""}, "no completion"),
        (chat("a", " "), "empty answer"),
        ({"text": "a book " * 99, "question": "Who?", "answer": "a"}, "long field 'text' would be left out"),
        ({"instruction": "q", "output": "", "text": "### q"}, "no completion"),
        (chat("", "b"), "empty question"),
        (chat("a", True), "should be text"),
        (chat([{"type": "image_url"}], "b"), "image_url"),
        (chat("\ud800", "b"), "UTF-8"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "narrator"),
        ({"messages": [{"role": "user", "content": "a"}]}, "no assistant turn"),
        (7, "should be an object"),
    ],
)
def test_bad_records(record, message):
    with pytest.raises(BadRecord, match=message):
        to_conversation(record, Fields())
