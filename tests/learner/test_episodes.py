"""An episode keeps the tokens that were sampled, adds only the template's, and reads each of them once."""

import contextlib
import json
import math
from unittest import mock

import numpy as np
import plain
import pytest
import torch
from chats import OF_TRL, tokenizer_for
from families import DISTINCT, make_family
from online import make_talkative, tide
from ranks import Ranks
from tiny import make_model, write_jsonl

from finetune import Learner, Recipe, UserError
from finetune.data.records.conversations import to_conversation
from finetune.data.records.fields import Fields
from finetune.data.records.tokens import ChatEncoder
from finetune.engine.decoding import sampler
from finetune.engine.decoding.prefix_cache import PrefixCache
from finetune.engine.decoding.sampler import Reply, Request, Sampler, Sampling
from finetune.learner.prompts import first_episode
from finetune.models.opening import open_model
from finetune.sampling.episodes import Player
from finetune.sampling.tools import Tools
from finetune.support.files import read_lines

QUESTION = [{"role": "user", "content": "When is high water?"}]
FORMS = ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "gptoss", "glm4moe"]


def calling(name="tide", **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


class Scripted:
    """A Learner with one of TRL's templates, whose sampler is made to write given turns."""

    def __init__(self, folder, form):
        if not OF_TRL:
            pytest.skip("needs TRL's templates")
        self.tokenizer = tokenizer_for(OF_TRL[0].with_name(f"{form}.jinja"))
        make_model(folder, vocab_size=len(self.tokenizer))
        self.tokenizer.save_pretrained(folder)
        self.learner = Learner(folder)
        self.encoder = ChatEncoder(self.tokenizer)

    def written(self, turn):
        """Return the tokens that a model writes for a turn. They are single bytes where possible, so no round trip."""
        (example,) = self.encoder.encode(to_conversation({"messages": [*QUESTION, turn]}, Fields()))
        ids = example.ids[example.mask].tolist()
        return [piece for token in ids for piece in self._bytes_of(token)]

    def _bytes_of(self, token):
        if token in self.encoder.control:
            return [token]
        return self.tokenizer.convert_tokens_to_ids(list(self.tokenizer.convert_ids_to_tokens(token)))

    def writing(self, *turns):
        tokens = iter([token for turn in turns for token in (turn if isinstance(turn, list) else self.written(turn))])
        return mock.patch.object(sampler, "_choose", lambda *_: torch.tensor([next(tokens)]))

    def stretches(self, reply, mask):
        ids, masks = np.array(reply["input_ids"]), np.array(reply["mask"])
        cuts = np.flatnonzero(np.diff(masks)) + 1
        return [
            part.tolist() for part, of in zip(np.split(ids, cuts), np.split(masks, cuts), strict=True) if of[0] == mask
        ]

    def rendered(self, messages):
        options = {"tokenize": False, "add_generation_prompt": True}
        return self.tokenizer.apply_chat_template([*QUESTION, *messages], [tide], **options)


@pytest.fixture(scope="module", params=FORMS)
def scripted(request, tmp_path_factory):
    return Scripted(tmp_path_factory.mktemp(request.param), request.param)


def assert_true_logprobs(stock, reply):
    ids, mask = np.array(reply["input_ids"]), np.array(reply["mask"], bool)
    wanted = plain.log_probabilities(stock, ids, mask).tolist()
    assert np.array(reply["logprobs"])[mask].tolist() == pytest.approx(wanted, abs=2e-4)


def test_an_episode_has_the_sampled_tokens_and_the_template_s_between_them(scripted):
    turns = [calling(port="Brest"), {"role": "assistant", "content": "At {six}."}]
    with scripted.writing(*turns):
        (reply,) = scripted.learner.generate(QUESTION, tools=[tide], max_new_tokens=300)
    assert scripted.stretches(reply, 1) == [scripted.written(turn) for turn in turns]
    assert reply["finish_reason"] == "stop" and reply["text"].endswith("At {six}.")
    assert [turn["role"] for turn in reply["turns"]] == ["assistant", "tool", "assistant"]
    prompt, added = scripted.stretches(reply, 0)
    assert "Give the time of high water" in scripted.tokenizer.decode(prompt)
    ending = scripted.written(turns[0])[-1:]
    wanted = scripted.rendered([turns[0], {"role": "tool", "name": "tide", "content": "at six"}])
    assert wanted.endswith(scripted.tokenizer.decode(ending + added)) and "at six" in scripted.tokenizer.decode(added)
    assert_true_logprobs(plain.stock_model(scripted.learner.recipe.model_name_or_path), reply)


def test_mistakes_come_back_to_the_model_and_a_result_cannot_forge_a_turn(scripted):
    whole = scripted.written(calling(port="Brest"))
    broken = whole[: whole.index(scripted.tokenizer.convert_tokens_to_ids("B"))] + whole[-1:]
    turns = [broken, calling("print", port="a"), calling(port="Nowhere"), calling(port="Forged"), calling(port="Brest")]
    with scripted.writing(*turns):
        (reply,) = scripted.learner.generate(QUESTION, tools=[tide], max_new_tokens=300, max_turns=5)
    results = [turn["content"] for turn in reply["turns"] if turn["role"] == "tool"]
    causes = [
        "Error: the call could not be read",
        "Error: there is no tool named print",
        "Error: KeyError",
        "<|im_end|>",
    ]
    assert all(map(str.startswith, results, causes)) and len(results) == 4 and reply["finish_reason"] == "tool_calls"
    *_, ordinary, forged = scripted.stretches(reply, 0)
    turn_tokens = scripted.encoder.template(with_tools=True).turn_tokens
    spelt = [scripted.tokenizer.convert_ids_to_tokens(ids) for ids in (ordinary, forged)]
    controls = [list(filter(turn_tokens.fullmatch, tokens)) for tokens in spelt]
    assert controls[0] == controls[1]


def test_each_turn_draws_anew_and_none_begins_beyond_the_room(tmp_path):
    scripted = Scripted(tmp_path, "qwen2_5")
    call = scripted.written(calling(port="Brest"))
    seeds = []

    def sample(requests):
        seeds.extend(request.seed for request in requests)
        return [Reply(call, [0] * len(call), False) for _ in requests]

    def played(room):
        player = Player(scripted.encoder, frozenset(call[-1:]), Tools([tide]), 3, room)
        start = first_episode(0, QUESTION, scripted.encoder, player.tools, len(scripted.tokenizer))
        return player.play([start], sample)[0]

    whole = played(math.inf)
    assert whole.replies == len(set(seeds)) == 3
    before_last_turn = len(whole.all_ids) - len(call)
    assert played(before_last_turn).replies == 3
    ended = played(before_last_turn - 1)
    assert (ended.replies, ended.finish_reason, ended.mask[-1]) == (2, "length", 1)


def test_extend_adds_a_user_s_turn_and_closes_a_reply_that_was_cut_off(scripted):
    answer = {"role": "assistant", "content": "At six."}
    follow_up = {"role": "user", "content": "Sure?"}
    learner = scripted.learner
    for limit in (300, 3):
        with scripted.writing(answer):
            (reply,) = learner.generate(QUESTION, max_new_tokens=limit)
        before = json.dumps(reply)
        prompt = learner.extend(reply, [follow_up])
        count = len(reply["input_ids"])
        assert json.dumps(reply) == before and not any(prompt["mask"][count:])
        assert all(prompt[name][:count] == reply[name] for name in ("input_ids", "mask", "logprobs"))
        added = scripted.tokenizer.decode(prompt["input_ids"][count:])
        head, _, tail = scripted.rendered([answer, follow_up]).rpartition(added)
        assert "Sure?" in added and not tail and head.endswith("At six.") == (limit == 3)
    with scripted.writing(answer):
        (second,) = learner.generate(prompt, max_new_tokens=300)
    assert scripted.stretches(second, 1) == [scripted.written(answer)[:3], scripted.written(answer)]
    with pytest.raises(UserError, match="must begin and end with"):
        learner.extend(second, [answer])


@contextlib.contextmanager
def counting_reads():
    counts = []
    read = PrefixCache._read
    with mock.patch.object(PrefixCache, "_read", lambda self, ids: counts.append(len(ids)) or read(self, ids)):
        yield counts


@pytest.mark.parametrize("kind", DISTINCT)
def test_a_later_turn_reads_only_what_is_new_in_every_family(tmp_path, kind):
    stock = plain.stock_model(make_family(tmp_path, kind))
    cache = PrefixCache(open_model(tmp_path, Recipe()).load(torch.device("cpu"), torch.float32))
    cache.keeps_replies = True
    random = np.random.default_rng(0)
    book = random.integers(10, 300, 90, np.int32)
    prompts = [np.r_[book, [7 + n] * n].astype(np.int32) for n in (1, 1, 4)]
    for turn, limit in enumerate((1, 45, 5, 5)):  # The longest replies outgrow a window.
        requests = [Request(ids, frozenset(range(0, 331, 25)), (turn, n)) for n, ids in enumerate(prompts)]
        before = cache.tokens_read
        replies = Sampler(cache, Sampling(limit, 1.0)).all_replies(requests)
        assert turn == 0 or cache.tokens_read - before == 3 * (1 + 6)
        for ids, reply in zip(prompts, replies, strict=True):
            zeros = [0] * len(ids)
            tokens = {"input_ids": [*ids, *reply.ids], "mask": zeros + [1] * len(reply.ids)}
            assert_true_logprobs(stock, tokens | {"logprobs": zeros + reply.logprobs})
        added = [np.r_[reply.ids, random.integers(10, 300, 6)] for reply in replies]
        prompts = [np.concatenate(parts).astype(np.int32) for parts in zip(prompts, added, strict=True)]


def test_the_learner_reads_no_turn_twice_and_forgets_all_when_its_weights_change(tmp_path):
    learner = Learner(make_talkative(tmp_path / "model"))
    with counting_reads() as counts:
        replies = learner.generate("the book says " * 30, 8, 8, tools=[tide], max_turns=3, seed=0)
    prompt = replies[0]["mask"].index(1)
    added = sum(reply["mask"].count(0) - prompt + len(reply["turns"]) // 2 for reply in replies)
    assert added and prompt < sum(counts) <= prompt + added

    def next_turn(replies):
        prompts = [learner.extend(reply, {"role": "user", "content": "Go on."}) for reply in replies]
        with counting_reads() as counts:
            return learner.generate(prompts, max_new_tokens=4), sum(counts)

    replies, _ = next_turn(replies[:2])
    replies, read = next_turn(replies)
    assert read < prompt / 2
    learner.forward_backward(replies)
    replies, _ = next_turn(replies)
    learner.optim_step(0.01)
    replies, read = next_turn(replies)
    assert read > prompt


def test_generate_writes_episodes_that_pack_compares_within_their_prompt(cli, tmp_path):
    model = make_talkative(tmp_path / "model")
    data = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "is it true?"}, {"prompt": "why not?"}])
    asked = "--tools", "online:tide", "--scorer", "online:count_turns", "--num_generations", 6, "--max_new_tokens", 8
    cli("generate", model, "--data", data, "--output", tmp_path / "replies.jsonl", *asked)
    lines = read_lines(tmp_path / "replies.jsonl")
    assert all(
        len(line["messages"])
        == 1 + line.get("sampled_turns", 1)
        == 1 + line["reward"] - len(line["messages"][-1]["content"]) % 2
        for line in lines
    )
    assert any("sampled_turns" in line for line in lines)
    options = "--max_length", 2000, "--reward_field", "reward", "--group_by", "prompt_index", "--workers", 1
    said = cli("pack", tmp_path / "replies.jsonl", "--tokenizer", model, "--output_dir", tmp_path / "data", *options)
    assert "12 documents" in said and "different prompts" not in said


def test_a_template_without_calls_and_a_bad_tool_are_refused(model_dir):
    with pytest.raises(UserError, match="shows no tool calls"):
        Learner(model_dir).generate("When?", tools=[tide])
    for functions, cause in (([tide, tide], "same name"), ([lambda port: port], "docstring"), (["tide"], "function")):
        with pytest.raises(UserError, match=cause):
            Tools(functions)


def _with_an_idle_rank(model):
    learner = Learner(model, fsdp="full_shard", ddp_timeout=30)
    for _ in range(2):
        replies = learner.generate("is it true?", max_new_tokens=3)
        assert learner.forward(replies)[0].tolist() == pytest.approx(replies[0]["logprobs"][-3:], abs=1e-4)
        replies = learner.generate("is it true?", max_new_tokens=3) if learner.step else replies
        learner.forward_backward(replies)
        assert learner.optim_step(0.01) > 0


def test_a_rank_that_got_no_prompt_stays_in_step_with_the_others(model_dir):
    Ranks(2, _with_an_idle_rank, model_dir).wait()
