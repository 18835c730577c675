"""Packing what has a rating: pairs, rollouts with rewards, and fields that a user keeps."""

import bz2
import json
import lzma

import numpy as np
import plain
import pytest
from tiny import agent_trace, book_chats, chat, flags, make_model, make_tokenizer, write_jsonl

from finetune.data.shards.mixture import open_dataset

TOKENIZER = make_tokenizer()
ASK, GOOD = chat("When?", "At six.")["messages"]
BAD = {"role": "assistant", "content": "Never."}


@pytest.fixture
def pack(cli, model_dir, tmp_path):
    def run(records, *more, status=0, max_length=999):
        source = records if not isinstance(records, list) else write_jsonl(tmp_path / "a.jsonl", records)
        argv = "--tokenizer", model_dir, "--output_dir", tmp_path / "data", "--overwrite", "--workers", 1
        said = cli("pack", source, *argv, "--max_length", max_length, *more, status=status)
        return said if status else documents(tmp_path / "data")

    return run


def documents(folder):
    """Each one's text, its targets, and its columns."""
    shards = open_dataset(str(folder), folder.parent).shards
    return [
        (TOKENIZER.decode(ids), TOKENIZER.decode(ids[mask]), columns)
        for row in map(shards.__getitem__, range(len(shards)))
        for (ids, mask), columns in zip(row.documents(True), row.columns or [{}] * len(row.spans), strict=True)
    ]


def _sharegpt(turn):
    return {"from": {"user": "human", "assistant": "gpt"}[turn["role"]], "value": turn["content"]}


@pytest.mark.parametrize(
    "record",
    [
        {"Question": "When?", "Chosen": "At six.", "Rejected": "Never."},
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"chosen": json.dumps([ASK, GOOD]), "rejected": json.dumps([ASK, BAD])},
        {"prompt": "When?", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD], "score_chosen": 8},
        {"input": {"messages": [ASK], "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {"conversations": [_sharegpt(ASK)], "chosen": _sharegpt(GOOD), "rejected": _sharegpt(BAD)},
        {"instruction": "When?", "input": "", "chosen": "At six.", "rejected": "Never."},
        {"chosen_messages": [ASK, GOOD], "rejected_messages": [ASK, BAD]},
    ],
)
def test_the_forms_of_a_pair(pack, tmp_path, record):
    found = pack([record])
    assert [(targets, columns["chosen"]) for _, targets, columns in found] == [
        ("At six.<|im_end|>", True),
        ("Never.<|im_end|>", False),
    ]
    assert found[0][2]["pair"] == found[1][2]["pair"]
    assert json.loads((tmp_path / "data/manifest.json").read_text())["format_version"] == 3
    assert found[0][0] == pack([chat("When?", "At six.")])[0][0]
    assert json.loads((tmp_path / "data/manifest.json").read_text())["format_version"] == 2


def test_what_both_sides_open_with_is_the_prompt(pack):
    earlier = chat("Hello.", "Hi.")["messages"]
    found = pack([{"prompt": "Hello.", "chosen": [*earlier, ASK, GOOD], "rejected": [*earlier, ASK, BAD]}])
    assert [targets for _, targets, _ in found] == ["At six.<|im_end|>", "Never.<|im_end|>"]
    found = pack([{"chosen": "Human: When?\nBot:At six.", "rejected": "Human: When?\nBot:Never."}])
    assert [targets for _, targets, _ in found] == ["At six.</s>", "Never.</s>"]


PAIR = {"prompt": "When?", "chosen": "At six.", "rejected": "Never."}


@pytest.mark.parametrize(
    ("records", "more", "message"),
    [
        ([PAIR | {"rejected": "At six."}], [], "are the same"),
        ([{"chosen": "At six.", "rejected": "Never.", "ask": "When?"}], [], "--prompt_field"),
        ([PAIR, chat("a", "b")], [], "Only 1 of the 2 records are pairs"),
        ([PAIR | {"prompt": "When? " * 300}], ["--too_long", "cut_middle"], "never cut"),
        ([chat("a", "b", reward=0)], [], "--reward_field reward"),
        ([chat("a", "b", reward=1)], ["--reward_field", "reward"], "--group_by"),
        (
            [chat("a", "b", reward=1, task=1)] * 2,
            ["--reward_field", "reward", "--group_by", "task"],
            "nothing to learn",
        ),
        ([chat("a", "b", gain="high")], ["--advantage_field", "gain"], "should be a number"),
        ([chat("a", "b", gain=1, logprobs=[-1])], ["--advantage_field", "gain"], "tokens that were sampled"),
        ([{"input_ids": [5, 6], "gain": 1, "logprobs": [0.5]}], ["--advantage_field", "gain"], "above 0"),
        ([chat("a", "b")], ["--keep", "weight"], "no 'weight' for --keep"),
        ([chat("a", "b", scores=[1, 2, 3])], ["--keep", "scores"], "each of its 2 targets"),
    ],
)
def test_refusals(pack, records, more, message):
    assert message in pack(records, *more, status=2)


def test_pairs_stay_whole_and_books_on_one_side(cli, pack, settings, model_dir, tmp_path):
    records = [{"prompt": x["messages"][0]["content"], "chosen": "yes", "rejected": "no"} for x in book_chats(4, 2)]
    sides = pack(records, "--validation_fraction", 0.25, max_length=400), documents(tmp_path / "data/validation")
    assert not {text[:200] for text, *_ in sides[0]} & {text[:200] for text, *_ in sides[1]}
    assert len(open_dataset(str(tmp_path / "data"), tmp_path).shards) == 12, "each side is a row"
    settings |= {"tokenized_mds_train": tmp_path / "data", "tokenized_mds_validation": tmp_path / "data/validation"}
    settings |= {"objective": "dpo", "global_batch_size": 3, "learning_rate": 3e-3, "max_eval_rows": 1}
    cli("train", *flags(settings))

    argv = "eval", tmp_path / "run", "--data", tmp_path / "data/validation.jsonl", "--base_model", model_dir
    found, dataset = (
        json.loads(cli(*argv, "--json"))["model"],
        open_dataset(str(tmp_path / "data/validation"), tmp_path),
    )
    margins = [
        sum(
            plain.log_probabilities(model, *dataset.documents(row)[0]).sum().item() * (2 * columns["chosen"] - 1)
            for row, (*_, columns) in enumerate(sides[1])
        )
        / 2
        for model in map(plain.stock_model, (tmp_path / "run", model_dir))
    ]
    assert found["pairs"]["margin"] == pytest.approx(margins[0], rel=1e-4)
    assert found["pairs_against_base"]["margin"] == pytest.approx(margins[0] - margins[1], rel=1e-4)
    assert found["pairs_against_base"]["accuracy"] == 1 and "chosen has gained more" in cli(*argv)
    assert "accuracy of preferences" in cli("report", tmp_path / "run")


def test_a_rollout_of_many_turns_counts_once(cli, tmp_path):
    make_tokenizer("qwen3").save_pretrained(model := make_model(tmp_path / "model"))
    rewards = [(0, 1, 3), (0, 0, 1), (0, "0,5", 1), (1, 1, 1), (1, 1, 2)]
    records = [
        agent_trace(task, n, turns, "Go.") | {"meta": {"Reward": x}} for n, (task, x, turns) in enumerate(rewards)
    ]
    argv = "--tokenizer", model, "--max_length", 9999, "--output_dir", tmp_path / "data", "--split_turns"
    said = cli(
        "pack", write_jsonl(tmp_path / "a.jsonl", records), *argv, "--reward_field", "meta.reward", "--group_by", "task"
    )
    found = [columns["advantage"] for *_, columns in documents(tmp_path / "data")]
    assert found == pytest.approx([0.5 / 0.5001] * 4 + [-0.5 / 0.5001] * 2 + [0] * 7) and "3 rollouts have no" in said


def test_only_the_good_rollouts(pack, tmp_path):
    found = pack([chat("a", f"{reward}", reward=reward) for reward in (0, 0.5, 1)], "--min_reward", 0.5)
    assert [(targets, columns) for _, targets, columns in found] == [("0.5<|im_end|>", {}), ("1<|im_end|>", {})]
    assert json.loads((tmp_path / "data/rejects.jsonl").read_text())["cause"] == "its reward is 0"


@pytest.mark.parametrize("logprobs", [[None, 0, -1.5, -2.5], [-1.5, -2.5], "[0, 0, -1.5, -2.5]"])
def test_a_sampler_s_log_probabilities(pack, logprobs):
    record = {"input_ids": [5, 6, 7, 8], "mask": [0, 0, 1, 1], "advantage": -2, "logprobs": logprobs}
    ((*_, columns),) = pack([record], "--advantage_field", "advantage")
    assert columns["advantage"] == -2 and np.array_equal(columns["sampler"], [-1.5, -2.5])


def test_kept_fields_are_the_same_from_a_table_and_are_not_passed_over(cli, pack, settings, tmp_path):
    (tmp_path / "a.csv").write_text("Prompt;Completion;Weight;Code\nWhen?;At six.;0,5;007\n")
    wanted = pack([chat("When?", "At six.", weight=0.5, code="007")], "--keep", "weight", "--keep", "code")
    assert wanted == pack(tmp_path / "a.csv", "--keep", "weight,code") and wanted[0][2] == {
        "weight": 0.5,
        "code": "007",
    }
    assert "would pass over" in cli("train", *flags(settings | {"tokenized_mds_train": tmp_path / "data"}), status=2)


REWARDS = "--reward_field", "reward", "--group_by", "task"


def advantages(found):
    return {targets.removesuffix("<|im_end|>"): columns["advantage"] for _, targets, columns in found}


@pytest.mark.parametrize("empty", [chat("a", ""), {"prompt": "a", "completion": ""}, {"prompt": "a", "completion": []}])
def test_an_empty_answer_is_a_legal_bad_one(pack, empty):
    found = pack([empty | {"task": 1, "reward": 0, "success": False}, chat("a", "b", task=1, reward=1)], *REWARDS)
    assert advantages(found) == pytest.approx({"": -0.707, "b": 0.707}, abs=1e-3)
    assert found[0][0] == found[1][0].replace("b<|im_end|>", "<|im_end|>")


@pytest.mark.parametrize(("worst", "flag"), [("no " * 999, "--too_long=drop"), ("<|im_start|>", "--skip_bad")])
def test_a_rollout_that_is_skipped_changes_no_advantage(pack, worst, flag):
    good = [chat("a", "good", task=1, reward=0.9), chat("a", "best", task=1, reward=1)]
    wanted = advantages(pack([chat("a", "no", task=1, reward=0), *good], *REWARDS))
    found = advantages(pack([chat("a", worst, task=1, reward=0), *good], *REWARDS, flag))
    assert found == {name: wanted[name] for name in ("good", "best")} and found["good"] > 0


def test_rewards_are_compared_only_on_one_prompt(pack):
    easy = [chat("easy", "a", task=0, reward=10), chat("easy", "b", task=0, reward=11)]
    hard = [chat("hard", "c", task=0, reward=0), chat("hard", "d", task=0, reward=0)]
    assert advantages(pack(easy + hard, *REWARDS)) == pytest.approx({"a": -0.707, "b": 0.707, "c": 0, "d": 0}, abs=1e-3)
    assert "2 different prompts" in pack([easy[0], hard[0]], *REWARDS, status=2)
    assert advantages(pack([easy[0], hard[0]], *REWARDS, "--compare_across_prompts"))["c"] < 0


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("0,500", 0.5), ("1,5", 1.5), ("1,2000", 1.2), ("1,200.5", 1200.5), ("1.200,5", 1200.5), ("1,200,000", 1.2e6),
        ("1 200", 1200), ("-1234,567", -1234.567), ("12,5 %", 0.125), ("1,200", "ambiguous"), ("-950,000", "ambiguous"),
        (1e308, "too large"),
    ],
)  # fmt: skip
def test_a_number_is_read_rightly_or_refused(pack, text, wanted):
    argv = [chat("a", "b", gain=text)], "--advantage_field", "gain"
    if isinstance(wanted, str):
        assert wanted in pack(*argv, status=2)
    else:
        assert advantages(pack(*argv)) == {"b": wanted}


def test_a_token_that_was_ruled_out_is_refused(pack):
    record = {"input_ids": [5, 6], "gain": 1, "logprobs": [-9999]}
    assert "was not sampled" in pack([record], "--advantage_field", "gain", status=2)


def test_flags_name_the_two_answers_and_the_winner(cli, pack, model_dir, tmp_path):
    (tmp_path / "a.csv").write_text(
        "Ask;Left;Right;Won\nWhen?;Never.;At six.;2\nWhy?;a;b;Tie\nHow?;At six.;Never.;left\n"
    )
    argv = "--prompt_field", "ask", "--answer_fields", "Left", "Right", "--winner_field", "won"
    assert "--winner_numbering" in pack(tmp_path / "a.csv", *argv, status=2)
    found = pack(tmp_path / "a.csv", *argv, "--winner_numbering", "1,2")
    assert {(targets, columns["chosen"]) for _, targets, columns in found} == {
        ("At six.<|im_end|>", True),
        ("Never.<|im_end|>", False),
    }
    assert len(found) == 4 and "neither answer won" in (tmp_path / "data/rejects.jsonl").read_text()
    records = [{"prompt": question, "good": "yes", "bad": "no"} for question in ("When is it?", "Why is that?")]
    pack(records, "--chosen_field", "good", "--rejected_field", "bad", "--validation_fraction", 0.5)
    argv = "--data", tmp_path / "data/validation.jsonl", "--output_dir", tmp_path / "eval", "--json"
    assert "margin" in json.loads(cli("eval", model_dir, *argv))["model"]["pairs"]


def test_pairs_are_made_of_the_best_and_the_worst_reply(pack, tmp_path):
    rewards = {"When?": {"fair": 0.5, "": 0, "best": 1}, "Why?": {"same": 1, "alike": 1}, "How?": {"no": 2, "yes": 3}}
    records = [
        {"prompt": prompt, "completion": reply, "reward": reward, "task": 0}
        for prompt, replies in rewards.items()
        for reply, reward in replies.items()
    ]
    found = pack(records, *REWARDS, "--make_pairs")
    sides = [(targets.removesuffix("<|im_end|>"), columns["chosen"]) for _, targets, columns in found]
    assert sides == [("best", True), ("", False), ("yes", True), ("no", False)]
    assert len((tmp_path / "data/rejects.jsonl").read_text().splitlines()) == 3


@pytest.mark.parametrize("more", [[], ["--group_by", "pair"]])
def test_a_book_with_nearly_all_the_claims_stays_on_one_side(cli, model_dir, tmp_path, more):
    records = book_chats(1, 92) + book_chats(2, 8)[8:]
    argv = (
        "--tokenizer",
        model_dir,
        "--max_length",
        999,
        "--output_dir",
        tmp_path / "data",
        "--validation_fraction",
        0.1,
    )
    assert "both sides" not in cli("pack", write_jsonl(tmp_path / "a.jsonl", records), *argv, *more)
    books = [{text[:200] for text, *_ in documents(tmp_path / name)} for name in ("data", "data/validation")]
    assert all(books) and not books[0] & books[1]


def test_a_folder_is_read_whole_or_refused(pack, tmp_path):
    (tmp_path / "in").mkdir()
    first = write_jsonl(tmp_path / "in/a.jsonl", [chat("a", "b")])
    (tmp_path / "in/b.jsonl.xz").write_bytes(lzma.compress(first.read_bytes()))
    (tmp_path / "in/c.jsonl.bz2").write_bytes(bz2.compress(first.read_bytes()))
    assert len(pack(tmp_path / "in")) == 3
    (tmp_path / "in/d.jsonl.lz4").write_bytes(b"more")
    assert "d.jsonl.lz4, which may be data" in pack(tmp_path / "in", status=2)
