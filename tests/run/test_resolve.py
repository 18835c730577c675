"""`plan` and `train` resolve equal runs, and so does every way into the Trainer."""

import json

import pytest
from plain_objectives import pair_rows, rollout_rows, write_rated
from planning import assert_planned_as_trained
from safetensors.torch import load_file, save_file
from tiny import book_chats, book_rows, flags, make_model, with_markers, write_jsonl, write_rows

from finetune import Trainer, load_recipe
from finetune.config.files import SHIPPED
from finetune.support import host


@pytest.mark.parametrize("name", sorted(path.name for path in SHIPPED.glob("*.yaml")))
def test_every_shipped_recipe(model_dir, tmp_path, name):
    recipe = load_recipe(name)
    if recipe.objective in ("dpo", "policy_gradient"):
        data = write_rated(tmp_path / "data", (pair_rows if recipe.objective == "dpo" else rollout_rows)(0))
    else:
        data = write_rows(tmp_path / "data", with_markers(book_rows(4, 16, 40)))
    changes = {"model_name_or_path": model_dir, "output_dir": tmp_path / "run", "seq_parallel_size": 1}
    changes |= {"tokenized_mds_train": data, "tokenized_mds_validation": data, "report_to": "none"}
    if recipe.data:
        (tmp_path / "one.txt").write_text("the book says that it is true")
        record = {"document": "one.txt", "question": "is it?", "answer": "yes", "teacher_prompt": "so is it?"}
        changes |= {"data": write_jsonl(tmp_path / "data.jsonl", [record]), "documents": tmp_path}
        changes["bf16"] = True  # The plan is for a GPU and would choose this, where the Trainer is on a CPU.
        del changes["tokenized_mds_train"], changes["tokenized_mds_validation"]
    if recipe.teacher_name_or_path:
        changes["teacher_name_or_path"] = make_model(tmp_path / "teacher", seed=1)
    if recipe.alora_invocation_string:
        changes["alora_invocation_string"] = "<|im_start|><|im_end|>"
    assert_planned_as_trained(Trainer(load_recipe(name, **changes)), recipe=name, **changes)


def test_the_plan_counts_the_tables_that_untrained_markers_need(cli, settings, tmp_path):
    base = make_model(tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    weights["model.embed_tokens.weight"][2:4] = 0
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    chats = write_jsonl(tmp_path / "chats.jsonl", book_chats())
    cli("pack", chats, "--tokenizer", base, "--output_dir", tmp_path / "data", "--max_length", 800)
    settings |= {"model_name_or_path": base, "tokenized_mds_train": tmp_path / "data", "lora_r": 2}
    trainer = Trainer(load_recipe(**settings))
    assert trainer._run.spec.adapter.settings["modules_to_save"]
    assert_planned_as_trained(trainer, **settings)

    (base / "model.safetensors").unlink()
    plan = json.loads(cli("plan", *flags(settings), "--gpus", 1, "--json"))
    assert any("The weights are not at hand" in text for text in plan["suggestions"])


def test_a_checkpoint_that_is_given_to_train_keeps_the_chunks_that_were_chosen(settings, tmp_path, monkeypatch):
    data = write_rows(tmp_path / "long", book_rows(1, 2, 3000))
    settings |= {"tokenized_mds_train": data, "global_batch_size": 1, "save_steps": 1}
    monkeypatch.setattr(host, "memory", lambda: 3 * 4_800_000)
    first = Trainer(load_recipe(**settings))
    first.train()
    second = Trainer(load_recipe(**settings | {"output_dir": tmp_path / "second"}))
    second.train(tmp_path / "run/checkpoint-1")
    assert first._learner.planner.chunk_tokens and second._learner.planner == first._learner.planner
    assert second.state.log_history[-1]["loss"] == first.state.log_history[-1]["loss"]
