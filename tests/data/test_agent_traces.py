"""From a file of agent traces to steps that share them."""

import json
import re
import shutil

import pytest
from ranks import ROOT, train
from tiny import TEMPLATES, agent_trace, book_chats, chat, flags, make_tokenizer, metadata_of, metrics_of, write_jsonl

from finetune import load_recipe
from finetune.data.records.conversations import to_conversation
from finetune.data.records.fields import Fields
from finetune.data.records.template import Template
from finetune.data.records.tokens import ChatEncoder
from finetune.run.resolve import resolve


@pytest.fixture
def pack(cli, model_dir, tmp_path):
    def run(records, *argv, status=0):
        options = "--tokenizer", model_dir, "--chat_template", TEMPLATES / "qwen3.jinja", "--split_turns", "--overwrite"
        source = write_jsonl(tmp_path / "traces.jsonl", records)
        return cli(
            "pack", source, *options, "--max_length", 2000, "--output_dir", tmp_path / "data", *argv, status=status
        )

    return run


def counts(folder):
    return json.loads((folder / "manifest.json").read_text())["counts"]


def test_a_common_system_prompt_makes_no_group(pack, tmp_path):
    pack([agent_trace(task) for task in range(6)])
    assert counts(tmp_path / "data")["prefix_groups"] == 6
    output = pack([agent_trace(task, turns=0) for task in range(40)], "--validation_fraction", 0.25)
    assert counts(tmp_path / "data/validation")["documents"] == 10 and "on both sides" in output


def test_a_named_group_never_parts_a_book(pack, tmp_path):
    pack(book_chats(4, 8), "--validation_fraction", 0.25, "--group_by", "pair")
    held = [json.loads(line)["pair"][0] for line in (tmp_path / "data/validation.jsonl").read_text().splitlines()]
    assert len(held) == 8 and len(set(held)) == 1


@pytest.mark.parametrize("named", [False, True])
def test_the_rollouts_of_a_task_stay_on_one_side(pack, tmp_path, named):
    records = [agent_trace(task, rollout) for rollout in range(3) for task in range(4)]
    for number, record in enumerate(records if named else []):  # now only the name tells
        record["messages"][1]["content"] = f"Request {number}"
    pack(records, "--validation_fraction", 0.25, *(["--group_by", "Task"] if named else []))
    held = [json.loads(line)["task"] for line in (tmp_path / "data/validation.jsonl").read_text().splitlines()]
    assert len(held) == 3 and len(set(held)) == 1
    assert "no 'job' for --group_by. Its fields: task, messages" in pack(records, "--group_by", "job", status=2)


@pytest.mark.parametrize(
    ("argv", "group_size", "name"), [([], 2, r"page.: .(\d+\.\d+)"), (["--group_by", "task"], 1, r"number (\d+)")]
)
def test_packing_does_not_part_a_trace(pack, settings, tmp_path, argv, group_size, name):
    pack([agent_trace(task, rollout, turns=1 + task) for task in range(5) for rollout in range(2)], *argv)
    changes = {"tokenized_mds_train": tmp_path / "data", "prefix_group_size": group_size, "global_batch_size": 3}
    job, tokenizer = resolve(load_recipe(**settings | changes), 1, 1), make_tokenizer()
    steps = [
        {
            re.search(name, tokenizer.decode(ids))[1]
            for _, row in job.order.rows(step)
            for ids, _ in job.train[0].documents(row)
        }
        for step in range(job.order.steps_per_epoch)
    ]
    assert sum(map(len, steps)) == len(set().union(*steps)) == (5 if argv else 10) and len(steps) > 3
    assert re.fullmatch(r"whole conversations or named groups, in \d+ to \d+ rows", job.step_holds)


def test_every_command_gives_the_same_figure(pack, cli, settings, tmp_path):
    packed = pack([agent_trace(task, rollout) for task in range(3) for rollout in range(2)])
    settings |= {"tokenized_mds_train": tmp_path / "data", "prefix_group_size": 8, "global_batch_size": 8}
    inspected, planned, banner = (
        cli("inspect", tmp_path / "data"),
        cli("plan", *flags(settings), "--gpus", 1),
        train(settings).output(),
    )
    lines = metrics_of(tmp_path / "run", None)
    saving = sum(line["tokens"] for line in lines) / sum(line["computed_tokens"] for line in lines)
    assert saving > 3 and f" 8: {saving:.2f}x" in packed and f" 8: {saving:.2f}x" in inspected
    assert f"computed: {saving:.2f}x fewer" in planned and f"{saving:.2f}x fewer tokens" in banner
    assert f"{lines[0]['tokens']:,} tokens, of which {lines[0]['computed_tokens']:,} are computed" in inspected
    assert re.search(r"\* \d+ tokens, shared by \d+ documents\n +\|-\* \d+ tokens", inspected)


def test_a_run_begun_under_the_first_rule_for_groups_resumes_under_it(tmp_path, monkeypatch):
    """Its examples share a system prompt, which made them one group then, and does not now."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/release/v1-grouped", tmp_path / "v1"))
    shutil.copytree(ROOT / "tests/release/v1/model", "model")
    train({"recipe": "run/recipe.yaml"})
    unbroken = json.loads((tmp_path / "v1/unbroken.json").read_text())
    assert metadata_of("run")["resumed_from_step"] == 2
    assert [line["loss"] for line in metrics_of("run")] == pytest.approx(unbroken, rel=1e-4)
    train({"recipe": "run/recipe.yaml", "output_dir": "new"})
    assert [line["loss"] for line in metrics_of("new")] != pytest.approx(unbroken, rel=1e-3)


@pytest.mark.parametrize("with_calls", [False, True])
def test_the_work_of_packing_is_linear_in_the_turns(monkeypatch, with_calls):
    rendered, real = [], Template.render
    monkeypatch.setattr(
        Template,
        "render",
        lambda self, messages, *a, **k: (rendered.append(len(messages)), real(self, messages, *a, **k))[1],
    )
    encoder, work = ChatEncoder(make_tokenizer("llama3")), []
    for turns in (50, 500):
        rendered.clear()
        messages = [m for turn in range(turns) for m in chat(f"q{turn}", f"a{turn}")["messages"]]
        if with_calls:
            messages = [
                {k: v for k, v in m.items() if k != "reasoning_content"}
                for m in agent_trace(0, turns=turns)["messages"]
            ]
        encoder.encode(to_conversation(messages, Fields()))
        work.append(sum(rendered))
    assert work[1] < 10.5 * work[0]
