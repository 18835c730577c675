"""Preferences, rewards, a teacher and a user's own loss: each equals a plain loop that has its formula written out."""

import json
import math
from types import SimpleNamespace

import numpy as np
import plain
import pytest
import torch
from callbacks import KillAt
from families import INSTALLED, make_family
from parity import FP32, LEVELS, Gradients, distance, small_tiles, starting_model
from plain_objectives import (
    KINDS,
    OWN,
    SETTINGS,
    chat_rows,
    rollout_rows,
    settings_for,
)
from ranks import Ranks, check_each, train, train_with
from tiny import assert_same_run, flags, make_adapter, metrics_of, weights_of
from torch.nn.functional import logsigmoid

from finetune import Trainer, load_recipe
from finetune.learner.objectives.dpo import Dpo


def _compare(trainer, rows, seen):
    """At the same weights: the plain loop's AdamW steps on our gradients."""
    recipe, formula = trainer.recipe, KINDS[trainer.recipe.objective][1]
    model, named = starting_model(recipe, seen.start), [*recipe.other_models.values()]
    other = (
        plain.stock_model(*named).eval()
        if named
        else starting_model(recipe, {k: x.clone() for k, x in seen.start.items()})
    )
    parameters, gradients = plain.trained(model), iter(seen.steps)
    optimizer = torch.optim.AdamW(parameters.values(), recipe.learning_rate, eps=recipe.adam_epsilon, weight_decay=0)
    *lines, validated = trainer.state.log_history
    tolerance = 5e-2 if recipe.bf16 else 1e-4
    for step, line in enumerate(lines):
        documents = [document for _, row in trainer._run.order.rows(step) for document in rows[row]]
        loss, metrics = formula(recipe, model, other, documents)
        for name, value in {"loss": loss, **metrics}.items():
            assert line[name] == pytest.approx(value.item(), rel=tolerance, abs=tolerance / 10), name
        loss.backward()
        wanted = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in parameters.items()}
        if any(gradient.any() for gradient in wanted.values()):
            found = next(gradients)
            assert distance(found, wanted)[0] < (2 * tolerance if recipe.bf16 else 2 * FP32)
            for name, gradient in found.items():
                parameters[name].grad = gradient
            optimizer.step()
        optimizer.zero_grad()
    loss, metrics = formula(recipe, model, other, [document for row in rows for document in row])
    for name, value in {"loss": loss, **metrics}.items():
        assert validated[f"eval_{name}"] == pytest.approx(value.item(), rel=tolerance, abs=tolerance / 10), name


def _check_all(cases):
    small_tiles()

    def check(each):
        rows, settings = each
        trainer = Trainer(load_recipe(**settings), [seen := Gradients()])
        trainer.train()
        if trainer.is_world_process_zero():
            _compare(trainer, rows, seen)

    check_each(cases, check, describe=lambda each: each[1])


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Of another family and width, with a padded vocabulary."""
    return str(make_family(tmp_path_factory.mktemp("other"), "gemma3_text", hidden_size=48, vocab_size=384))


@pytest.mark.parity
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
@pytest.mark.parametrize("objective", KINDS)
def test_each_objective_equals_the_plain_loop(tmp_path, other, objective, ranks):
    families, cases = [kind for kind in ("llama", "qwen3_moe", "gemma3_text", "qwen3_5_text") if kind in INSTALLED], []
    for seed in range(len(SETTINGS[objective])):
        turn = seed + list(KINDS).index(objective)
        more = {"seq_parallel_size": 1 + seed % ranks, "fsdp": "full_shard", "memory_level": LEVELS[turn % 5]}
        more |= {"per_device_max_tokens": 130 if seed in (1, 2) else None, "log_level": "warning"}
        more |= {"chunk_tokens": 60} if seed == list(KINDS).index(objective) % len(SETTINGS[objective]) else {}
        more |= [{}, {}, {"lora_r": 2}, {"lora_r": 2, "alora_invocation_string": "<|im_start|><|im_end|>"}][turn % 4]
        model = make_family(tmp_path / f"{seed}/model", families[seed % len(families)])
        cases.append(settings_for(tmp_path / str(seed), model, other, objective, seed, **more))
    Ranks(ranks, _check_all, cases).wait()


def test_a_teacher_s_states_are_kept_in_bf16(tmp_path, model_dir, other):
    Ranks(1, _check_all, [settings_for(tmp_path, model_dir, other, "distill", 1, bf16=True)]).wait()
    assert {np.load(path).dtype.itemsize for path in tmp_path.glob("teacher-losses/*/*.npy")} == {2}


@pytest.mark.parametrize("objective", KINDS)
def test_a_killed_run_resumes_exactly_and_under_no_other_objective(cli, tmp_path, model_dir, other, objective):
    _, settings = settings_for(tmp_path, model_dir, other, objective, 0, max_steps=3, save_steps=1)
    cli("train", *flags(settings | {"output_dir": tmp_path / "unbroken"}))
    train_with(settings, KillAt(2), ok=False)
    change = {"dpo": {"beta": 1}, "policy_gradient": {"epsilon": 1}, "distill": {"beta": 0}}
    assert "objective's" in cli("train", *flags(settings | change.get(objective, SETTINGS[OWN][1])), status=2)
    for path in tmp_path.glob("teacher-losses/*/*.npy"):  # the starting model is scored again, and not the resumed one
        path.unlink()
    cli("train", *flags(settings))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_stage_s_reference_is_its_parent_and_a_branch_keeps_its_parent_s(cli, tmp_path, model_dir, other):
    _, settings = settings_for(tmp_path, model_dir, other, "dpo", 0, max_steps=3, save_steps=1)
    cli("train", *flags(settings))
    start = tmp_path / "run/checkpoint-2"
    cli("train", *flags(settings | {"output_dir": tmp_path / "far/branch", "branch_from_checkpoint": start}))
    torch.testing.assert_close(weights_of(tmp_path / "far/branch"), weights_of(tmp_path / "run"), rtol=0, atol=1e-6)
    cli("train", *flags(settings | {"output_dir": tmp_path / "stage", "init_from_checkpoint": start}))
    assert metrics_of(tmp_path / "stage")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    of_the_stage = {"output_dir": tmp_path / "x", "branch_from_checkpoint": tmp_path / "stage/checkpoint-1"}
    assert "reference_name_or_path" in cli("train", *flags(settings | of_the_stage), status=2)


def test_scores_in_fp32_do_not_serve_a_run_in_bf16(cli, tmp_path, model_dir, other):
    _, settings = settings_for(tmp_path, model_dir, other, "dpo", 0, max_steps=1, global_batch_size=9)
    for bf16 in (False, True):
        cli("train", *flags(settings | {"output_dir": tmp_path / f"run-{bf16}", "bf16": bf16}))
        assert metrics_of(tmp_path / f"run-{bf16}")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize("objective", ["dpo", "policy_gradient"])
def test_an_adapter_s_dropout_stays_out_of_a_ratio(cli, tmp_path, model_dir, other, objective):
    _, settings = settings_for(tmp_path, model_dir, other, objective, 0, max_steps=1)
    for dropout in (0, 0.5):
        adapter = make_adapter(tmp_path / f"adapter-{dropout}", model_dir, lora_dropout=dropout)
        cli("train", *flags(settings | {"output_dir": tmp_path / f"run-{dropout}", "init_from_adapter": adapter}))
    assert_same_run(tmp_path / "run-0.5", tmp_path / "run-0")


def test_metrics_reach_the_terminal_the_best_model_and_the_report(cli, tmp_path, model_dir, other):
    best = {"load_best_model_at_end": True, "save_steps": 1, "trainer_args": {"metric_for_best_model": "spread"}}
    _, settings = settings_for(tmp_path, model_dir, other, OWN, 0, disable_tqdm=True, eval_steps=1, **best)
    said = train(settings).output()
    assert "  spread " in said and "  eval_spread " in said
    assert "eval_spread:lower" in cli("report", tmp_path / "run", "--rank_by", "eval_spread", status=2)
    argv = "--rank_by", "eval_spread:lower", "--html", tmp_path / "a.html"
    assert "eval_spread" in cli("report", tmp_path / "run", *argv)
    assert 'id="run-0-eval_spread"' in (tmp_path / "a.html").read_text()


def test_equal_rewards_cost_nothing_and_the_plan_counts_each_pass(cli, tmp_path, model_dir, other):
    def plan(objective, **more):
        _, settings = settings_for(
            tmp_path / objective[:3], model_dir, other, objective, 0, global_batch_size=99, max_steps=1, **more
        )
        return json.loads(cli("plan", *flags(settings), "--gpus", 1, "--json")), settings

    found, settings = plan("policy_gradient", share_prefixes=False)
    cli("train", *flags(settings))
    computed = sum(len(row[0][0]) for row in rollout_rows(0) if row[0][3]["advantage"])
    assert metrics_of(settings["output_dir"], None)[0]["computed_tokens"] == computed
    assert set(found["flops_by_part"]) == {"arithmetic", "recomputation", "sampler"}
    assert "scoring" not in plan("dpo")[0]["flops_by_part"]
    parts = plan("dpo", per_device_max_tokens=100, share_prefixes=False)[0]["flops_by_part"]
    assert parts["scoring"] == pytest.approx(parts["reference"] / 2, rel=0.15), "one side of each pair waits"
    targets = sum(int(row[0][1].sum()) for row in chat_rows(0))
    assert plan("distill")[0]["disk_bytes"] - plan(OWN)[0]["disk_bytes"] == 2 * targets * 48 * 4


@pytest.mark.parametrize(
    ("data", "changes", "message"),
    [
        ("dpo", {"objective": "sft"}, "--objective dpo"),
        ("policy_gradient", {"objective": "sft"}, "--objective policy_gradient"),
        ("dpo", {"objective": "policy_gradient"}, "--reward_field"),
        (OWN, {"objective": "dpo"}, "'chosen' and 'rejected'"),
        ("dpo", {"apply_instruct_masks": False}, "belong to its targets"),
        ("dpo", {"loss_type": "dapo"}, "not one of dpo's"),
        ("dpo", {"epsilon": 0.1}, "epsilon does nothing without objective policy_gradient"),
        (OWN, {"objective": "distill"}, "needs teacher_name_or_path"),
        (OWN, {"objective": "nowhere:loss"}, "Cannot import"),
        (OWN, {"objective_args": {"pwr": 2}}, "objective_args do not suit"),
    ],
)
def test_refusals(cli, tmp_path, model_dir, other, data, changes, message):
    assert message in cli("train", *flags(settings_for(tmp_path, model_dir, other, data, 0)[1] | changes), status=2)


def _beside_trl(folder, model, teacher):
    import objective_peers as peers

    class Recording(Gradients):
        def on_train_begin(self, *arguments, **others):
            pass

        def on_pre_optimizer_step(self, args, state, control, model, **others):
            self.found = {name: p.grad.clone() for name, p in model.named_parameters()}

    mixed = {"loss_type": ["sigmoid", "sigmoid_norm", "ipo", "hinge", "apo_zero", "robust", "sft"], "beta": 0.3}
    mixed |= {"loss_weights": [1, 2, 0.1, 1, 3, 1, 0.5], "label_smoothing": 0.1}
    for number, (objective, own) in enumerate([("dpo", mixed), *(("distill", {"beta": x}) for x in (0, 0.4, 1))]):
        named = {"reference_name_or_path" if objective == "dpo" else "teacher_name_or_path": teacher}
        rows, settings = settings_for(
            folder / str(number), model, teacher, objective, 0, global_batch_size=99, max_steps=1
        )
        ours = Trainer(load_recipe(**settings | own | named), [seen := Gradients()])
        ours.train()
        documents, theirs = [document[:2] for row in rows for document in row], Recording()
        make = peers.dpo_trainer if objective == "dpo" else peers.gkd_trainer
        peer = make(folder, model, teacher, documents, theirs, len(documents), max_grad_norm=0, **own)
        assert ours.state.log_history[0]["loss"] == pytest.approx(peer.train().training_loss, rel=1e-4)
        assert distance(seen.steps[0], theirs.found)[0] < 2 * FP32, objective


def test_a_step_equals_one_of_trl(tmp_path, model_dir):
    pytest.importorskip("trl")
    Ranks(1, _beside_trl, tmp_path, model_dir, make_family(tmp_path / "teacher", "qwen3")).wait()


def test_a_pair_that_a_step_holds_twice_counts_as_two():
    sides = [SimpleNamespace(ids=[1, 2], columns={"pair": 1, "chosen": x, "reference": [-2.0]}) for x in (True, False)]
    log_probs = [torch.tensor([-1.0]), torch.tensor([-4.0])]
    assert Dpo().step_loss(log_probs * 2, sides * 2)[0].item() == pytest.approx(-logsigmoid(torch.tensor(0.3)).item())
