"""`finetune train --data`: one command from a user's files to a model, and `chat` and `eval` on what it leaves."""

import csv
import io
import json
import math
import shutil

import numpy as np
import pytest
import torch
import yaml
from planning import assert_planned_as_trained
from ranks import train
from tiny import assert_same_run, chat, flags, metadata_of, metrics_of, write_jsonl

from finetune import Trainer, load_recipe
from finetune.config.recipe import describe_choices
from finetune.data.records.tokens import ChatEncoder
from finetune.engine.decoding.sampler import Sampling
from finetune.evaluation.answers import token_f1
from finetune.evaluation.chat import Chat
from finetune.models.opening import open_model
from finetune.run.resolve import resolve
from finetune.support.console import printable
from finetune.support.errors import UserError
from finetune.support.files import read_lines

WORDS = ["the", "book", "says", "that", "it", "is", "true", "false"]


def text_of(seed, words):
    return " ".join(np.random.default_rng(seed).choice(WORDS, words))


def short_chats(count):
    return [chat(f"{number} {text_of(number, 9)}", text_of(1000 + number, 3)) for number in range(count)]


def write_stories(folder, stories=6, questions=8):
    (folder / "stories").mkdir()
    with (folder / "questions.csv").open("w") as file:
        table = csv.writer(file)
        table.writerow(["document", "question", "answer"])
        for story in range(stories):
            (folder / "stories" / f"{story}.txt").write_text(text_of(story, 80))
            table.writerows([f"{story}.txt", f"is it {n}?", text_of(story * 50 + n, 3)] for n in range(questions))
    return {"data": str(folder / "questions.csv"), "documents": str(folder / "stories")}


@pytest.fixture
def own(model_dir, tmp_path):
    return {
        "model": str(model_dir),
        "data": str(write_jsonl(tmp_path / "chats.jsonl", short_chats(60))),
        "output_dir": str(tmp_path / "run"),
        "cache_dir": str(tmp_path / "cache"),
        "dataloader_num_workers": 0,
    }


def resolved(settings, ranks=1):
    return resolve(load_recipe(**settings), ranks, ranks)


def test_one_command_trains_validates_and_resumes_without_its_cache(cli, own, tmp_path):
    output = train(own).output()
    lines = metrics_of(own["output_dir"])
    assert [line["step"] for line in lines if "eval_loss" in line] == [0, 7, 14, 21, 26]
    assert "52 examples per epoch" in output and "global_batch_size 2: a larger one would give under 20" in output
    assert f"went from {lines[0]['eval_loss']:.4f} before training to {lines[-1]['eval_loss']:.4f}" in output
    assert f"finetune chat {own['output_dir']}" in output and " row" not in output
    metadata = metadata_of(own["output_dir"])
    assert [each["name"] for each in metadata["inputs"]] == [own["data"]]
    assert metadata["started_from"]["model"] == own["model"] and metadata["packages"]["peft"]

    shutil.rmtree(own["cache_dir"])
    summary = json.loads(cli("eval", own["output_dir"], "--max_new_tokens", 3, "--json"))
    assert summary["base_model"]["loss"] == pytest.approx(lines[0]["eval_loss"], rel=1e-4)
    assert summary["model"]["loss"] == pytest.approx(lines[-1]["eval_loss"], rel=1e-4)
    shown = cli("eval", own["output_dir"], "--max_new_tokens", 3)
    table = [line for line in shown.splitlines() if str(tmp_path.parent) not in line]
    assert "token F1" in shown and max(map(len, table)) <= 100
    assert f"{summary['base_model']['loss']:.4f}" in cli("report", own["output_dir"])

    # The stored recipe repeats the run, also on other ranks, of which one packs.
    again = yaml.safe_load((tmp_path / "run" / "recipe.yaml").read_text())
    assert again["learning_rate"] == 1e-5
    train({"recipe": str(tmp_path / "run" / "recipe.yaml"), "output_dir": str(tmp_path / "again")}, ranks=2)
    assert_same_run(tmp_path / "again", tmp_path / "run", tolerance=1e-4)
    assert len(list((tmp_path / "cache" / "packed").glob("*/manifest.json"))) == 1
    assert "already finished" in train(own).output()

    write_jsonl(own["data"], short_chats(61))
    assert "chats.jsonl is changed, new or gone" in cli("train", *flags(own), status=2)


def test_a_table_of_questions_trains_an_adapter_that_chats_and_goes_on(cli, own, tmp_path, monkeypatch):
    own |= write_stories(tmp_path) | {"lora_r": 2, "bf16": True, "global_batch_size": 8}
    output = train(own).output()
    assert "prefix_group_size 8" in output and "learning_rate 0.0001" in output and "only 5 steps" in output
    steps = [line for line in read_lines(tmp_path / "run" / "metrics.jsonl") if "loss" in line]
    assert all(line["tokens"] > 2 * line["computed_tokens"] for line in steps)
    held_out = read_lines(tmp_path / "run" / "held_out" / "validation.jsonl")
    assert len(held_out) == 8 and len({record["document"] for record in held_out}) == 1
    assert len(metadata_of(own["output_dir"])["inputs"]) == 7

    monkeypatch.setattr("sys.stdin", io.StringIO("is it 0?\n\nis it 1?\n"))
    story = tmp_path / "stories" / held_out[0]["document"]
    replies = cli("chat", own["output_dir"], "--document", story, "--max_new_tokens", 4, "--no_history")
    cli("eval", own["output_dir"], "--max_new_tokens", 4, "--limit", 2, "--output_dir", tmp_path / "eval")
    for line in read_lines(tmp_path / "eval" / "predictions.jsonl"):
        assert f"{printable(line['reply'])}\n" in replies

    for start in (
        {"model": own["output_dir"]},
        {"model": None, "lora_r": None, "init_from_adapter": own["output_dir"]},
    ):
        second = Trainer(load_recipe(**own | start | {"output_dir": str(tmp_path / "second")}))
        assert second.evaluate()["eval_loss"] == pytest.approx(metrics_of(own["output_dir"])[-1]["eval_loss"], rel=1e-3)

    story.write_text("the book is another")
    assert f"{story} is changed" in cli("train", *flags(own), status=2)


def test_a_chat_keeps_its_history_streams_and_reads_its_document_once(model_dir):
    model = open_model(model_dir)
    encoder = ChatEncoder(model.tokenizer, last_turn_only=True, special_tokens="text")
    document = text_of(0, 150)
    talk = Chat(model, encoder, Sampling(6), torch.device("cpu"), torch.float32, document=document)
    stock = model.load(torch.device("cpu"), torch.float32)
    messages = []
    for question in ("is it true?", "is it false?"):
        pieces = []
        reply = talk.ask(question, pieces.append)
        messages.append({"role": "user", "content": question if messages else f"{document}\n\n{question}"})
        text = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        ids = model.tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
        assert stock.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :].tolist() == reply.ids
        assert len(pieces) > 1 and "".join(pieces) == reply.text(encoder.backend)
        messages.append({"role": "assistant", "content": "".join(pieces)})
    assert talk.sampler.cache.tokens_read < 1.3 * ids.shape[1]


def test_what_the_user_sets_is_never_chosen(own):
    given = {"learning_rate": 5e-5, "global_batch_size": 5, "warmup_steps": 2, "validation_fraction": 0}
    run = resolved(own | given)
    assert not describe_choices(run.recipe) and not run.validation
    assert (run.recipe.learning_rate, run.schedule.steps, run.schedule.warmup) == (5e-5, 12, 2)


def test_a_prefix_group_holds_at_most_16_examples(own, tmp_path):
    assert resolved(own | write_stories(tmp_path) | {"global_batch_size": 32}).recipe.prefix_group_size == 16


def test_a_run_keeps_what_it_began_with_where_the_rules_would_choose_otherwise(cli, own):
    cli("train", *flags(own | {"max_steps": 1, "learning_rate": 3e-4, "global_batch_size": 3}))
    recipe = resolved(own | {"max_steps": 1}).recipe
    assert (recipe.learning_rate, recipe.global_batch_size) == (3e-4, 3)


def test_the_cache_tells_the_options_of_packing_apart(own):
    two_answers = [{"messages": first["messages"] + chat("sure?", "yes")["messages"]} for first in short_chats(8)]
    write_jsonl(own["data"], two_answers)
    every, last = (resolved(own | {"last_turn_only": only}).train[0].targets.sum() for only in (False, True))
    assert every > last


def test_pairs_imply_dpo_and_a_batch_counts_them(own):
    pairs = [{"prompt": f"{n} {text_of(n, 9)}", "chosen": "it is true", "rejected": "it is false"} for n in range(48)]
    write_jsonl(own["data"], pairs)
    trainer = Trainer(load_recipe(**own))
    assert (trainer.recipe.objective, trainer.recipe.learning_rate) == ("dpo", 1e-6)
    assert (len(trainer._run.train[0].shards), trainer.recipe.global_batch_size, trainer._run.schedule.steps) == (
        41,
        2,
        21,
    )
    assert trainer.evaluate()["eval_loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_the_plan_is_of_the_run_that_trains(own):
    settings = own | {"bf16": False, "fsdp": ""}
    assert_planned_as_trained(Trainer(load_recipe(**settings)), **settings)


@pytest.mark.parametrize(("count", "held_out"), [(3, 0), (20, 3), (60, 8), (400, 20)])
def test_the_held_out_share_suits_the_size_of_the_data(own, count, held_out):
    write_jsonl(own["data"], short_chats(count))
    run = resolved(own)
    assert sum(len(each.shards) for each in run.validation) == held_out
    assert len(run.train[0].shards) == count - held_out


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokenized_mds_train": "shards"}, "two ways to give the training data"),
        ({"validation_fraction": "much"}, "validation_fraction: 'much' is not a number"),
        ({"validation_fraction": 0, "eval_steps": 2}, "nothing is held out"),
        ({"max_length": 5}, "longer than --max_length 5"),
        ({"documents": "nowhere"}, "there is none at nowhere"),
        ({"data": None, "tokenized_mds_train": "shards", "skip_bad": True}, "belongs to `finetune pack`"),
    ],
)
def test_mistakes_are_named(own, changes, message):
    with pytest.raises(UserError, match=message):
        resolved(own | changes)


def test_the_plan_chooses_a_layout_that_fits_or_names_an_adapter(cli, own, tmp_path):
    large = tmp_path / "large"
    shutil.copytree(own["model"], large)
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
    config = json.loads((large / "config.json").read_text()) | sizes | {"num_key_value_heads": 8, "head_dim": 128}
    (large / "config.json").write_text(json.dumps(config))
    words = flags(own | {"model": str(large)})
    plan = json.loads(cli("plan", *words, "--json"))
    assert plan["fits"] and "sharded over 8" in plan["layout"]
    assert any(choice.startswith("bf16 true") for choice in plan["chosen"])
    small_card = json.loads(cli("plan", *words, "--gpus", 1, "--gpu", "L4", "--fsdp", "no_shard", "--json"))
    assert not small_card["fits"] and any("--lora_r 16" in text for text in small_card["suggestions"])


def test_a_run_on_shards_says_that_its_held_out_data_is_unused(cli, own, tmp_path):
    shards = tmp_path / "shards"
    packing = "--tokenizer", own["model"], "--max_length", 4096, "--validation_fraction", 0.1
    cli("pack", own["data"], *packing, "--output_dir", shards)
    plan = cli("plan", "--model", own["model"], "--tokenized_mds_train", shards, "--gpus", 1)
    assert f"--tokenized_mds_validation {shards / 'validation'}" in plan and "This run has only 1 step" in plan


def test_the_help_fits_a_screen(cli):
    lines = cli("train", "--help").splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    every_flag = cli("train", "--help_all")
    assert all(word.strip(",") in every_flag for line in lines[2:-1] for word in line.split() if word.startswith("--"))


@pytest.mark.parametrize(
    ("answer", "expected", "f1"),
    [("The sun!", "sun", 1), ("a red, red rose", "red wine", 0.4), ("moon", "the sun", 0), ("the", "a", 1)],
)
def test_token_f1_is_that_of_squad(answer, expected, f1):
    assert token_f1(answer, expected) == pytest.approx(f1)


def test_an_export_names_no_local_path(cli, own, tmp_path):
    cli("train", *flags(own | {"max_steps": 1}))
    cli("export", own["output_dir"], "--output_dir", tmp_path / "shared")
    assert '"chats.jsonl"' in (tmp_path / "shared" / "README.md").read_text()
    for path in (tmp_path / "shared").iterdir():
        assert str(tmp_path.parent).encode() not in path.read_bytes(), path.name
