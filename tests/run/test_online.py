"""An online run samples, rates and trains in one command, and each of its steps equals the plain loop's."""

import shutil

import pytest
from callbacks import train_until_killed
from fake_server import serving
from lora_server import LoraServer
from online import assert_equals_plain_loop, make_talkative, online_settings, recorded_step, write_prompts
from parity import Gradients, distance
from ranks import Ranks, check_each
from tiny import assert_same_run, flags, make_adapter, make_model, metadata_of, metrics_of

from finetune import Trainer, UserError, load_recipe
from finetune.engine.decoding.sampler import Sampler
from finetune.support.files import read_lines

LORA = {"lora_r": 2}
TOOLS = {"tools": "online:tide", "max_turns": 3, "scorer": "online:count_turns"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_talkative(tmp_path_factory.mktemp("talkative"))


@pytest.fixture
def settings(model, tmp_path):
    return online_settings(model, tmp_path, **write_prompts(tmp_path))


def _equal_the_plain_loop(settings, cases):
    decoded = []
    decode = Sampler._decode
    Sampler._decode = lambda self, requests, before: decoded.extend(requests) or decode(self, requests, before)

    def check(numbered):
        number, changes = numbered
        decoded.clear()
        recipe = load_recipe(**settings | changes | {"output_dir": f"{settings['output_dir']}-{number}"})
        trainer = Trainer(recipe, [seen := Gradients()])
        trainer.train()
        ranks = trainer._learner.world.size
        if not recipe.tools:
            assert len(decoded) == 12 // (ranks // recipe.tensor_parallel_size), "ranks share out the prompts"
        if trainer.is_world_process_zero():
            assert_equals_plain_loop(trainer, seen)
            assert not recipe.tools or any(0 in line["mask"] for line in recorded_step(recipe, 1))

    check_each(list(enumerate(cases)), check)


def test_steps_equal_the_plain_loop_on_one_rank(settings, model, model_dir, tmp_path):
    adapter = make_adapter(tmp_path / "adapter", model)
    cases = [
        {"temperature": 0.7, "kl_coefficient": 0.5, "chunk_tokens": 40},
        {"init_from_adapter": str(adapter), "kl_coefficient": 0.5},
        LORA | {"alora_invocation_string": "<|im_start|>"},
        LORA | TOOLS,
        # In bf16, the talkative model's one large feature would round the others away.
        {"bf16": True, "kl_coefficient": 0.1, "model_name_or_path": str(model_dir)},
    ]
    Ranks(1, _equal_the_plain_loop, settings, cases).wait()


def test_steps_equal_the_plain_loop_on_two_ranks(settings):
    cases = [
        {"fsdp": "full_shard offload", "kl_coefficient": 0.5},
        LORA | {"seq_parallel_size": 2},
        TOOLS | {"tensor_parallel_size": 2},
    ]
    Ranks(2, _equal_the_plain_loop, settings, cases).wait()


def _beside_trl(settings, folder):
    import datasets
    import trl
    from plain import stock_model
    from transformers import AutoTokenizer

    recipe = load_recipe(**settings)
    ours = Trainer(recipe, [seen := Gradients()])
    ours.train()
    steps = iter([recorded_step(recipe, step) for step in (1, 2)])
    lines = []

    def rollouts(prompts, trainer):
        lines[:] = next(steps)
        names = {"prompt_ids": "prompt", "completion_ids": "ids", "logprobs": "logprobs"}
        return {theirs: [line[own] for line in lines] for theirs, own in names.items()}

    class TheirGradients(Gradients):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            self.steps.append({name: parameter.grad.clone() for name, parameter in model.named_parameters()})

    same = {name: getattr(recipe, name) for name in ("learning_rate", "adam_epsilon", "temperature", "max_steps")}
    config = trl.GRPOConfig(
        str(folder / "trl"), use_cpu=True, bf16=False, beta=recipe.kl_coefficient, num_generations=3, logging_steps=1,
        per_device_train_batch_size=6, lr_scheduler_type="cosine", save_strategy="no", **same,
    )  # fmt: skip
    theirs = trl.GRPOTrainer(
        stock_model(recipe.model_name_or_path),
        lambda **_: [line["reward"] for line in lines],
        config,
        datasets.Dataset.from_list([{"prompt": "unused"}] * 4),
        processing_class=AutoTokenizer.from_pretrained(recipe.model_name_or_path),
        callbacks=[wanted := TheirGradients()],
        rollout_func=rollouts,
    )
    theirs.train()
    for own, their in zip(ours.state.log_history, theirs.state.log_history[:2], strict=True):
        for name in ("loss", "reward", "kl", "grad_norm"):
            assert own[name] == pytest.approx(their[name], rel=1e-3, abs=1e-6), (name, own, their)
    assert ours.state.log_history[1]["kl"] > 1e-4
    assert all(distance(*pair)[0] < 1e-4 for pair in zip(seen.steps, wanted.steps, strict=True))


def test_steps_have_the_loss_and_the_gradient_of_trl(settings, tmp_path):
    pytest.importorskip("trl")
    Ranks(1, _beside_trl, settings | {"kl_coefficient": 0.5, "temperature": 0.8}, tmp_path).wait()


def test_one_command_validates_by_reward_and_is_planned_and_reported(cli, settings, tmp_path):
    settings |= {"validation_fraction": 0.3, "objective": "policy_gradient"}
    assert "2 prompts with 3 replies each" in cli("plan", *flags(settings))
    said = cli("train", *flags(settings))
    validations = [line for line in metrics_of(tmp_path / "run", None) if "eval_reward" in line]
    assert [line["step"] for line in validations] == [0, 1, 2]
    assert all(line["eval_loss"] == -line["eval_reward"] != 0 for line in validations)
    assert f"held-out reward went from {validations[0]['eval_reward']:.4f}" in said
    samples = read_lines(tmp_path / "run/samples.jsonl")
    trained = {line["place"] for path in tmp_path.glob("run/replies/*") for line in read_lines(path)}
    assert len(samples) == 6 and not trained & {line["place"] for line in samples}
    table = cli("report", tmp_path / "run", "--html", tmp_path / "report.html")
    assert "eval_reward" in table
    assert "tied_share" not in table
    assert "Held-out reward" in (tmp_path / "report.html").read_text()


def test_each_step_draws_new_replies_to_the_same_prompt(model, tmp_path):
    one_prompt = write_prompts(tmp_path, books=1, questions=1)
    recipe = load_recipe(**online_settings(model, tmp_path, **one_prompt, global_batch_size=1, learning_rate=1e-12))
    Trainer(recipe).train()
    first, second = ([line["ids"] for line in recorded_step(recipe, step)] for step in (1, 2))
    assert first != second


def test_a_killed_run_resumes_to_the_same_weights_though_its_prompts_have_moved(settings, tmp_path):
    settings |= {"max_steps": 4, "save_steps": 2, "kl_coefficient": 0.3, "validation_fraction": 0.3}
    Trainer(load_recipe(**settings | {"output_dir": tmp_path / "unbroken"})).train()
    train_until_killed(settings, 3)
    with pytest.raises(UserError, match="num_generations"):
        Trainer(load_recipe(**settings | {"num_generations": 4}))
    settings["data"] = shutil.move(settings["data"], f"{tmp_path}/moved.jsonl")
    Trainer(load_recipe(**settings)).train()
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_failing_scorer_is_named_and_no_step_is_lost(cli, settings, tmp_path, monkeypatch):
    settings |= {"max_steps": 3}
    cli("train", *flags(settings | {"output_dir": tmp_path / "unbroken"}))
    last = recorded_step(load_recipe(**settings | {"output_dir": tmp_path / "unbroken"}), 3)[0]
    with monkeypatch.context() as failing:
        failing.setenv("SCORER_FAILS_ON", str(last["record"]["id"]))
        said = cli("train", *flags(settings), status=2)
    assert last["place"] in said and "ZeroDivisionError" in said and repr(last["text"]) in said
    assert [path.name for path in tmp_path.glob("run/checkpoint-*")] == ["checkpoint-2"]
    cli("train", *flags(settings))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_run_says_when_no_rewards_differ(cli, settings):
    changes = {"scorer": "online:constant", "max_steps": 10, "max_new_tokens": 1}
    assert cli("train", *flags(settings | changes)).count("nothing to learn") == 1
    assert {line["grad_norm"] for line in metrics_of(settings["output_dir"])} == {0}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"scorer": "null"}, "num_generations does nothing without a scorer"),
        ({"scorer": "online:missing"}, "Cannot import the scorer"),
        ({"objective": "dpo"}, "a scorer trains by policy_gradient"),
        ({"num_generations": 1}, "at least 2"),
        ({"reward_field": "scale"}, "reward_field does nothing with a scorer"),
        ({"max_new_tokens": 200_000}, "with its replies of max_new_tokens"),
        ({"server": "http://127.0.0.1:9"}, "not all weights"),
        ({"tools": "online:score"}, "cannot be described to a model"),
        (TOOLS | LORA | {"alora_invocation_string": "<|im_start|>"}, "episode of several turns"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run_begins(cli, settings, tmp_path, changes, cause):
    assert cause in cli("train", *flags(settings | changes), status=2)
    assert not (tmp_path / "run").exists()


# An outside server.


@pytest.mark.parametrize(("kind", "more"), [("vllm", TOOLS), ("sglang", {})])
def test_a_server_samples_from_each_step_s_adapter(settings, model, tmp_path, kind, more):
    server = LoraServer(model, kind)
    settings |= LORA | more | {"temperature": 0.7, "max_steps": 3, "learning_rate": 0.05}
    with server.running() as url:
        trainer = Trainer(load_recipe(**settings, server=url), [seen := Gradients()])
        trainer.train()
    assert len(set(server.loaded)) == 3 and server.most_folders == 2
    assert not server.adapters and not list(tmp_path.glob("run/served/*"))
    assert all(abs(line["sampler_distance"]) < 1e-8 for line in metrics_of(tmp_path / "run", None))
    assert_equals_plain_loop(trainer, seen, sampled_at=0.7 if kind == "sglang" else 1)


def test_a_server_that_holds_other_weights_stops_the_run_and_no_step_is_lost(cli, settings, model, tmp_path):
    settings |= LORA | {"learning_rate": 0.2, "max_steps": 3}
    with LoraServer(make_model(tmp_path / "other", seed=1), "vllm").running() as url:
        assert "other weights than the model after step 0" in cli("train", *flags(settings), "--server", url, status=2)
    server = LoraServer(model, "sglang")
    server.forgets_after = 2
    with server.running() as url:
        assert "other weights than the model after step 2" in cli("train", *flags(settings), "--server", url, status=2)
        assert (tmp_path / "run/checkpoint-2").exists()
        server.forgets_after = None
        cli("train", *flags(settings), "--server", url.replace("//", "//user:verysecret@"))
    assert metadata_of(tmp_path / "run")["state"] == "finished"
    assert not any(b"verysecret" in path.read_bytes() for path in tmp_path.glob("run/**/*") if path.is_file())


def test_a_server_that_cannot_load_adapters_is_told_how_to_start(cli, settings):
    with serving(lambda *_: (404, {"detail": "Not Found"})) as url:
        assert "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in cli("train", *flags(settings | LORA), "--server", url, status=2)
