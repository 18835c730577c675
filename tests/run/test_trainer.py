"""The Trainer as a subclass of the stock one: what can be overridden, what is refused, and what callbacks see."""

import inspect
import json
import os
import re
import runpy
import shutil
from pathlib import Path

import plain
import pytest
import torch
import transformers
from callbacks import StopAt
from parity import Gradients, case, distance
from ranks import ROOT, Ranks, check_each, train, train_with
from tiny import assert_same_run, awkward_rows, book_rows, metadata_of, metrics_of, weights_of, write_rows
from transformers import TrainerCallback

from finetune import Objective, Trainer, UserError, load_recipe
from finetune.run import stock

pytestmark = pytest.mark.core


@pytest.fixture
def settings(settings, shards_dir):
    """With validation. Tests that need one rank run in this process."""
    return settings | {"tokenized_mds_validation": str(shards_dir), "max_eval_rows": 3, "dataloader_num_workers": 0}


def recipe(settings, **changes):
    return load_recipe(**settings | changes)


def assert_resumes(build, settings, *stops):
    """`build(recipe, callbacks)` gives a trainer. Stopped and resumed, it must end as it does unbroken."""
    unbroken = settings["output_dir"] + "-unbroken"
    build(recipe(settings, output_dir=unbroken), []).train()
    for step in stops:
        assert build(recipe(settings), [StopAt(step)]).train().metrics["state"] == "preempted"
    trainer = build(recipe(settings), [])
    trainer.train()
    assert_same_run(settings["output_dir"], unbroken)
    return trainer


def test_every_stock_method_and_argument_works_or_is_refused(settings):
    methods = {name for name in dir(transformers.Trainer) if name[0] != "_"}
    assert methods - stock.WORKING - stock.INFORMING.keys() - stock.REFUSED.keys() == set()
    arguments = set(inspect.signature(transformers.Trainer.__init__).parameters) - {"self"}
    assert arguments - stock.WORKING_ARGUMENTS - stock.REFUSED_ARGUMENTS.keys() == set()
    manual = (ROOT / "docs/python.md").read_text()
    assert not [name for name in stock.WORKING - {"tokenizer"} if f"`{name}" not in manual]

    trainer = Trainer(recipe(settings))
    for name in methods - stock.WORKING:
        with pytest.raises(UserError, match=f"Mine overrides {name},"):
            type("Mine", (Trainer,), {name: lambda self: None})(recipe(settings))
    for name in {name for name in methods if callable(getattr(transformers.Trainer, name))} & stock.REFUSED.keys():
        with pytest.raises(UserError, match=f"{name} does not apply"):
            getattr(trainer, name)()
    for name in arguments - stock.WORKING_ARGUMENTS:
        with pytest.raises(UserError, match=f"'{name}' does not apply"):
            Trainer(recipe(settings), **{name: object()})
    trainer.compute_metrics = print
    with pytest.raises(UserError, match="'compute_metrics' does not apply"):
        trainer.train()
    trainer.compute_metrics, trainer.args.learning_rate = None, 1.0
    with pytest.raises(UserError, match="learning_rate was changed"):
        trainer.train()


def test_the_stock_helpers_work(settings, tmp_path, capsys):
    trainer = Trainer(recipe(settings))
    result = trainer.train(False)
    trainer.log_metrics("train", {"train_loss": result.training_loss})
    trainer.save_metrics("train", result.metrics)
    trainer.save_state()
    assert json.loads((tmp_path / "run/trainer_state.json").read_text())["global_step"] == 3
    assert "train_loss" in capsys.readouterr().out and (tmp_path / "run/train_results.json").exists()
    assert trainer.get_num_trainable_parameters() == sum(x.numel() for x in weights_of(tmp_path / "run").values())
    assert trainer.get_optimizer_group(trainer.model.model.norm.weight)["weight_decay"] == 0
    assert trainer.get_learning_rates() == pytest.approx([1e-4] * 2) and trainer.get_total_train_batch_size() == 4
    with pytest.raises(UserError, match="never overwritten"):
        Trainer(recipe(settings)).train(False)


def test_the_private_method_that_we_override_is_unchanged():
    ours = [kind for kind in Trainer.__mro__ if kind not in transformers.Trainer.__mro__]
    private = {name for kind in ours for name in vars(kind) if name[0] == "_" != name[1]}
    assert private & set(dir(transformers.Trainer)) == {"_move_model_to_device"}
    assert list(inspect.signature(transformers.Trainer._move_model_to_device).parameters) == ["self", "model", "device"]


def test_args_tell_the_truth(settings):
    changes = {"num_train_epochs": 2, "bf16": True, "memory_level": "lean", "fsdp": "full_shard", "report_to": "wandb"}
    args = json.loads(Trainer(recipe(settings, **changes)).args.to_json_string())
    assert [args[key] for key in ("num_train_epochs", "max_steps", "bf16", "fsdp")] == [2, 6, True, ["full_shard"]]
    assert args.get("activation_checkpointing", args.get("gradient_checkpointing")) is True
    assert args["per_device_train_batch_size"] * args["gradient_accumulation_steps"] == 4
    assert (args["optim"], args["report_to"], args["warmup_steps"]) == ("adamw_torch_fused", ["wandb"], 1)


class Events(TrainerCallback):
    def __init__(self, end_epoch_at=None):
        self.seen, self.end_epoch_at = [], end_epoch_at

    def __getattribute__(self, name):
        def note(args, state, control, **kwargs):
            self.seen.append(f"{name} {state.global_step}")
            if name == "on_step_end" and state.global_step == self.end_epoch_at:
                control.should_epoch_stop = True

        return note if name.startswith("on_") else super().__getattribute__(name)


def _both_trainers(settings, folder, end_epoch_at):
    rows = book_rows(6, 1)
    data, ours, theirs = str(write_rows(folder / "data", rows)), Events(end_epoch_at), Events(end_epoch_at)
    shared = {"num_train_epochs": 2, "eval_steps": 2, "save_steps": 3, "gradient_accumulation_steps": 2}
    own = {"tokenized_mds_train": data, "tokenized_mds_validation": data, "max_eval_rows": 2, "global_batch_size": None}
    Trainer(recipe(settings, **shared, **own, per_device_max_tokens=100, profile_steps=1), [ours]).train()
    assert os.path.getsize(f"{settings['output_dir']}/profile/rank-0.json.gz") > 1000

    examples = [{"input_ids": ids.tolist(), "labels": ids.tolist()} for ((ids, _),) in rows]
    args = transformers.TrainingArguments(
        folder / "stock", **shared, eval_strategy="steps", logging_steps=1, per_device_train_batch_size=1,
        per_device_eval_batch_size=1, report_to=[], use_cpu=True, save_only_model=True,
    )  # fmt: skip
    model = plain.stock_model(settings["model_name_or_path"])
    transformers.Trainer(model, args, train_dataset=examples, eval_dataset=examples[:2], callbacks=[theirs]).train()
    if end_epoch_at:  # where the stock Trainer just ends, ours validates and saves its last step
        del ours.seen[ours.seen.index("on_epoch_end 4") + 1 : -2]
    assert ours.seen == theirs.seen


@pytest.mark.parametrize("end_epoch_at", [None, 1])
def test_events_come_as_from_the_stock_trainer(settings, tmp_path, end_epoch_at):
    Ranks(1, _both_trainers, settings, tmp_path, end_epoch_at).wait()


def test_an_epoch_ended_early_stays_ended_after_a_resume(settings):
    settings |= {"num_train_epochs": 3}
    trainer = assert_resumes(lambda recipe, more: Trainer(recipe, [Events(end_epoch_at=2), *more]), settings, 2, 4)
    assert [line["epoch"] for line in trainer.state.log_history if "loss" in line][:4] == [1 / 3, 2 / 3, 4 / 3, 5 / 3]
    assert trainer.state.global_step == 8


@pytest.mark.parametrize(
    ("kind", "options"), [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.NAdam, {}), (torch.optim.Adagrad, {})]
)
def test_a_subclass_s_optimizer_and_scheduler_resume(settings, kind, options):
    class Mine(Trainer):
        def create_optimizer(self):
            self.optimizer = kind(self.model.parameters(), lr=0.01, **options)

        def create_scheduler(self, num_training_steps, optimizer=None):
            self.lr_scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, num_training_steps - 1], 0.5)

    trainer = assert_resumes(Mine, settings | {"max_steps": 4}, 2)
    rates = [line["learning_rate"] for line in trainer.state.log_history if "loss" in line]
    assert type(trainer.optimizer) is kind and rates == [0.01, 0.005, 0.005, 0.0025]
    with pytest.raises(UserError, match=r"script methods: was .*create_optimizer"):
        Trainer(recipe(settings, max_steps=4, output_dir=settings["output_dir"] + "2")).train(
            f"{settings['output_dir']}/checkpoint-2"
        )


def test_what_could_not_resume_is_refused_before_step_1(settings):
    class Factored(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                self.state[parameter]["rows"] = torch.zeros(len(parameter))

    class OnPlateau(Trainer):
        def create_scheduler(self, num_training_steps, optimizer=None):
            return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)

    class NeedsClosure(torch.optim.SGD):
        def step(self, closure):
            closure()

    for message, trainer in {
        "keeps 'rows'": Trainer(recipe(settings), optimizer_cls_and_kwargs=(Factored, {})),
        "cannot step": Trainer(recipe(settings), optimizer_cls_and_kwargs=(NeedsClosure, {})),
        "ReduceLROnPlateau": OnPlateau(recipe(settings)),
    }.items():
        with pytest.raises(UserError, match=message):
            trainer.train()
        assert trainer.state.global_step == 0


def test_decay_names(settings, tmp_path):
    class NoDecay(Trainer):
        def get_decay_parameter_names(self, model):
            return []

    NoDecay(recipe(settings)).train()
    Trainer(recipe(settings, weight_decay=0, output_dir=tmp_path / "other")).train()
    assert_same_run(tmp_path / "run", tmp_path / "other")


def test_a_script_gives_the_same_answers_on_its_finished_run(settings, tmp_path, shards_dir):
    def script(name):
        trainer = Trainer(recipe(settings, learning_rate=1e-2))
        before = trainer.evaluate()["eval_loss"] if name != "lazy" else None
        trainer.train()
        trainer.save_model()
        trainer.save_model(tmp_path / name)
        return before, trainer.evaluate(), trainer.evaluate(shards_dir, metric_key_prefix="test")

    first = script("first")
    assert first[1]["eval_loss"] == first[2]["test_loss"] < first[0] - 0.1 and script("again") == first
    shutil.rmtree(tmp_path / "run/checkpoint-3")
    assert script("lazy")[1:] == first[1:]
    for name in ("first", "again", "lazy"):
        torch.testing.assert_close(weights_of(tmp_path / name), weights_of(tmp_path / "run"), rtol=0, atol=0)


class RunsTheModel(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        with torch.set_grad_enabled(state.global_step == 1):
            model(torch.arange(9, device=model.model.rotary_emb.inv_freq.device)[None])


def test_a_callback_may_run_the_model(settings, tmp_path):
    settings |= {"fsdp": "full_shard", "learning_rate": 1e-2, "warmup_ratio": 0}
    train_with(settings, RunsTheModel(), ranks=2)
    train(settings | {"output_dir": tmp_path / "plain"}, 2)
    assert_same_run(tmp_path / "run", tmp_path / "plain")


def freeze(model, pattern):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not re.search(pattern, name))
    return model


def test_a_frozen_embedding_resumes(settings):
    def build(recipe, callbacks):
        trainer = Trainer(recipe, callbacks)
        freeze(trainer.model, "embed")
        return trainer

    assert_resumes(build, settings | {"max_steps": 4}, 2)


class Focal(Objective):
    def loss(self, head, hidden, predictions):
        return (focal(head.log_probabilities(hidden, predictions.labels)) * predictions.weights).sum()


def focal(log_probabilities):
    return -((2 - log_probabilities.exp()) ** 2) * log_probabilities


def _first_gradient(cases):
    def check(each):
        (rows, settings), pattern, objective = each
        seen = Gradients()
        trainer = Trainer(load_recipe(**settings), [seen], objective=objective)
        freeze(trainer.model, pattern)
        trainer.train()
        model = freeze(plain.stock_model(settings["model_name_or_path"]), pattern)
        scores = torch.cat([plain.log_probabilities(model, *document) for row in rows for document in row])
        (focal(scores) if objective else -scores).mean().backward()
        wanted = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
        assert distance(seen.steps[0], wanted)[0] < 1e-5

    check_each(cases, check, describe=lambda each: (each[1], each[0][1]))


@pytest.mark.parity
def test_frozen_parameters_and_an_objective_of_one_s_own(tmp_path, model_dir):
    patterns = ["mlp", "embed|layers.0", "^(?!lm_head)", "self_attn|norm", "^(?!.*layers.1.self_attn.v_proj)"]
    levels = ["lean", "sparse", "light", "offload", "none"]
    choices = [(p, level, None) for n, p in enumerate(patterns) for level in (levels[n], levels[(n + 2) % 5])]
    common = {
        "max_steps": 2,
        "global_batch_size": 8,
        "max_grad_norm": 0,
        "fsdp": "full_shard",
        "per_device_max_tokens": 500,
    }
    cases = [
        (case(tmp_path, model_dir, awkward_rows(n), memory_level=level, seq_parallel_size=1 + n % 2, **common), *rest)
        for n, (level, *rest) in enumerate((level, p, o) for p, level, o in [*choices, *[("^$", "lean", Focal())] * 2])
    ]
    Ranks(2, _first_gradient, cases).wait()


def test_on_save_comes_after_the_checkpoint_exists(settings):
    class Checks(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            saved.append((state.global_step, Path(args.output_dir, f"checkpoint-{state.global_step}").is_dir()))

    saved = []
    Trainer(recipe(settings, async_save=True, save_steps=2, max_steps=5, save_total_limit=1), [Checks()]).train()
    assert saved == [(2, True), (4, True), (5, True)]


@pytest.fixture
def overfitting(settings, tmp_path):
    """The validation loss falls while the model learns which tokens occur, and rises once it memorises."""
    data = {
        name: str(write_rows(tmp_path / name, [[(ids, ids > 0)] for ((ids, _),) in book_rows(4, 1, 20, seed, 60)]))
        for seed, name in enumerate(("tokenized_mds_train", "tokenized_mds_validation"))
    }
    return settings | data | {"learning_rate": 3e-2, "max_steps": 16, "eval_steps": 1, "load_best_model_at_end": True}


def test_the_best_checkpoint_survives_and_is_exported(cli, overfitting, tmp_path):
    settings = overfitting | {"save_steps": 3, "save_total_limit": 1, "async_save": True}
    trainer = assert_resumes(Trainer, settings, 2, 13)
    loss, step = min((line["eval_loss"], line["step"]) for line in metrics_of(tmp_path / "run") if "eval_loss" in line)
    assert 1 < step < 13 and metadata_of(tmp_path / "run")["exported_step"] == step
    assert {path.name for path in tmp_path.glob("run/checkpoint-*")} == {f"checkpoint-{step}", "checkpoint-16"}
    assert (trainer.state.best_metric, trainer.state.best_model_checkpoint) == (
        loss,
        f"{tmp_path}/run/checkpoint-{step}",
    )
    assert trainer.evaluate()["eval_loss"] == loss
    cli("export", tmp_path / "run", "--output_dir", tmp_path / "best")
    torch.testing.assert_close(weights_of(tmp_path / "run"), weights_of(tmp_path / "best"), rtol=0, atol=0)


def test_early_stopping(overfitting, tmp_path):
    Trainer(recipe(overfitting), [transformers.EarlyStoppingCallback(2)]).train()
    stored = metadata_of(tmp_path / "run")
    assert stored["state"] == "finished" and stored["step"] == stored["exported_step"] + 2 < 16


def test_early_stopping_without_a_best_model(settings):
    changes = {"max_steps": 9, "learning_rate": 0, "eval_steps": 1, "trainer_args": {"metric_for_best_model": "loss"}}
    assert Trainer(recipe(settings, **changes), [transformers.EarlyStoppingCallback(2)]).train().global_step == 3


def test_a_callback_s_evaluations_leave_the_run_s_own_alone(overfitting, shards_dir, tmp_path):
    class Curious(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step % 2:
                trainer.evaluate()
            trainer.evaluate(shards_dir, metric_key_prefix="other")
            with pytest.raises(UserError, match="another metric_key_prefix"):
                trainer.evaluate(shards_dir)

    trainer = Trainer(recipe(overfitting), [Curious()])
    trainer.train()
    losses = [line["eval_loss"] for line in metrics_of(tmp_path / "run") if "eval_loss" in line]
    assert len(losses) == 16 > metadata_of(tmp_path / "run")["exported_step"] == losses.index(min(losses)) + 1


def test_the_best_is_not_sought_across_two_validation_sets(overfitting, shards_dir, tmp_path):
    Trainer(recipe(overfitting, max_steps=8), [StopAt(5)]).train()
    Trainer(recipe(overfitting, max_steps=8, tokenized_mds_validation=str(shards_dir))).train()
    losses = [(line["eval_loss"], line["step"]) for line in metrics_of(tmp_path / "run") if "eval_loss" in line]
    assert min(losses)[1] <= 5 and metadata_of(tmp_path / "run")["exported_step"] == min(losses[5:])[1]


def test_metrics_may_be_saved_first_and_no_model_into_another_run(settings, tmp_path):
    trainer = Trainer(recipe(settings))
    trainer.save_metrics("before", trainer.evaluate())
    assert trainer.train().global_step == 3 and (tmp_path / "run/before_results.json").exists()
    with pytest.raises(UserError, match="holds another run"):
        Trainer(recipe(settings, output_dir=tmp_path / "other")).save_model(tmp_path / "run")


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
def test_muon_is_led_to_its_example_which_resumes(settings, tmp_path):
    settings |= {"save_steps": 1, "dataloader_num_workers": 0}
    with pytest.raises(UserError, match=r"examples/muon\.py"):
        Trainer(load_recipe(**settings), optimizer_cls_and_kwargs=(torch.optim.Muon, {})).train()
    with_muon = runpy.run_path(ROOT / "examples/muon.py")["MuonTrainer"]
    with_muon(load_recipe(**settings | {"output_dir": tmp_path / "whole"})).train()
    for callbacks in ([StopAt(2)], []):
        with_muon(load_recipe(**settings | {"output_dir": tmp_path / "resumed"}), callbacks).train()
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
