"""`finetune eval`, against the stock model."""

import json

import numpy as np
import plain
import pytest
import torch
from families import make_family
from ranks import Ranks, _command, train
from tiny import TEMPLATES, book_chats, chat, make_model, make_tokenizer, write_jsonl

from finetune.cli import main
from finetune.data.records.fields import Fields
from finetune.data.records.record import Record
from finetune.data.records.tokens import ChatEncoder
from finetune.engine.decoding.prefix_cache import PrefixCache
from finetune.engine.decoding.sampler import Request, Sampler, Sampling
from finetune.evaluation.answers import TAGGED, AnswerKey, answer_in
from finetune.evaluation.describe import describe
from finetune.evaluation.outcomes import wilson
from finetune.evaluation.questions import read_questions
from finetune.evaluation.score import check_fields, summarize
from finetune.support.files import read_lines

pytestmark = pytest.mark.core


def questions(records):
    return read_questions(
        [Record(str(n), record, 0) for n, record in enumerate(records)], ChatEncoder(make_tokenizer()), Fields()
    )


def scored(asked, predictions):
    lines = list(map(AnswerKey(TAGGED).judge, asked, predictions))
    return summarize(lines, "pair"), lines


@pytest.mark.parity
def test_a_book_is_read_once_with_the_same_outputs(model_dir, monkeypatch):
    monkeypatch.setattr("finetune.engine.decoding.prefix_cache._TOKENS_READ_AT_ONCE", 7)
    records = book_chats(2, 4)
    records.append({"messages": records[-1]["messages"] + chat("and?", "yes")["messages"]})
    model, asked = plain.stock_model(model_dir), questions(records)
    cache = PrefixCache(plain.stock_model(model_dir).to("cuda" if torch.cuda.is_available() else "cpu"))
    for question in asked:
        prompt = torch.tensor(question.prompt, dtype=torch.long)[None]
        for example in question.examples:
            wanted = plain.row_loss(model, [(example.ids, example.mask)])[0].item()
            assert cache.losses(example).sum() == pytest.approx(wanted, rel=1e-5)
        alone = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=6,
            do_sample=False,
            eos_token_id=-1,
            pad_token_id=1,
        )
        assert Sampler(cache, Sampling(6)).all_replies([Request(question.prompt)])[0].ids == alone[0, -6:].tolist()
    assert cache.tokens_read < 0.5 * sum(len(question.prompt) for question in asked)


def test_scoring():
    asked = questions(book_chats(1, 6))
    replies = [
        "<answer> false</answer>",
        "<answer>FALSE</answer> no, <answer>TRUE</answer>",
        "<answer>FALSE</answer>",
        "TRUE",
        "<answer>TRUE</answer>",
        "<ans",
    ]
    predictions = [
        {"index": n, "reply": reply, "cut_off": n == 5, "loss_sum": n, "target_tokens": 5}
        for n, reply in enumerate(replies)
    ]
    found, lines = scored(asked, predictions)
    assert [line["correct"] for line in lines] == [True, True, True, False, False, False]
    assert [found[key] for key in ("accuracy", "example_accuracy", "unparsable", "cut_off", "loss")] == [
        1 / 3,
        0.5,
        2,
        1,
        0.5,
    ]
    assert wilson(81, 263) == pytest.approx([0.2553, 0.3662], abs=1e-4)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_dir):
    folder = tmp_path_factory.mktemp("eval")
    packing = [
        "pack",
        write_jsonl(folder / "a.jsonl", book_chats(6)),
        "--tokenizer",
        model_dir,
        "--max_length",
        400,
        "--output_dir",
        folder / "data",
    ]
    assert main([*map(str, packing), "--validation_fraction", "0.3"]) == 0
    data = {"tokenized_mds_train": folder / "data", "tokenized_mds_validation": folder / "data/validation"}
    train(
        data
        | {
            "model_name_or_path": model_dir,
            "output_dir": folder / "run",
            "global_batch_size": 4,
            "max_steps": 150,
            "learning_rate": 1e-2,
        }
    )
    return folder / "run", ["--data", folder / "data/validation.jsonl", "--max_new_tokens", 40, "--dtype", "float32"]


def test_a_run_its_checkpoint_and_its_base(cli, trained, model_dir):
    run, argv = trained
    found = json.loads(cli("eval", run, *argv, "--base_model", model_dir, "--group_by", "pair", "--json"))
    assert found["model"]["loss"] == pytest.approx(read_lines(run / "metrics.jsonl")[-1]["eval_loss"], rel=1e-4)
    assert (
        found["model"]["groups"],
        found["model"]["unparsable"],
        found["model"]["cut_off"],
        found["base_model"]["unparsable"],
    ) == (4, 0, 0, 8)
    cli("eval", run / "checkpoint-150", *argv)
    assert read_lines(run / "eval/checkpoint-150-validation/predictions.jsonl") == read_lines(
        run / "eval/validation/predictions.jsonl"
    )
    assert "no field 'book'" in cli("eval", run, *argv, "--group_by", "book", status=2)
    assert "does not match" in cli("eval", run, *argv, "--answer_pattern", "maybe", status=2)


def test_an_interrupted_evaluation_carries_on_over_two_ranks(cli, trained, tmp_path):
    run, argv = trained
    argv = [str(word) for word in ("eval", run, *argv, "--output_dir", tmp_path)]
    cli(*argv)
    wanted, (part,) = read_lines(tmp_path / "predictions.jsonl"), tmp_path.glob("parts/*")
    lines = part.read_text().splitlines(keepends=True)
    part.write_text("".join(lines[:3]) + lines[3][:20])
    Ranks(2, _command, argv).wait()
    assert sorted(len(read_lines(path)) for path in tmp_path.glob("parts/*")) in ([1, 7], [4, 4])
    found = read_lines(tmp_path / "predictions.jsonl")
    assert [line["reply"] for line in found] == [line["reply"] for line in wanted]
    assert [line["loss_sum"] for line in found] == pytest.approx([line["loss_sum"] for line in wanted], rel=1e-4)


def test_dropout_is_no_reason_to_refuse(cli, trained, model_dir, tmp_path):
    losses = [
        json.loads(cli("eval", model, *trained[1], "--limit", 2, "--output_dir", tmp_path / name, "--json"))["model"][
            "loss"
        ]
        for name, model in (("a", model_dir), ("b", make_model(tmp_path / "dropping", attention_dropout=0.5)))
    ]
    assert losses[0] == losses[1]


def test_decoding_needs_neither_a_plan_nor_a_matrix_of_scores(model_dir, monkeypatch):
    """On a GPU, cuDNN builds a plan per length, and only the math kernel takes grouped heads in fp32."""
    real, lengths = torch.nn.functional.scaled_dot_product_attention, []

    def checked(query, key, value, mask=None, **options):
        assert not torch.backends.cuda.cudnn_sdp_enabled() and not torch.backends.cuda.math_sdp_enabled()
        assert query.shape[1] == key.shape[1] and (mask is None or query.shape[2] <= 512)
        lengths.append(key.shape[2])
        return real(query, key, value, mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", checked)
    cache, book = PrefixCache(plain.stock_model(model_dir)), np.arange(2000, dtype=np.int32) % 300
    for claim in (book[:700], book[9:700]):
        Sampler(cache, Sampling(3)).all_replies([Request(np.r_[book, claim])])
    assert max(lengths) == 2700


def test_a_trace_may_end_in_a_call_and_be_grouped_by_a_nested_field():
    call = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [{"name": "tide", "arguments": {"at": 6}}]}
    record = {"messages": [{"role": "user", "content": "When?"}, call], "meta": {"Task": 7}}
    encoder = ChatEncoder(make_tokenizer(), (TEMPLATES / "qwen3.jinja").read_text())
    (question,) = read_questions([Record("1", record, 0)], encoder, Fields())
    check_fields([question], "meta.task", [])
    assert question.fields == {"meta.task": 7}
    assert answer_in(question.reference, None) == '<call>{"name": "tide", "arguments": {"at": 6}}</call>'


def test_two_answers_that_never_repeat_are_no_choice():
    asked = questions([chat("Who?", "The miller"), chat("Where?", "In the well")])
    predictions = [{"index": n, "reply": "miller", "cut_off": False, "loss_sum": 1, "target_tokens": 1} for n in (0, 1)]
    found = summarize(list(map(AnswerKey(None).judge, asked, predictions)), None)
    assert found["chance"] is None
    assert found["f1"]["value"] == 0.5


def test_a_model_that_always_says_true():
    predictions = [
        {"index": n, "reply": "<answer>TRUE</answer>", "cut_off": False, "loss_sum": 1, "target_tokens": 1}
        for n in range(8)
    ]
    found, lines = scored(questions(book_chats(2, 4)), predictions)
    assert lines[0]["prompt_end"].endswith("claim 0<|im_end|>\n<|im_start|>assistant\n")
    assert lines[0]["reference"] == "<answer>FALSE</answer>"
    about = {"data": "d", "group_by": "pair", "answer_pattern": TAGGED, "model": found | {"weights": "w"}}
    text = " ".join(describe(about).split())
    for figure in (
        "per pair 0.0% of 4 (0.0% to 49.0%)", "per example 50.0% of 8 (21.5% to 78.5%)", "'false' 0.0% of 4",
        "'true' 100.0% of 4", "8 x 'true'", "Chance is 25.0% per pair and 50.0% per example",
    ):  # fmt: skip
        assert figure in text


def test_eval_of_an_untested_family_equals_the_stock_model(cli, tmp_path):
    model, records = make_family(tmp_path / "model", "cohere"), book_chats(1, 3)
    cli("eval", model, "--data", write_jsonl(tmp_path / "a.jsonl", records), "--output_dir", tmp_path / "eval")
    stock, asked = plain.stock_model(model), questions(records)
    wanted = torch.cat([plain.log_probabilities(stock, e.ids, e.mask) for q in asked for e in q.examples]).mean()
    summary = json.loads((tmp_path / "eval/summary.json").read_text())
    assert summary["model"]["loss"] == pytest.approx(-wanted.item(), rel=1e-5)


@pytest.mark.parametrize(("kind", "cause"), [("phi", "its head has a bias"), ("mamba", "Mamba layers")])
def test_eval_refuses_an_untested_family_whose_losses_would_be_wrong(cli, tmp_path, kind, cause):
    model, data = make_family(tmp_path / "model", kind), write_jsonl(tmp_path / "a.jsonl", book_chats(1, 2))
    message = cli("eval", model, "--data", data, "--output_dir", tmp_path / "eval", status=2)
    assert "is refused" in message and cause in message
    assert not (tmp_path / "eval/summary.json").exists()
