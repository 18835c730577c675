"""Fresh replies have a ratio of 1, whoever sampled them and at whatever temperature."""

import functools
import json

import plain
import pytest
import torch
from callbacks import KillAt
from fake_server import completion, serving
from families import make_family
from ranks import train, train_with
from tiny import assert_same_run, flags, make_model, metrics_of, write_jsonl

from finetune import Learner
from finetune.support.files import read_lines

PROMPTS = [{"prompt": question} for question in ("is it true?", "what does the book say?")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its logits are spread widely enough for a temperature to matter, as a real model's are."""
    return make_model(tmp_path_factory.mktemp("sharp"), initializer_range=0.3)


def engine(folder, after_temperature):
    """Return a server's answer function. As vLLM does, it applies the model's own penalty unless a request sets one."""
    stock = plain.stock_model(folder)

    @torch.no_grad()
    def answer(_, body):
        generator = torch.Generator().manual_seed(body["seed"])
        ids = list(body["prompt"])
        logprobs = []
        for _ in range(body["max_tokens"]):
            logits = stock(torch.tensor([ids])).logits[0, -1]
            logits[ids] /= body.get("repetition_penalty", 3)
            tempered = logits / body["temperature"]
            ids.append(10 + int(torch.multinomial(tempered[10:266].softmax(0), 1, generator=generator)))
            logprobs.append(float((tempered if after_temperature else logits).log_softmax(0)[ids[-1]]))
        new = ids[len(body["prompt"]) :]
        return completion(tokenizer(folder).decode(new), new, logprobs, "length")

    return answer


@functools.cache
def tokenizer(folder):
    return Learner(folder).tokenizer


def sample(cli, model, folder, sampler, temperature, served=None):
    if sampler == "learner":
        return Learner(model).generate(PROMPTS, 3, 10, temperature)
    data = write_jsonl(folder / "prompts.jsonl", PROMPTS)
    argv = ["generate", model, "--data", data, "--output", folder / "replies.jsonl", "--temperature", temperature]
    argv += ["--num_generations", 3, "--max_new_tokens", 10]
    if sampler == "generate":
        cli(*argv)
    else:
        tokenizer(served or model)
        with serving(engine(served or model, after_temperature=sampler == "tempered server")) as url:
            cli(*argv, "--server", url)
    return read_lines(folder / "replies.jsonl")


def packed(cli, model, folder, lines):
    """Return the settings of a run on the lines."""
    rated = write_jsonl(folder / "rated.jsonl", [line | {"reward": n % 3} for n, line in enumerate(lines)])
    options = {"tokenizer": model, "max_length": 99, "output_dir": folder / "data", "workers": 1}
    cli("pack", rated, *flags(options), "--reward_field", "reward", "--group_by", "prompt_index")
    return {
        "model_name_or_path": model, "tokenized_mds_train": folder / "data", "output_dir": folder / "run",
        "objective": "policy_gradient", "global_batch_size": 6, "max_steps": 1, "dataloader_num_workers": 0,
    }  # fmt: skip


def assert_ratio_of_1(folder, tolerance=1e-8):
    first = metrics_of(folder, None)[0]
    assert first["clipped_share"] == 0 and abs(first["sampler_distance"]) < tolerance and first["grad_norm"] > 0


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.5])
@pytest.mark.parametrize("sampler", ["generate", "learner", "server", "tempered server"])
def test_nothing_is_clipped_at_step_1(cli, model, tmp_path, sampler, temperature):
    cli("train", *flags(packed(cli, model, tmp_path, sample(cli, model, tmp_path, sampler, temperature))))
    assert_ratio_of_1(tmp_path / "run")


def test_in_bf16_too(cli, model_dir, tmp_path):
    lines = Learner(model_dir, bf16=True).generate(PROMPTS, 3, 10, 0.7)
    cli("train", *flags(packed(cli, model_dir, tmp_path, lines)), "--bf16")
    assert_ratio_of_1(tmp_path / "run", 1e-3)


def test_a_temperature_that_the_data_does_not_state_stops_the_run_until_it_is_given(cli, model, tmp_path):
    lines = sample(cli, model, tmp_path, "tempered server", 0.6)
    settings = packed(cli, model, tmp_path, [line | {"sampling_temperature": None} for line in lines])
    said = cli("train", *flags(settings), status=2)
    assert "other weights" in said and "--temperature" in said and not list((tmp_path / "run").glob("checkpoint-*"))
    cli("train", *flags(settings), "--temperature", 0.6)
    assert_ratio_of_1(tmp_path / "run")


def test_other_weights_on_the_server_stop_the_run_unless_that_is_meant(cli, model, model_dir, tmp_path):
    settings = packed(cli, model, tmp_path, sample(cli, model, tmp_path, "server", 1.0, served=model_dir))
    assert "--allow off_policy" in cli("train", *flags(settings), status=2)
    cli("train", *flags(settings), "--allow", "off_policy")
    assert metrics_of(tmp_path / "run", None)[0]["sampler_distance"] > 0.02


def test_a_resumed_run_keeps_the_temperature_that_it_found(cli, model, tmp_path):
    settings = packed(cli, model, tmp_path, sample(cli, model, tmp_path, "tempered server", 0.6))
    settings |= {"max_steps": 3, "save_steps": 1, "learning_rate": 0.01}
    train_with(settings, KillAt(2), ok=False)
    train(settings)
    train(settings | {"output_dir": tmp_path / "unbroken"})
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_the_gradient_at_a_temperature_is_that_of_the_plain_loop(cli, tmp_path, kind):
    model = make_family(tmp_path / "model", kind, **({"final_logit_softcapping": 2.0} if kind != "llama" else {}))
    lines = [{"prompt_index": 0, "input_ids": [5, 6, 7 + n, 20 + n], "mask": [0, 0, 1, 1]} for n in range(3)]
    cli("train", *flags(packed(cli, model, tmp_path, lines)), "--temperature", 0.5)
    stock = plain.stock_model(model)
    for line, advantage in zip(lines, (-1 / 1.0001, 0, 1 / 1.0001), strict=True):
        ids = torch.tensor(line["input_ids"])
        logits = stock(ids[None]).logits[0, 1:3] / 0.5
        (advantage * torch.nn.functional.cross_entropy(logits, ids[2:], reduction="sum") / 6).backward()
    norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0).item()
    assert metrics_of(tmp_path / "run")[0]["grad_norm"] == pytest.approx(norm, rel=1e-4)
    assert_ratio_of_1(tmp_path / "run")


def test_cispo_caps_no_fresh_ratio(cli, model, tmp_path):
    settings = packed(cli, model, tmp_path, sample(cli, model, tmp_path, "learner", 1.0))
    cli("train", *flags(settings))
    cispo = settings | {"loss_type": "cispo", "output_dir": tmp_path / "cispo"}
    assert "--epsilon_high 5" in cli("train", *flags(cispo), "--epsilon_high", 0.28, status=2)
    cli("train", *flags(cispo))
    norms = [metrics_of(tmp_path / name)[0]["grad_norm"] for name in ("run", "cispo")]
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)
    assert json.loads((tmp_path / "cispo/metrics.jsonl").read_text().splitlines()[0])["clipped_share"] == 0
