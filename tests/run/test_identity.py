"""A model is known by all of itself, and a run by all that decides it."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
from callbacks import At, Killed, kill
from ranks import Ranks
from safetensors.torch import load_file
from tiny import (
    TEMPLATES,
    assert_same_run,
    book_chats,
    change_a_middle_row,
    flags,
    metadata_of,
    metrics_of,
    weights_of,
    write_jsonl,
)
from transformers import TrainerCallback

from finetune import Objective, Trainer, UserError, load_recipe
from finetune.support import hashes
from finetune.support.errors import RunError

pytest.importorskip("peft")


@pytest.fixture
def model(model_dir, tmp_path):
    return shutil.copytree(model_dir, tmp_path / "model")


def test_a_file_is_hashed_once(model, tmp_path, monkeypatch):
    files, first = [model / "model.safetensors"], hashes.files_hash([model / "model.safetensors"], str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(hashes, "hash_file", None)
        assert hashes.files_hash(files, str(tmp_path)) == first
    assert hashes.files_hash([shutil.copy(files[0], tmp_path / "moved")], str(tmp_path)) == first
    change_a_middle_row(model)
    assert hashes.files_hash(files, str(tmp_path)) != first


def test_eval_knows_changed_weights_and_stop_ids(cli, model, tmp_path):
    argv = "eval", model, "--data", write_jsonl(tmp_path / "c.jsonl", book_chats(1, 2)), "--max_new_tokens", 3, "--json"
    argv = *argv, "--output_dir", tmp_path / "out"
    first = json.loads(cli(*argv))["model"]
    change_a_middle_row(model)
    assert json.loads(cli(*argv))["model"]["loss"] != first["loss"] and first["cut_off"] == 2
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(331))}))
    assert json.loads(cli(*argv))["model"]["cut_off"] == 0


def test_an_adapter_knows_its_base(cli, settings, model, tmp_path):
    argv = flags(settings | {"model_name_or_path": model, "lora_r": 2, "max_steps": 1})
    cli("train", *argv)
    change_a_middle_row(model)
    assert "other weights" in cli("train", *argv, status=2)
    assert "other weights" in cli("export", tmp_path / "run", "--merge", "--output_dir", tmp_path / "m", status=2)


def test_a_teachers_losses_are_its_own_and_whole(cli, settings, model, tmp_path):
    def to_compute(run):
        said = cli("train", *flags(settings | {"teacher_name_or_path": model, "output_dir": tmp_path / run}))
        return "0 files still to compute" not in said

    assert to_compute("a") and not to_compute("b")
    for path in tmp_path.glob("teacher-losses/*/*.npy"):
        np.save(path, np.load(path) * (np.arange(len(np.load(path))) > 0))
    assert to_compute("c")
    change_a_middle_row(model)
    assert to_compute("d")


def test_shards_know_the_tokenizers_rules(cli, settings, model, tmp_path):
    chats, data = write_jsonl(tmp_path / "c.jsonl", book_chats(1, 2)), tmp_path / "data"
    cli("pack", chats, "--tokenizer", model, "--max_length", 512, "--output_dir", data)
    rules = json.loads((model / "tokenizer.json").read_text())
    (model / "tokenizer.json").write_text(json.dumps(rules | {"normalizer": {"type": "Lowercase"}}))
    own = {"model_name_or_path": model, "tokenized_mds_train": data}
    assert "Pack the data again" in cli("train", *flags(settings | own), status=2)


class Scaled(Objective):
    def __init__(self, factor):
        self.factor = factor

    def loss(self, head, hidden, predictions):
        return self.factor * super().loss(head, hidden, predictions)


def _scripts(settings):
    class WithMomentum(Trainer):
        momentum = 0.9

        def create_optimizer(self):
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=self.momentum)

    def trainer(*callbacks, factor=2, frozen=True, kind=WithMomentum, **changes):
        made = kind(load_recipe(**settings | changes, save_steps=1), callbacks, objective=factor and Scaled(factor))
        made.model.get_input_embeddings().requires_grad_(not frozen)
        return made

    with pytest.raises(Killed):
        trainer(At(2, kill)).train()
    branch = {"branch_from_checkpoint": settings["output_dir"], "output_dir": settings["output_dir"] + "-branch"}
    for changes, said in (
        ({"factor": None}, "objective"), ({"factor": 3}, "factor"), ({"frozen": False}, "frozen weights"),
        ({"kind": Trainer}, "create_optimizer"), ({"factor": None, **branch}, "objective"),
        ({"kind": type("Other", (WithMomentum,), {"momentum": 0.5})}, "momentum 0.9, and now 0.5"),
    ):  # fmt: skip
        with pytest.raises(UserError, match=said):
            trainer(**changes).train()
    assert trainer().train().global_step == 3


def test_a_scripts_run_resumes_only_under_that_script(settings):
    Ranks(1, _scripts, settings).wait()


def _freezing(settings, folder):
    def trainer(name, *callbacks):
        thaw = At(1, lambda model: model.requires_grad_(True))
        freeze = At(2, lambda model: model.get_input_embeddings().requires_grad_(False))
        made = Trainer(load_recipe(**settings | {"output_dir": folder / name}), [thaw, freeze, *callbacks])
        made.model.model.layers[0].requires_grad_(False)
        return made

    trainer("unbroken").train()
    with pytest.raises(Killed):
        trainer("broken", At(4, kill)).train()
    trainer("broken").train()


def test_a_callback_can_unfreeze_in_bf16_and_what_it_froze_stays_so(settings, model_dir, tmp_path):
    Ranks(1, _freezing, settings | {"bf16": True, "max_steps": 5, "save_steps": 3}, tmp_path).wait()
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    name = "model.layers.0.mlp.up_proj.weight"
    assert not torch.equal(weights_of(tmp_path / "broken")[name], weights_of(model_dir)[name])


def _passed_over(settings):
    def refused(said, change, **changes):
        change((trainer := Trainer(load_recipe(**settings | changes))).model)
        with pytest.raises(UserError, match=said):
            trainer.train()

    refused("lora_modules_to_save", lambda model: model.model.norm.requires_grad_(True), lora_r=2)
    for name in ("model.layers.1", "lm_head", "model.layers.0.mlp"):
        refused(f"hook on {name}", lambda model, name=name: model.get_submodule(name).register_forward_hook(print))
    trainer, calls = Trainer(load_recipe(**settings, lora_r=2, lora_target_modules="all-linear q_proj")), []
    trainer.model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    trainer.train()
    assert calls and len(weights_of(settings["output_dir"])) == 3 * 7 * 2


def test_a_change_to_the_model_acts_or_is_refused(settings):
    Ranks(1, _passed_over, settings).wait()


def _preparing(settings):
    class Reorders(Objective):
        def prepare(self, step, student):
            each = np.split(student.losses(step), np.cumsum([len(d.targets) for d in step.documents])[:-1])
            for order in ([2, 0, 3, 1], [1, 1, 0]):
                documents, wanted = [step.documents[n] for n in order], np.concatenate([each[n] for n in order])
                for other in (student.arrange(documents), dataclasses.replace(step, documents=documents)):
                    np.testing.assert_allclose(student.losses(other), wanted, rtol=1e-4)
            return super().prepare(step, student)

    class Invents(Objective):
        def prepare(self, step, student):
            return dataclasses.replace(super().prepare(step, student), step=self.step)

    Trainer(load_recipe(**settings, max_steps=1), objective=Reorders()).train()

    class Empty(Trainer):
        def get_train_dataloader(self):
            loader = super().get_train_dataloader()
            self.objective.step, steps = loader.dataset.plan(0), loader.dataset
            object.__setattr__(steps, "rows_of", lambda _: [])
            return loader

    class Norm(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            norms.append(torch.stack([p.grad.full_tensor().norm() for p in model.parameters()]).norm())

    norms, own = [], {"output_dir": settings["output_dir"] + "2", "max_steps": 1, "max_grad_norm": 0.01}
    Empty(load_recipe(**settings | own), [Norm()], objective=Invents()).train()
    assert norms == [pytest.approx(0.01, rel=1e-3)]


def test_an_objective_may_reorder_repeat_or_invent_documents(settings):
    Ranks(1, _preparing, settings).wait()


def _killed_branch(settings, folder):
    def run(*callbacks, **changes):
        Trainer(load_recipe(**settings | changes), callbacks).train()

    branch = {"branch_from_checkpoint": settings["output_dir"], "output_dir": folder, "save_steps": 9, "max_steps": 8}
    for callback, changes in ((At(3, kill), {}), (At(5, kill), branch)):
        with pytest.raises(Killed):
            run(callback, **changes)
    run()
    run(**branch)


def test_a_branch_killed_before_its_first_save_starts_from_the_same_place(settings, tmp_path):
    Ranks(1, _killed_branch, settings | {"max_steps": 6, "save_steps": 2}, tmp_path / "branch").wait()
    assert metadata_of(tmp_path / "branch")["resumed_from_step"] == 2
    assert [line["step"] for line in metrics_of(tmp_path / "branch")] == [3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("start", ["init_from_checkpoint", "init_from_adapter"])
def test_a_stage_inherits_the_rope_the_template_and_the_stop_ids(cli, settings, model_dir, tmp_path, start):
    chats, data, template = (
        write_jsonl(tmp_path / "c.jsonl", book_chats(1, 2)),
        tmp_path / "data",
        TEMPLATES / "llama3.jinja",
    )
    cli("pack", chats, "--tokenizer", model_dir, "--max_length", 512, "--output_dir", data, "--chat_template", template)
    own = {"tokenized_mds_train": data, "config_overrides": "rope_theta=77", "max_steps": 1}
    cli("train", *flags(settings | own | ({"lora_r": 2} if "adapter" in start else {})))
    for name, told, theta in (("same", {}, 77), ("told", {"config_overrides": "rope_theta=88"}, 88)):
        cli("train", *flags(settings | {start: tmp_path / "run", "output_dir": (stage := tmp_path / name), **told}))
        assert json.loads((stage / "config.json").read_text())["rope_theta"] == theta
        assert (stage / "chat_template.jinja").read_text() == template.read_text()
        assert 6 in json.loads((stage / "generation_config.json").read_text())["eos_token_id"]  # <|eot|>


def _new_trainers(settings, folder):
    def new(**changes):
        return Trainer(load_recipe(**settings | changes))

    with pytest.raises(Killed):
        Trainer(load_recipe(**settings), [At(3, kill)]).train()
    (trainer := new()).evaluate()
    trainer.save_model(folder / "stopped")
    saved = load_file(folder / "run/checkpoint-2/model-00000.safetensors")
    assert all(torch.equal(x, saved[f"weight/{name}"]) for name, x in weights_of(folder / "stopped").items())
    only = new(do_train=False, resume_from_checkpoint=folder / "run/checkpoint-2", output_dir=folder / "unused")
    assert only.evaluate()["eval_loss"] == pytest.approx(metrics_of(folder / "run")[-1]["eval_loss"])
    new().train()
    new().save_model(folder / "finished")
    torch.testing.assert_close(weights_of(folder / "finished"), weights_of(folder / "run"), rtol=0, atol=0)

    new().save_model(folder / "stopped")  # its own earlier export
    for place, said in ((folder / "finished", "export of another run"), (settings["model_name_or_path"], "made from")):
        with pytest.raises(UserError, match=said):
            new(output_dir=folder / "other", seed=1).save_model(place)


def test_a_new_trainer_saves_and_judges_the_runs_own_weights(settings, tmp_path):
    own = {"save_steps": 2, "eval_steps": 2, "tokenized_mds_validation": settings["tokenized_mds_train"]}
    Ranks(1, _new_trainers, settings | own, tmp_path).wait()


def _overflow(settings):
    def spoil(model):
        model.model.norm.weight.detach().to_local()[0] = torch.inf

    with pytest.raises(RunError, match="weights after step 3 are not finite"):
        Trainer(load_recipe(**settings), [At(3, spoil)]).train()


@pytest.mark.parametrize("save_steps", [0, 1])
def test_weights_that_are_not_finite_are_never_saved(settings, tmp_path, save_steps):
    Ranks(1, _overflow, settings | {"save_steps": save_steps, "save_total_limit": 1}).wait()
    assert metadata_of(tmp_path / "run")["state"] == "failed" and not weights_of(tmp_path / "run")
    assert [path.name for path in tmp_path.glob("run/checkpoint-*")] == ["checkpoint-2"] * save_steps
