"""Two oracles for pairs and rollouts: each text is packed once or is named, and the sides have TRL's tokens."""

import itertools
import json
import random
import re
import types

import pytest
from chats import OF_TRL, targets, tokenizer_for
from tiny import TEMPLATES, make_tokenizer

from finetune.data.records.encoding import Encoder
from finetune.data.records.fields import Fields, Sides
from finetune.data.records.keeping import Keeping
from finetune.data.records.record import Record
from finetune.data.records.tokens import ChatEncoder


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def outcome_of(tokenizer, record, fields=None, keeping=None, **options):
    encoder = Encoder(ChatEncoder(tokenizer, **options), fields or Fields(), 9999, "error", None, keeping or Keeping())
    return encoder(Record("a", json.loads(json.dumps(record)), 0))


# Each text is packed exactly once.


class Draw:
    """One random exchange. Each of its texts has a word of its own, such as `w3w`."""

    def __init__(self, seed, with_calls):
        self.dice = random.Random(seed)
        self._numbers = itertools.count()
        self.prompt = [{"role": "system", "content": self.text()}] if self.dice.random() < 0.3 else []
        if self.dice.random() < 0.4:
            self.prompt += [user(self.text()), assistant(self.text())]
        self.prompt.append(user(self.text()))
        if with_calls and self.dice.random() < 0.4:
            call = {"type": "function", "function": {"name": "look", "arguments": {"page": self.text()}}}
            self.prompt += [assistant("", tool_calls=[call]), {"role": "tool", "content": self.text()}]
        self.good = self.text()
        self.bad = self.text()
        self.third = self.text()

    def text(self):
        return f"It is said that w{next(self._numbers)}w is so."

    def nearly(self, turns):
        """Return the turns as another program would copy them."""

        def respelt(turn):
            if "tool_calls" in turn:
                return turn
            text = turn["content"]
            shared = {"from": {"user": "human", "assistant": "gpt"}.get(turn["role"], turn["role"]), "value": text}
            contents = [text, f"{text}\n", f" {text}", [{"type": "text", "text": text}]]
            return self.dice.choice([shared, *(turn | {"content": content} for content in contents)])

        return list(map(respelt, turns))

    def answer(self, text):
        return self.dice.choice([text, assistant(text), [assistant(text)]])

    def pairs(self):
        """Yield a name for each form, the record in that form, and the fields that name its parts."""
        prompt, good, bad = self.prompt, self.good, self.bad
        short = {"chosen": self.answer(good), "rejected": self.answer(bad)}
        whole = {"chosen": [*prompt, assistant(good)], "rejected": [*prompt, assistant(bad)]}
        questions = [turn["content"] for turn in prompt if turn["role"] == "user"]
        transcript = "".join(f"\n\n{turn['role'].title()}: {turn['content']}" for turn in prompt if turn["content"])
        yield "a prompt", {"prompt": self.nearly(prompt), **short}, None
        yield "a chat", {"messages": self.nearly(prompt), **short}, None
        yield "a context", {"context": self.nearly(prompt), **short}, None
        yield "whole sides", whole, None
        yield "whole sides as JSON text", {name: json.dumps(side) for name, side in whole.items()}, None
        yield "the prompt again", {"prompt": self.nearly(prompt), **whole}, None
        yield "its start again", {"prompt": self.nearly(prompt[: 1 + (prompt[0]["role"] == "system")]), **whole}, None
        yield "a question again", {"prompt": self.dice.choice(questions) + "\n", **whole}, None
        yield "a transcript", {"prompt": transcript + "\n\nAssistant:", **whole}, None
        yield "a chat that ends in a side", {"messages": [*self.nearly(prompt), assistant(good)], **short}, None
        for name, sides in (("short", short), ("whole", whole)):
            yield f"a third answer, {name}", {"messages": [*prompt, assistant(self.third)], **sides}, None
        yield "ms-swift's", {"messages": whole["chosen"], "rejected_response": self.answer(bad)}, None
        yield "ms-swift's, whole", {"messages": whole["chosen"], "rejected_messages": whole["rejected"]}, None
        yield "signed", {"context": prompt, "response1": bad, "response2": good, "overall_preference": 2}, None
        yield (
            "an arena",
            {"conversation_a": whole["rejected"], "conversation_b": whole["chosen"], "winner": "model_b"},
            None,
        )
        yield "named", {"ask": prompt, "Y": good, "n": bad}, Fields(prompt="ask", sides=Sides("y", "n"))
        yield (
            "a winner",
            {"prompt": prompt, "x": bad, "y": good, "won": "2"},
            Fields(sides=Sides("x", "y", "won", "1,2")),
        )
        if len(prompt) == 1:
            question = questions[0]
            yield "texts", {"human": question, "chosen": good, "rejected": bad, "chosen_model": "large"}, None
            yield (
                "texts with the prompt",
                {"prompt": question, "chosen": f"{question} {good}", "rejected": f"{question} {bad}"},
                None,
            )

    def singles(self):
        prompt, good = self.prompt, self.good
        yield "a completion", {"prompt": self.nearly(prompt), "completion": self.answer(good)}, None
        yield "an answer beside a chat", {"messages": self.nearly(prompt), "response": good}, None
        yield "the prompt again", {"prompt": self.nearly(prompt), "completion": [*prompt, assistant(good)]}, None
        whole = {"chosen": [*prompt, assistant(good)], "rejected": [*prompt, assistant(self.bad)]}
        yield "the chosen side alone", whole, Fields(completion="chosen")


def words_in(value):
    return sorted(re.findall(r"w\d+w", str(value)))


@pytest.mark.parametrize("template", ["chatml", "qwen3"])
@pytest.mark.parametrize("seed", range(12))
def test_each_text_is_packed_once_or_is_named_as_left_out(template, seed):
    tokenizer = make_tokenizer(template)
    draw = Draw(seed, with_calls=template != "chatml")
    forms = [(*form, [draw.good, draw.bad]) for form in draw.pairs()] + [
        (*form, [draw.good]) for form in draw.singles()
    ]
    for name, record, fields, answers in forms:
        outcome = outcome_of(tokenizer, record, fields, last_turn_only=len(answers) == 1)
        assert not outcome.problem, (name, outcome.problem)
        assert len(outcome.examples) == len(answers), name
        packed = set()
        for example, answer in zip(outcome.examples, answers, strict=True):
            assert words_in(tokenizer.decode(example.ids)) == words_in([draw.prompt, answer]), name
            assert words_in(targets(tokenizer, example)) == words_in(answer), name
            packed |= set(words_in([draw.prompt, answer]))
        if len(answers) == 2:
            assert [example.columns["chosen"] for example in outcome.examples] == [True, False], name
        for field, value in record.items():
            if set(words_in(value)) - packed:
                assert any(unused.startswith(field) for unused in outcome.examples[0].unused), (name, field)


WHOLE = {"chosen": [user("When?"), assistant("At six.")], "rejected": [user("When?"), assistant("Never.")]}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Where is the pier?", **WHOLE}, "'prompt' differs from the question"),
        ({"prompt": [user("Where is the pier?")], **WHOLE}, "'prompt' differs from the question"),
        ({"ask": "When is it?", "chosen": "It is at six.", "rejected": "It is never."}, "--prompt_field ask"),
        ({"prompt": "When?", "chosen": "", "rejected": "Never."}, "only the rejected one may be empty"),
        ({"prompt": "When?", "left": "At six.", "right": "Never."}, "--chosen_field"),
        (
            {
                "system": "Be brief.",
                "prompt": "<|im_start|>user\nWhen?<|im_end|>\n<|im_start|>assistant\n",
                "completion": "a",
            },
            "already has",
        ),
    ],
)
def test_what_has_two_readings_is_refused(record, message):
    assert message in outcome_of(make_tokenizer(), record).problem


# The sides have TRL's tokens and targets.

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "High water.",
            "parameters": {
                "type": "object",
                "properties": {"port": {"type": "string", "description": "A port."}},
                "required": ["port"],
            },
        },
    }
]
CALL = assistant("", tool_calls=[{"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}])
SHORT = {"chosen": [assistant("At six.")], "rejected": [assistant("Never.")]}
EARLIER = [{"role": "system", "content": "Be brief."}, user("Hello."), assistant("Hi.")]
CONVERSATIONAL = {
    "explicit": {"prompt": [user("When?")], **SHORT},
    "with earlier turns": {"prompt": [*EARLIER, user("When?")], **SHORT},
    "implicit": {name: [*EARLIER, *side] for name, side in WHOLE.items()},
    "empty": {"prompt": [user("When?")], **SHORT, "rejected": [assistant("")]},
    "a call": {"prompt": [user("When?")], **SHORT, "chosen": [CALL], "tools": TOOLS},
    "after a result": {
        "prompt": [user("When?"), CALL, {"role": "tool", "content": "0600"}],
        **SHORT,
        "tools": json.dumps(TOOLS),
    },
    "without thinking": {"prompt": [user("When?")], **SHORT, "chat_template_kwargs": {"enable_thinking": False}},
}
TEMPLATE_FILES = [
    TEMPLATES / "chatml.jinja",
    *(path for path in OF_TRL if path.stem in ("llama3_1", "qwen2_5", "qwen3")),
]


def by_trl(tokenizer, record):
    """Return each side's ids and the number of them that are the prompt, from TRL's own preparation of a dataset."""
    trl = pytest.importorskip("trl")
    datasets = pytest.importorskip("datasets")
    from accelerate import PartialState

    PartialState(cpu=True)
    trainer = types.SimpleNamespace(_tokenizer=tokenizer)
    arguments = types.SimpleNamespace(dataset_num_proc=None, max_length=None)
    dataset = datasets.IterableDataset.from_generator(lambda: iter([record]))
    (row,) = trl.DPOTrainer._prepare_dataset(trainer, dataset, tokenizer, arguments, "train")
    return [(row["prompt_ids"] + row[f"{side}_ids"], len(row["prompt_ids"])) for side in ("chosen", "rejected")]


def assert_sides_equal(tokenizer, outcome, wanted):
    """One difference is listed in the docs: what the template writes after the end token is no target here."""
    assert not outcome.problem
    for example, (ids, prompt_length) in zip(outcome.examples, wanted, strict=True):
        assert tokenizer.decode(example.ids) == tokenizer.decode(ids)
        assert example.ids.tolist() == ids
        end = len(ids) - (tokenizer.decode(ids[-1:]) == "\n")
        assert example.mask.tolist() == [prompt_length <= place < end for place in range(len(ids))]


@pytest.mark.parametrize(
    ("path", "form"),
    [
        pytest.param(path, form, id=f"{form}-{path.stem}")
        for path, form in itertools.product(TEMPLATE_FILES, CONVERSATIONAL)
        # This ChatML template cannot show tools, so `pack` refuses them.
        if path.stem != "chatml" or "tools" not in CONVERSATIONAL[form]
    ],
)
def test_a_pair_of_chats_has_the_tokens_of_trl(path, form):
    tokenizer = tokenizer_for(path)
    record = CONVERSATIONAL[form]
    assert_sides_equal(tokenizer, outcome_of(tokenizer, record), by_trl(tokenizer, record))


@pytest.mark.parametrize("rejected", ["The sky is green.", "The sky is green.</s>"])
def test_two_texts_have_the_tokens_of_trl(rejected):
    tokenizer = make_tokenizer()
    record = {"chosen": "The sky is blue.", "rejected": rejected}
    for example, (ids, prompt_length) in zip(
        outcome_of(tokenizer, record).examples, by_trl(tokenizer, record), strict=True
    ):
        assert example.ids.tolist() == ids
        # This tokenizer has a token for a lone space. One that both sides have is context here, and cancels in TRL.
        assert example.mask.argmax() == prompt_length + 1 and example.mask[prompt_length + 1 :].all()


@pytest.mark.parametrize("special_tokens", ["refuse", "token"])
@pytest.mark.parametrize("ending", ["", "<|eot|>"])
@pytest.mark.parametrize("has_start_token", [False, True])
def test_a_prompt_that_has_the_template_gets_it_once(special_tokens, ending, has_start_token):
    tokenizer = make_tokenizer("llama3")
    tokenizer.eos_token = "<|eot|>"
    prompt = tokenizer.apply_chat_template([user("When?")], tokenize=False, add_generation_prompt=True)
    for_trl = {"prompt": prompt.removeprefix("<s>"), "chosen": f"At six.{ending}", "rejected": ending}
    record = for_trl | ({"prompt": prompt} if has_start_token else {})
    outcome = outcome_of(tokenizer, record, special_tokens=special_tokens)
    assert_sides_equal(tokenizer, outcome, by_trl(tokenizer, for_trl))
    assert outcome.examples[0].stop_ids == {tokenizer.eos_token_id}


def test_a_text_that_has_its_start_token_gets_no_second():
    tokenizer = make_tokenizer()
    (example,) = outcome_of(tokenizer, {"text": "<s>the book</s>"}).examples
    assert tokenizer.decode(example.ids) == "<s>the book</s>"


# One reply stays one turn.


def call(port, **more):
    return {"role": "tool_call", "content": json.dumps({"name": "tide", "arguments": {"port": port}}), **more}


@pytest.mark.parametrize("trained", [flags for flags in itertools.product((False, True), repeat=3) if any(flags)])
def test_masking_a_part_of_a_reply_changes_only_its_targets(trained):
    tokenizer = make_tokenizer("qwen3")
    entries = [assistant("w0w"), call("w1w"), call("w2w")]
    masked = [entry | {"loss": is_trained} for entry, is_trained in zip(entries, trained, strict=True)]
    (whole,), (example,) = (
        outcome_of(tokenizer, {"messages": [user("When?"), *each]}).examples for each in (entries, masked)
    )
    assert example.ids.tolist() == whole.ids.tolist()
    found = "".join(targets(tokenizer, example))
    assert words_in(found) == [f"w{number}w" for number in range(3) if trained[number]]
    assert found.endswith("<|im_end|>") == trained[-1]


@pytest.mark.parametrize("template", ["chatml", "llama3", "mistral", "qwen3"])
def test_a_prompt_may_end_in_the_start_of_the_answer(template):
    tokenizer = make_tokenizer(template)
    prompt = [user("When?"), assistant("Step by step:")]
    chosen, rejected = outcome_of(tokenizer, {"prompt": prompt, "chosen": " six.", "rejected": " never."}).examples
    (whole,) = outcome_of(tokenizer, {"messages": [user("When?"), assistant("Step by step: six.")]}).examples
    assert chosen.ids.tolist() == whole.ids.tolist()
    assert [targets(tokenizer, side)[0].partition("<")[0] for side in (chosen, rejected)] == [" six.", " never."]
