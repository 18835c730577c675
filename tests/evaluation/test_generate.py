"""Sampling: from the command, from the Learner, and in a run."""

import json
import re
import shutil

import numpy as np
import plain
import pytest
import torch
from families import WINDOW, make_family
from parity import assert_decodes_as
from ranks import Ranks, _command, train
from safetensors.torch import load_file, save_file
from tiny import TEMPLATES, book_chats, chat, make_tokenizer, write_jsonl

from finetune import Learner
from finetune.data.records.prompts import Prompt
from finetune.data.shards.mixture import open_dataset
from finetune.engine.decoding import batch
from finetune.engine.decoding.prefix_cache import PrefixCache
from finetune.engine.decoding.sampler import Request, Sampler, Sampling, _choose
from finetune.evaluation.generation import Generation
from finetune.evaluation.journal import Journal
from finetune.sampling.episodes import Episode
from finetune.support.files import read_lines


def assert_true_logprobs(stock, lines):
    for line in lines:
        ids, mask = np.array(line["input_ids"]), np.array(line["mask"], bool)
        wanted = plain.log_probabilities(stock, ids, mask).tolist()
        assert np.array(line["logprobs"])[mask].tolist() == pytest.approx(wanted, abs=1e-4)


def test_a_windowed_layer_holds_its_window_and_a_margin_however_long_the_book(tmp_path):
    stock = plain.stock_model(make_family(tmp_path, "gemma3_text"))
    cache = PrefixCache(stock)
    random = np.random.default_rng(0)
    book = random.integers(10, 300, 2500, np.int32)

    def with_claims(*lengths):
        return [np.r_[book, random.integers(10, 300, length, np.int32)] for length in lengths]

    assert_decodes_as(stock, cache, with_claims(3, 90, 20))
    assert cache.tokens_read < 2700
    windowed, full, _ = (
        layer.keys.untyped_storage().nbytes() // layer.keys[:, :, 0].nbytes for layer in cache.cache.layers
    )
    assert windowed <= WINDOW + 2 * 512 < len(book) < full

    cache = PrefixCache(stock)
    assert_decodes_as(stock, cache, with_claims(1100, 1100, 5, 1100))
    assert cache.tokens_read <= 2 * len(book) + 3 * 1100 + 5, (
        "claims longer than the margin read the book at most twice"
    )
    assert_decodes_as(stock, cache, [book[:700], book[:1500]])


def test_the_opening_goes_through_a_kernel_in_stretches(tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "_SHORTEST_STRETCH", 37)
    for kind in ("gpt_oss", "deepseek_v3"):
        stock = plain.stock_model(make_family(tmp_path / kind, kind))
        book = np.arange(200, dtype=np.int32)
        assert_decodes_as(stock, PrefixCache(stock), [np.r_[book, [7 + n] * n].astype(np.int32) for n in range(4)])


@pytest.mark.parametrize("window", [None, 150])
def test_decoding_keeps_scores_in_fp32(window):
    """Keys with a large common bias, as Qwen2 has, give large scores of which only the small differences count."""
    torch.manual_seed(0)
    keys = (torch.randn(2, 1, 230, 16) + 40).bfloat16()
    values = torch.randn(2, 1, 230, 16).bfloat16()
    for tensor in (keys, values):
        tensor[1, :, :200] = tensor[0, :, :200]
    query = torch.randn(2, 4, 1, 16).bfloat16()
    rows = [batch.Keys(keys[n : n + 1], values[n : n + 1], window) for n in range(2)]
    tails = [batch.Tail(20, {"layer": row[200:220]}, {}) for row in rows]
    decoded = batch.Batch(200, {"layer": rows[0][:200]}, tails, None)
    decoded.steps = 10
    found = decoded.attend("layer", query, keys[:, :, 220:], values[:, :, 220:])
    seen = slice(-(window or 230), None)
    wanted = (query.double() @ keys[:, :, seen].double().mT / 4).softmax(-1) @ values[:, :, seen].double()
    assert (found - wanted.transpose(1, 2)).norm() / wanted.norm() < 0.01


def test_a_book_is_read_once_and_replies_outgrow_a_window(tmp_path):
    model, book = make_family(tmp_path, "gpt_oss"), np.arange(600, dtype=np.int32) % 300
    cache, prompts = PrefixCache(plain.stock_model(model)), [np.r_[book, [7 + n] * n] for n in range(1, 4)]
    requests = [Request(ids, seed=(n, sample)) for n, ids in enumerate(prompts) for sample in range(3)]
    replies = Sampler(cache, Sampling(45, 1.3)).all_replies(requests)
    assert cache.tokens_read == 606 and len({tuple(reply.ids) for reply in replies}) == 9
    episodes = [Episode(Prompt(None, request.prompt)) for request in requests]
    backend = make_tokenizer().backend_tokenizer
    lines = [each.with_reply(reply, backend).as_tokens() for each, reply in zip(episodes, replies, strict=True)]
    assert_true_logprobs(plain.stock_model(model), lines)
    assert Sampler(cache, Sampling(45, 1.3)).all_replies(requests[4:5])[0].ids == replies[4].ids


@pytest.mark.parametrize(
    ("sampling", "wanted"),
    [
        (Sampling(1, 1.0), [0.1, 0.4, 0.3, 0.2]),
        (Sampling(1, 0.5), [1 / 30, 16 / 30, 9 / 30, 4 / 30]),
        (Sampling(1, 1.0, 0.5), [0, 4 / 7, 3 / 7, 0]),
        (Sampling(1, 1.0, vocabulary=2), [0.2, 0.8, 0, 0]),
    ],
)
def test_tokens_are_drawn_by_their_probabilities(sampling, wanted):
    logits = torch.tensor([0.1, 0.4, 0.3, 0.2]).log().expand(1000, -1)
    counts = _choose(logits, (np.arange(1000) / 1000).tolist(), sampling).bincount(minlength=4)
    assert (counts / 1000).tolist() == pytest.approx(wanted, abs=2e-3)


def test_every_form_of_prompt(generate):
    question, call = chat("why?", "so")["messages"][:1], {"name": "tide", "arguments": {"at": 6}}
    same = [
        {"messages": question}, question, {"prompt": "why?"}, {"Question": "why?", "Answer": ""}, {"prompt": question},
        {"prompt": "why?", "solution": "by steps", "label": 0}, chat("why?", "so") | {"reward": 0},
        {"prompt": "why?", "chosen": "so", "rejected": "no"},
    ]  # fmt: skip
    trace = [*question, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "high"}]
    others = [{"messages": trace}, {"text": "the book says"}, {"input_ids": [5, 6, 7, 8], "mask": [0, 0, 1, 1]}]
    lines = generate([*same, *others], "--temperature", 0, "--chat_template", TEMPLATES / "qwen3.jinja")
    assert all(line["input_ids"] == lines[0]["input_ids"] and line["messages"][:-1] == question for line in lines[:8])
    assert (lines[5]["solution"], lines[6]["reference"], lines[7]["reference"]) == ("by steps", "so", "so")
    assert "reward" not in lines[6] and lines[6]["reference_reward"] == 0
    asked = [make_tokenizer().decode(line["input_ids"][: line["mask"].index(1)]) for line in lines[8:10]]
    assert asked[0].endswith("high<|im_end|>\n<|im_start|>assistant\n") and asked[1] == "<s>the book says"
    assert lines[10]["input_ids"][:2] == [5, 6] and lines[10]["mask"][:3] == [0, 0, 1]


def test_replies_are_packed_and_trained_on_as_they_were_sampled(generate, cli, model_dir, tmp_path):
    records = [record | {"context": "", "handicap": 1} for record in book_chats(1, 2)]
    lines = generate(records, "--num_generations", 6, "--scorer", "rating:digits")
    assert [line["prompt_index"] for line in lines] == [0] * 6 + [1] * 6 and len({x["reward"] for x in lines}) > 1
    assert all(x["reward"] == sum(map(str.isdigit, x["messages"][-1]["content"])) - 1 for x in lines)
    assert_true_logprobs(plain.stock_model(model_dir), lines)

    argv = "--tokenizer", model_dir, "--max_length", 2000, "--workers", 1, "--output_dir"
    assert "--min_reward" in cli("pack", "replies.jsonl", *argv, "data", status=2)
    cli("pack", "replies.jsonl", *argv, "data", "--reward_field", "reward", "--group_by", "prompt_index")
    data = open_dataset("data", tmp_path)
    packed = [ids.tolist() for row in range(len(data.shards)) for ids, _ in data.documents(row)]
    assert sorted(packed) == sorted(line["input_ids"] for line in lines)
    settings = {"model_name_or_path": model_dir, "tokenized_mds_train": tmp_path / "data", "global_batch_size": 9}
    train(settings | {"objective": "policy_gradient", "max_steps": 1, "output_dir": tmp_path / "run"})
    assert read_lines(tmp_path / "run/metrics.jsonl")[0]["sampler_distance"] < 1e-6

    lines[0]["messages"][-1]["content"] = "A better answer."
    edited = "pack", write_jsonl(tmp_path / "edited.jsonl", lines[:1]), *argv, "edited", "--ignore", "reward"
    assert "--ignore input_ids,mask,logprobs" in cli(*edited, status=2)
    cli(*edited, "--ignore", "input_ids,mask,logprobs")
    assert "A better answer." in cli("inspect", "edited")


def test_the_same_seed_gives_the_same_replies_after_a_kill_and_on_two_ranks(generate, model_dir, tmp_path, monkeypatch):
    records, more = book_chats(2, 2), ["--num_generations", "3"]
    wanted = [line["input_ids"] for line in generate(records, *more)]
    assert wanted != [line["input_ids"] for line in generate(records, *more, "--seed", 1, output="other.jsonl")]
    assert "--overwrite" in generate(records, status=2) and "also the input" in generate(
        records, output="prompts.jsonl", status=2
    )

    def killed(journal, lines, *_):
        write = journal.writer(0)
        for _ in range(5):
            write(next(lines) | {"turns": [{"role": "assistant", "content": "kept"}]})
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "record", killed)
        generate(records, *more, output="again.jsonl", status=130)
    argv = "generate", model_dir, "--data", tmp_path / "prompts.jsonl", "--max_new_tokens", 12, *more
    Ranks(2, _command, [*map(str, argv), "--output", str(tmp_path / "again.jsonl")]).wait()
    lines = read_lines(tmp_path / "again.jsonl")
    assert [line["input_ids"] for line in lines] == wanted and not list(tmp_path.glob(".again*"))
    assert sum(line["messages"][-1]["content"] == "kept" for line in lines) == 5


def test_a_scorer_that_fails_loses_no_reply(generate, tmp_path, monkeypatch):
    said = generate([{"prompt": "a", "handicap": "x"}], "--scorer", "rating:digits", status=2)
    assert (
        "line 1: rating:digits(record, reply) failed (TypeError" in said and not (tmp_path / "replies.jsonl").exists()
    )
    failing = [{"prompt": "a", "handicap": "x"}], "--scorer", "rating:digits"
    generate(*failing, output="short.jsonl", status=2)
    assert sum(generate([{"prompt": "a"}], "--max_new_tokens", 2, output="short.jsonl")[0]["mask"]) == 2
    monkeypatch.delattr(Sampler, "replies")
    assert generate([{"prompt": "a", "handicap": 0}], "--scorer", "rating:digits")[0]["reward"] >= 0


def _sample_and_step(model, settings):
    learner, prompts = Learner(model, **settings), ["is it true?", [5, 6, 7], chat("no?", "")["messages"][:1]]
    for _ in range(2):
        samples = learner.generate(prompts, num_generations=2, max_new_tokens=5)
        assert [x["prompt_index"] for x in samples] == [0, 0, 1, 1, 2, 2] and samples[2]["input_ids"][:3] == [5, 6, 7]
        for sample, found in zip(samples, learner.forward(samples), strict=True):
            assert found.tolist() == pytest.approx(sample["logprobs"][-len(found) :], abs=1e-4)
        learner.forward_backward(samples)
        learner.optim_step(1e-2)


@pytest.mark.parametrize(
    ("kind", "ranks", "settings"),
    [
        ("gemma3_text", 1, {"lora_r": 2, "load_in_4bit": True}),
        ("qwen3_5_text", 2, {"fsdp": "full_shard offload", "seq_parallel_size": 2}),
        ("mixtral", 2, {"fsdp": "full_shard", "tensor_parallel_size": 2}),
    ],
)
def test_the_learner_samples_from_its_present_weights(tmp_path, kind, ranks, settings):
    Ranks(ranks, _sample_and_step, make_family(tmp_path, kind), settings).wait()


def test_a_run_logs_replies_that_the_export_gives_too(cli, settings, tmp_path):
    data = write_jsonl(tmp_path / "few.jsonl", book_chats(1, 2))
    settings |= {"tokenized_mds_validation": settings["tokenized_mds_train"], "eval_steps": 2, "fsdp": "full_shard"}
    train(settings | {"output_dir": tmp_path / "quiet"}, ranks=2)
    train(settings | {"sample_prompts": [str(data), "Is it true?"], "sample_max_new_tokens": 7}, ranks=2)
    lines = read_lines(tmp_path / "run/samples.jsonl")
    assert [line["step"] for line in lines] == [2, 2, 2, 3, 3, 3] and lines[2]["prompt_end"] == "Is it true?"
    assert (tmp_path / "run/model.safetensors").read_bytes() == (tmp_path / "quiet/model.safetensors").read_bytes()
    argv = "--data", data, "--output", tmp_path / "a.jsonl", "--temperature", 0, "--max_new_tokens", 7
    cli("generate", tmp_path / "run", *argv)
    assert [x["messages"][-1]["content"] for x in read_lines(tmp_path / "a.jsonl")] == [x["reply"] for x in lines[3:5]]


def test_a_table_of_prompts_as_it_was_pasted(cli, model_dir, tmp_path):
    (tmp_path / "a.csv").write_text("```csv\nPrompt;Expected\n\nwhy, then?;3\n```\n")
    cli("generate", model_dir, "--data", tmp_path / "a.csv", "--output", tmp_path / "a.jsonl", "--max_new_tokens", 1)
    assert [(x["messages"][0]["content"], x["Expected"]) for x in read_lines(tmp_path / "a.jsonl")] == [
        ("why, then?", "3")
    ]


def test_an_output_that_another_command_writes_is_left_alone(generate, tmp_path, monkeypatch):
    sample = Generation.sample

    def meanwhile(self, *arguments):
        monkeypatch.setattr(Generation, "sample", sample)
        assert "Another command is writing" in generate([{"prompt": "b"}], status=2)
        (tmp_path / "replies.jsonl").write_text("mine")
        return sample(self, *arguments)

    monkeypatch.setattr(Generation, "sample", meanwhile)
    assert "replies.jsonl" in generate([{"prompt": "a"}], status=2)
    assert (tmp_path / "replies.jsonl").read_text() == "mine"


def test_a_prompt_that_ends_in_the_start_of_its_answer_is_continued(generate):
    asked = chat("When?", "Step by step:")["messages"]
    started, plain_one, empty, rendered = generate(
        [
            {"prompt": asked},
            {"prompt": asked[:1]},
            {"prompt": asked[:1], "completion": []},
            {"prompt": "<|im_start|>user\nWhen?<|im_end|>\n<|im_start|>assistant\n"},
        ]
    )

    def prompt_of(line):
        return make_tokenizer().decode(line["input_ids"][: line["mask"].index(1)])

    assert prompt_of(started) == prompt_of(plain_one) + "Step by step:"
    assert prompt_of(empty) == prompt_of(plain_one) == prompt_of(rendered)
    assert len(started["messages"]) == 2 and started["messages"][1]["content"].startswith("Step by step:")


def test_stop_strings_end_a_reply_where_transformers_does(cli, model_dir, tmp_path):
    model = shutil.copytree(model_dir, tmp_path / "model")
    tokenizer = make_tokenizer()
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "When?"}])

    def reply(*more):
        argv = "--data", data, "--output", tmp_path / "b.jsonl", "--overwrite", "--max_new_tokens", 30
        cli("generate", model, *argv, "--temperature", 0, *more)
        return read_lines(tmp_path / "b.jsonl")[0]

    whole = reply()
    stop = re.search(r"[ -~]{2}", whole["messages"][-1]["content"][2:])[0]
    by_flag = reply(f"--stop={stop}")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": 1, "stop_strings": [stop]}))
    prompt = torch.tensor([whole["input_ids"][: whole["mask"].index(1)]])
    wanted = plain.stock_model(model).generate(prompt, max_new_tokens=30, tokenizer=tokenizer)[0].tolist()
    assert reply()["input_ids"] == by_flag["input_ids"] == wanted != whole["input_ids"]
    assert by_flag["finish_reason"] == "stop" and stop in by_flag["messages"][-1]["content"]
    (sampled,) = Learner(model).generate("When?", temperature=0, max_new_tokens=30)
    assert sampled["input_ids"] == wanted


def test_a_model_that_gives_nan_is_an_error(cli, generate, model_dir, tmp_path):
    weights = load_file(model_dir / "model.safetensors")
    weights["model.norm.weight"][0] = torch.nan
    model = shutil.copytree(model_dir, tmp_path / "model")
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    data = write_jsonl(tmp_path / "a.jsonl", [chat("a", "b")])
    assert "gives NaN" in cli("generate", model, "--data", data, "--output", tmp_path / "b.jsonl", status=2)
    assert "gives NaN" in cli("eval", model, "--data", data, "--output_dir", tmp_path / "eval", "--loss_only", status=2)
    cold, greedy = (generate([{"prompt": "a"}], "--temperature", value, "--overwrite") for value in (1e-40, 0))
    assert cold == greedy


def test_an_edited_completion_is_not_packed_from_its_old_tokens(cli, generate, model_dir, tmp_path):
    (line,) = generate([{"text": "the book says"}])
    argv = "--tokenizer", model_dir, "--max_length", 99, "--output_dir", tmp_path / "data", "--overwrite"
    cli("pack", tmp_path / "replies.jsonl", *argv)
    edited = write_jsonl(tmp_path / "edited.jsonl", [line | {"completion": "mine"}])
    assert "no longer spell its 'completion'" in cli("pack", edited, *argv, status=2)


def test_the_number_of_replies_has_a_limit(cli, generate, model_dir, tmp_path):
    assert "below 4097" in generate([{"prompt": "a"}], "--num_generations", 10**9, status=2)
    argv = "--tokenizer", model_dir, "--haystack", "a.txt", "--lengths", 300, "--output", tmp_path / "p.jsonl"
    assert "below 10001" in cli("probes", *argv, "--samples", 10**9, status=2)
