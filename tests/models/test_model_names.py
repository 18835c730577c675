"""However a model is named, everything that uses it agrees on its log-probabilities, its template and its stop ids."""

import functools
import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from callbacks import At
from fake_hub import COMMIT, hub
from huggingface_hub import constants
from ranks import train_with
from tiny import TEMPLATES, book_chats, flags, make_model, make_tokenizer, weights_of, write_jsonl

from finetune import Learner, Trainer, UserError, load_recipe
from finetune.cli import main
from finetune.models.opening import open_model
from finetune.support.files import read_lines

TEMPLATE = (TEMPLATES / "llama3.jinja").read_text()  # The base model has another, which ends an answer otherwise.
STOP_IDS = set(make_tokenizer().convert_tokens_to_ids(["</s>", "<|eot|>"]))
METHODS = {"whole": {}, "lora": {"lora_r": 2}, "qlora": {"lora_r": 2, "load_in_4bit": True}}
CHATS = book_chats(1, 2)
PAIRS = [{"prompt": each["messages"][:1], "chosen": "yes", "rejected": "it is false"} for each in CHATS]


@dataclass
class Trained:
    """One trained model, and the ways to name it."""

    folder: Path
    settings: dict

    def name(self, kind):
        return str(self.folder / {"run": "run", "checkpoint": "run/checkpoint-3"}.get(kind, kind))


def stop_before_the_export(_model):
    raise UserError("The run is cut short.")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def make(method, bf16):
        folder = tmp_path_factory.mktemp(method)
        base = make_model(folder / "base", dtype=torch.bfloat16 if bf16 else torch.float32, hidden_size=64)
        for name, records in (("chats", CHATS), ("pairs", PAIRS)):
            source = write_jsonl(folder / f"{name}.jsonl", records)
            options = {"tokenizer": base, "chat_template": TEMPLATES / "llama3.jinja", "output_dir": folder / name}
            assert main(["pack", str(source), *flags(options | {"max_length": 2000, "workers": 1})]) == 0
        settings = {
            "model_name_or_path": base, "tokenized_mds_train": folder / "chats", "output_dir": folder / "run",
            "global_batch_size": 1, "max_steps": 3, "save_steps": 3, "lr_scheduler_type": "constant", "bf16": bf16,
            # At this rate, most updates of whole weights are smaller than bf16 can hold.
            "learning_rate": 5e-5 if method == "whole" else 3e-3, "dataloader_num_workers": 0, **METHODS[method],
        }  # fmt: skip
        Trainer(load_recipe(**settings)).train()
        longer = settings | {"output_dir": folder / "unfinished", "max_steps": 5}
        train_with(longer, At(4, stop_before_the_export), ok=False)
        assert main(["export", str(folder / "run/checkpoint-3"), "--output_dir", str(folder / "export")]) == 0
        return Trained(folder, settings)

    return make


@pytest.fixture
def on_the_hub(tmp_path, monkeypatch):
    """Return a function that puts a folder into the Hub's cache, and gives its name there."""
    with hub() as (address, _):
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

        def publish(folder):
            shutil.copytree(folder, tmp_path / "hub/models--lab--trained/snapshots" / COMMIT)
            (tmp_path / "hub/models--lab--trained/refs").mkdir()
            (tmp_path / "hub/models--lab--trained/refs/main").write_text(COMMIT)
            return "lab/trained"

        yield publish


def first_step(settings, folder, **changes):
    """Return the Trainer of a run of one step that changes nothing, and that step's metrics."""
    kept = {key: settings[key] for key in ("tokenized_mds_train", "global_batch_size", "bf16")}
    own = {"output_dir": folder, "max_steps": 1, "learning_rate": 0, "save_steps": 0, "dataloader_num_workers": 0}
    trainer = Trainer(load_recipe(**kept | own | changes))
    trainer.train()
    return trainer, trainer.state.log_history[0]


def case(method, bf16, kind):
    is_quick = (method, bf16, kind) in [
        ("whole", True, "unfinished"), ("lora", False, "run"), ("lora", True, "hub"), ("qlora", False, "checkpoint"),
    ]  # fmt: skip
    return pytest.param(method, bf16, kind, marks=[] if is_quick else [pytest.mark.slow])


KINDS = ["run", "checkpoint", "unfinished", "export", "hub"]
CASES = [case(method, bf16, kind) for method in METHODS for bf16 in (False, True) for kind in KINDS]


@pytest.mark.parametrize(("method", "bf16", "kind"), CASES)
def test_every_user_of_a_name_gets_the_model_that_was_trained(cli, trained, on_the_hub, tmp_path, method, bf16, kind):
    model = trained(method, bf16)
    settings = model.settings
    name = on_the_hub(model.name("export")) if kind == "hub" else model.name(kind)
    exact = 1e-5
    # In bf16, decoding rounds at other places than training does. The weights are compared exactly below.
    decoding = 0.01 if bf16 else exact

    # The truth is what the run's own settings compute from its checkpoint, as a new stage does.
    as_stage = {"model_name_or_path": settings["model_name_or_path"], **METHODS[method]}
    _, untrained = first_step(settings, tmp_path / "untrained", **as_stage)
    as_stage["init_from_checkpoint"] = model.name(kind if kind in ("checkpoint", "unfinished") else "run")
    stage, wanted = first_step(settings, tmp_path / "stage", **as_stage)
    assert wanted["loss"] < untrained["loss"] - 0.02

    fresh, found = first_step(settings, tmp_path / "fresh", model_name_or_path=name)
    assert found["loss"] == pytest.approx(wanted["loss"], rel=exact)

    _, found = first_step(settings, tmp_path / "student", **as_stage, objective="distill", teacher_name_or_path=name)
    assert found["loss"] == pytest.approx(0, abs=2e-5 if bf16 else 1e-6)
    as_dpo = as_stage | {"objective": "dpo", "tokenized_mds_train": model.folder / "pairs"}
    for folder, reference in (("dpo", None), ("dpo_named", name)):
        _, found = first_step(settings, tmp_path / folder / "run", **as_dpo, reference_name_or_path=reference)
        assert found["loss"] == pytest.approx(math.log(2), abs=1e-5)

    asking = [
        "--data",
        model.folder / "chats.jsonl",
        "--max_new_tokens",
        4,
        "--dtype",
        "bfloat16" if bf16 else "float32",
    ]
    summary = json.loads(cli("eval", name, *asking, "--output_dir", tmp_path / "eval", "--json"))
    assert summary["model"]["loss"] == pytest.approx(wanted["loss"], rel=decoding)
    cli("generate", name, *asking, "--output", tmp_path / "replies.jsonl")

    learner = Learner(name, bf16=bf16)
    examples = [{"input_ids": ids.tolist(), "mask": mask.tolist()} for ids, mask in stage._run.train[0].documents(0)]
    assert -torch.cat(learner.forward(examples)).mean().item() == pytest.approx(wanted["loss"], rel=exact)
    replies = read_lines(tmp_path / "replies.jsonl")
    sampled = torch.cat([torch.tensor(reply["logprobs"])[torch.tensor(reply["mask"]).bool()] for reply in replies])
    torch.testing.assert_close(torch.cat(learner.forward(replies)), sampled, rtol=10 * decoding, atol=0)
    assert replies[0]["input_ids"][:20] == examples[0]["input_ids"][:20]

    asked = open_model(name)
    if method == "whole":
        loaded = asked.load(torch.device("cpu"), torch.bfloat16 if bf16 else torch.float32)
        torch.testing.assert_close(dict(loaded.named_parameters()), weights_of(model.name("run")), rtol=0, atol=0)
    assert {each.chat_template for each in (asked.tokenizer, learner.tokenizer, fresh.processing_class)} == {TEMPLATE}
    served = [each.model.generation_config.eos_token_id for each in (learner, fresh, stage)]
    assert [set(ids) for ids in (asked.stop_ids, *served)] == [STOP_IDS] * 4


def test_a_checkpoint_is_used_with_the_weights_of_its_export_also_in_fp32(trained):
    model = trained("whole", True)
    loaded = open_model(model.name("checkpoint")).load(torch.device("cpu"), torch.float32)
    exported = {name: weight.float() for name, weight in weights_of(model.name("run")).items()}
    torch.testing.assert_close(dict(loaded.named_parameters()), exported, rtol=0, atol=0)


def test_a_loaded_state_brings_its_template_and_its_stop_ids(trained, tmp_path):
    model = trained("whole", False)
    learner = Learner(model.settings["model_name_or_path"])
    assert learner.tokenizer.chat_template != TEMPLATE
    learner.load_state(model.name("checkpoint"))
    learner.save_model(tmp_path / "model")
    saved = open_model(tmp_path / "model")
    assert learner.tokenizer.chat_template == saved.tokenizer.chat_template == TEMPLATE
    assert set(learner.model.generation_config.eos_token_id) == set(saved.generation["eos_token_id"]) == STOP_IDS


@pytest.mark.parametrize(("saved", "given"), [("lora", "qlora"), ("qlora", "lora")])
def test_an_adapter_does_not_go_on_over_a_base_of_another_precision(trained, tmp_path, saved, given):
    model = trained(saved, False)
    base = model.settings["model_name_or_path"]
    with pytest.raises(UserError, match="load_in_4bit: was"):
        Learner(base, **METHODS[given]).load_state(model.name("checkpoint"))
    as_stage = {"model_name_or_path": base, "init_from_checkpoint": model.name("run"), **METHODS[given]}
    with pytest.raises(UserError, match="load_in_4bit: was"):
        first_step(model.settings, tmp_path / "stage", **as_stage)


def test_a_resumed_stage_never_scores_with_its_parent_s_newer_weights(cli, trained, tmp_path):
    model = trained("whole", False)
    parent = model.settings | {"output_dir": tmp_path / "parent", "max_steps": 5, "save_steps": 1}
    parent |= {"save_total_limit": 1}
    train_with(parent, At(3, stop_before_the_export), ok=False)
    stage = model.settings | {"output_dir": tmp_path / "stage", "save_steps": 1, "objective": "dpo"}
    stage |= {"init_from_checkpoint": tmp_path / "parent", "tokenized_mds_train": model.folder / "pairs"}
    train_with(stage, At(2, stop_before_the_export), ok=False)

    cli("train", *flags(parent))  # The parent goes on, and deletes the checkpoint that the stage began from.
    (scores,) = (path for path in tmp_path.iterdir() if path.name not in ("parent", "stage"))
    scores.rename(tmp_path / "aside")
    assert "has since been deleted" in cli("train", *flags(stage), status=2)
    shutil.rmtree(scores, ignore_errors=True)
    (tmp_path / "aside").rename(scores)
    cli("train", *flags(stage))


def test_a_callback_that_runs_the_model_gets_the_weights_that_training_computes_with(trained, tmp_path):
    model = trained("whole", True)
    learner = Learner(model.name("checkpoint"), bf16=True)
    served = open_model(model.name("run")).load(torch.device("cpu"), torch.bfloat16)
    ids = torch.arange(10, 50)[None]
    with torch.no_grad():
        torch.testing.assert_close(learner.model(input_ids=ids).logits, served(input_ids=ids).logits, rtol=0, atol=0)


def test_eval_keeps_the_hashes_of_weights_in_its_cache_dir(cli, trained, tmp_path):
    model = trained("whole", False)
    asking = ["--data", model.folder / "chats.jsonl", "--max_new_tokens", 1, "--cache_dir", tmp_path / "cache"]
    cli("eval", model.name("export"), *asking, "--output_dir", tmp_path / "eval")
    assert list((tmp_path / "cache/hashes").iterdir())
