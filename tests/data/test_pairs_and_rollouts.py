"""Packing what has a rating: pairs, rollouts with rewards, and fields that a user keeps."""

import json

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
