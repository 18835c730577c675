"""The rule for masks, on every template that the installed TRL ships, and on our own.

Each answer is trained once, after exactly the prompt that a server would give, up to the token that hands over.
"""

import random
import re

import numpy as np
import pytest
from chats import EVERY_TEMPLATE, OF_TRL, encode, targets, tokenizer_for
from tiny import chat

from finetune.data.records.conversations import to_conversation
from finetune.data.records.fields import Fields
from finetune.data.records.record import BadRecord
from finetune.data.records.template import number_calls
from finetune.data.records.tokens import ChatEncoder

WORD = r"w\d+x"


def random_record(rng, with_tools, with_reasoning, rounds):
    """Every word occurs once."""
    words = (f"w{n}x" for n in range(10**6))
    messages = [{"role": "system", "content": next(words)}] if rng.random() < 0.3 else []
    for _ in range(rounds):
        messages.append({"role": "user", "content": f"{next(words)}?"})
        for calls in [rng.choice([1, 1, 2])] * rng.randrange(3 if with_tools else 1) + [0]:
            turn = {"role": "assistant", "content": "" if calls else f"{next(words)}."}
            if with_reasoning and rng.random() < 0.7:
                turn["reasoning_content"] = next(words)
            if calls:
                turn["tool_calls"] = [{"name": "look", "arguments": {"page": next(words)}} for _ in range(calls)]
            messages += [turn, *({"role": "tool", "name": "look", "content": next(words)} for _ in range(calls))]
    page = {"type": "object", "properties": {"page": {"type": "string", "description": "Which"}}, "required": []}
    tools = [{"name": "look", "description": "Read", "parameters": page}] if with_tools else []
    return {"messages": messages, "tools": tools}


def trained_after(tokenizer, examples):
    """Each stretch of targets, as (its context, itself, its last token)."""
    decode = tokenizer.backend_tokenizer.decode
    for example in examples:
        edges = np.flatnonzero(np.diff(np.r_[0, example.mask, 0]))
        for start, end in edges.reshape(-1, 2):
            ids = example.ids.tolist()
            yield decode(ids[:start], False), decode(ids[start:end], False), ids[end - 1]


def check(tokenizer, encoder, record):
    conversation = to_conversation(record, Fields())
    examples = encoder.encode(conversation)
    dialect, messages = encoder.template(bool(conversation.tools)).dialect, conversation.messages
    messages = number_calls(messages) if dialect.numbered_calls else messages

    def served(count, prompt):
        spelt, tools = dialect.spell(messages[:count], conversation.tools)
        template = encoder.template(bool(tools))._program  # with its clock stopped
        return tokenizer.apply_chat_template(
            spelt, tools, chat_template=template, add_generation_prompt=prompt, tokenize=False, **conversation.options
        )

    stretches = sorted(trained_after(tokenizer, examples), key=lambda x: int(re.search(WORD, x[1])[0][1:-1]))
    turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(stretches) == len(turns)
    stop_ids = set().union(*(example.stop_ids for example in examples))
    for turn, (context, reply, last) in zip(turns, stretches, strict=True):
        prompt = served(turn, True)
        shared = context != prompt and len(prompt) - len(context)  # a token may span the prompt's last space
        assert prompt.rstrip(" ") in (context, context.rstrip(" ")) if shared else context == prompt
        assert sorted(re.findall(WORD, reply)) == sorted(re.findall(WORD, str(messages[turn]))), reply
        assert last in stop_ids and last in tokenizer.added_tokens_decoder, reply
        if (finished := served(turn + 1, False)).startswith(prompt):  # then nothing is made up, and nothing left out
            written = context + reply
            assert finished.startswith(written) or written.startswith(finished.rstrip()), reply
            assert not re.search(WORD, finished[len(written) :])


@pytest.mark.parametrize("path", [*EVERY_TEMPLATE, *OF_TRL], ids=lambda path: path.stem)
def test_each_answer_is_trained_after_the_prompt_that_serving_gives(path):
    tokenizer, rng = tokenizer_for(path), random.Random(path.stem)
    encoder, refusals = ChatEncoder(tokenizer, split_turns=True), []
    draws = [(False, False, 1), (False, False, 3), (False, True, 2), (True, False, 2), (True, True, 2)]
    records = [random_record(rng, *draw) for draw in draws]
    records.append(random_record(rng, False, False, 2) | {"chat_template_kwargs": {"enable_thinking": False}})
    records.append(chat("w0x?", "<think>\nw1x\n</think>\n\nw2x."))
    for record in records:
        try:
            check(tokenizer, encoder, record)
        except BadRecord as error:
            refusals.append(str(error))
    assert all(re.search(r"--ignore \w+$|template refuses it|never learn to stop", text) for text in refusals), refusals
    # DeepSeek's own template opens a thought in its prompt, and drops every thought from a finished turn.
    assert len(refusals) < len(records) or path.stem in ("deepseek_r1_distill", "deepseekv3"), refusals


def _trl(name):
    if not OF_TRL:
        pytest.skip("needs TRL")
    return tokenizer_for(OF_TRL[0].with_stem(name))


def test_the_marker_that_opens_an_answer_is_trained():
    tokenizer = _trl("gptoss")
    (example,) = encode(tokenizer, chat("a", "b"))
    assert targets(tokenizer, example) == ["<|channel|>final<|message|>b<|return|>"]


def test_a_result_s_markup_is_not_trained_and_both_endings_stop():
    tokenizer = _trl("gemma4")
    examples = encode(tokenizer, random_record(random.Random(1), True, False, 3), split_turns=True)
    assert not any("response:" in text for example in examples for text in targets(tokenizer, example))
    stops = tokenizer.convert_ids_to_tokens(sorted(set().union(*(example.stop_ids for example in examples))))
    assert sorted(stops) == ["<turn|>", "<|tool_response>"]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "gptoss", "llama3_1"])
def test_a_long_chat_takes_a_shorter_way_to_the_same_result(name):
    tokenizer = _trl(name)
    check(tokenizer, ChatEncoder(tokenizer), random_record(random.Random(0), name.startswith("qwen"), False, 20))
