"""What is not ours is never destroyed, and what is whole is always usable."""

import json
import os
import shlex
import shutil

import plain
import pytest
import torch
from callbacks import StopAt
from safetensors.torch import load_file, save_file
from tiny import (
    assert_same_run,
    book_chats,
    book_rows,
    flags,
    make_model,
    make_tokenizer,
    weights_of,
    write_jsonl,
    write_rows,
)
from transformers import AutoTokenizer, TrainerCallback

from finetune import Trainer, UserError, load_recipe
from finetune.models.shards import local
from finetune.models.weight_files import WeightFiles
from finetune.run.folder import RunFolder
from finetune.support.errors import RunError
from finetune.support.files import read_json

pytestmark = pytest.mark.core


@pytest.fixture
def go(settings):
    def train(*callbacks, **changes):
        Trainer(load_recipe(**settings | {"save_steps": 1, "dataloader_num_workers": 0} | changes), callbacks).train()

    return train


class Does(TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 2:
            self.action(model)


def test_another_runs_checkpoint_takes_nothing_from_a_folder(go, tmp_path):
    go(StopAt(2), output_dir=tmp_path / "other", seed=1)
    go(StopAt(2), output_dir=tmp_path / "twin")
    go(StopAt(1))
    with pytest.raises(UserError, match="holds another run"):
        go(resume_from_checkpoint=tmp_path / "other/checkpoint-2", seed=1, save_total_limit=1)
    go(resume_from_checkpoint=tmp_path / "twin/checkpoint-2", save_total_limit=1)
    assert {path.name for path in tmp_path.glob("run/*checkpoint-*")} == {"superseded-checkpoint-1", "checkpoint-3"}
    stray = Does(lambda _: shutil.copytree(tmp_path / "other/checkpoint-1", tmp_path / "twin/checkpoint-0"))
    shutil.rmtree(tmp_path / "twin/checkpoint-2")
    go(stray, output_dir=tmp_path / "twin", save_total_limit=1)
    assert {path.name for path in tmp_path.glob("twin/checkpoint-*")} == {"checkpoint-0", "checkpoint-3"}


def test_the_export_leaves_the_users_files(go, tmp_path):
    run, mine = tmp_path / "run", ("model-keep.safetensors", "README.md", "tokenizer.json")
    go(Does(lambda _: [(run / name).write_text("mine") for name in mine]))
    assert [(run / name).read_text() for name in (*mine[:2], "kept-tokenizer.json")] == ["mine"] * 3
    assert "base model" in (run / "README.long-finetune.md").read_text() and AutoTokenizer.from_pretrained(run)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_damaged_export_is_made_again(go, tmp_path, capsys, name):
    go()
    whole = (path := tmp_path / "run" / name).read_bytes()
    for damage in (path.unlink, lambda: os.truncate(path, len(whole) // 2)):
        damage()
        go()
        assert path.read_bytes() == whole and "exported again" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "run/checkpoint-3")
    path.unlink()
    with pytest.raises(UserError, match="its last checkpoint is gone too"):
        go()


def test_data_that_changes_under_a_run_stops_it(go, tmp_path):
    data = write_rows(tmp_path / "data", book_rows())
    go(Does(lambda _: write_rows(data, book_rows())), tokenized_mds_train=data, output_dir=tmp_path / "same")
    swapped = [[(ids[::-1], mask)] for ((ids, mask),) in book_rows()]
    with pytest.raises(UserError, match="has changed since this run opened it"):
        go(Does(lambda _: write_rows(data, swapped)), tokenized_mds_train=data)
    go(tokenized_mds_train=write_rows(data, book_rows()))
    assert_same_run(tmp_path / "run", tmp_path / "same")


def test_a_path_is_not_taken_for_a_secret(cli, go, tmp_path):
    run = tmp_path / "pad_token=eos,token=x"
    go(output_dir=run, run_name="pad_token=eos hf_token=abc")
    assert load_recipe(run / "recipe.yaml").run_name == "pad_token=eos hf_token=<hidden>"
    assert "already finished" in cli("train", "--recipe", run / "recipe.yaml")


@pytest.mark.parametrize("content", [None, "", "{}", '{"format": "long-finetune/run"}'])
def test_whole_checkpoints_outlive_the_metadata(cli, go, tmp_path, content):
    go(output_dir=tmp_path / "unbroken")
    go(StopAt(2))
    metadata = tmp_path / "run/metadata.json"
    metadata.unlink() if content is None else metadata.write_text(content)
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write("\0\0\0\n")
    report = cli("report", tmp_path)
    assert "unknown" in report and "finished" in report
    go()
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    (tmp_path / "run/recipe.yaml").write_text("[")
    assert "unreadable" in cli("report", tmp_path, "--html", tmp_path / "a.html", "--csv", tmp_path / "a.csv")


def test_metadata_that_comes_or_goes_while_it_is_read_is_no_fault(tmp_path, monkeypatch):
    def read_while_it_is_away(path):
        path.unlink()
        try:
            return read_json(path)
        finally:
            path.touch()

    folder = RunFolder(tmp_path)
    folder.metadata_file.mkdir()
    with pytest.raises(UserError, match="Is a directory"):
        folder.metadata()
    folder.metadata_file.rmdir()
    folder.metadata_file.touch()
    monkeypatch.setattr("finetune.run.folder.read_json", read_while_it_is_away)
    assert folder.metadata() == {}


def test_the_advice_after_a_nan_works_as_printed(cli, go, settings, tmp_path):
    own = {"output_dir": tmp_path / "a run", "tokenized_mds_train": write_rows(tmp_path / "my data", book_rows())}
    poison = Does(lambda model: local(model.lm_head.weight).fill_(torch.nan))
    poison.on_step_begin, poison.on_step_end = poison.on_step_end, lambda *_, **__: None  # after the save
    with pytest.raises(RunError) as failure:
        go(poison, **own)
    lines = str(failure.value).splitlines()
    assert "An example" in cli(*shlex.split(lines[1], comments=True)[1:])
    advice = shlex.split(lines[-1].partition("with: ")[2])
    assert advice[-1].endswith("checkpoint-2")
    assert "Finished" in cli("train", *flags(settings | own), *advice)


def test_the_weights_are_those_that_transformers_loads(tmp_path):
    folder = make_model(tmp_path / "model")
    old = weights_of(make_model(tmp_path / "old", seed=1))
    save_file(old, folder / "model-00001-of-00001.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(old, "model-00001-of-00001.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    stock = plain.stock_model(folder)
    assert torch.equal(WeightFiles(folder).check(stock).read("lm_head.weight", slice(0, 9)), stock.lm_head.weight[:9])


@pytest.fixture
def packed(cli, tmp_path):
    def pack(model, records):
        source = write_jsonl(tmp_path / "a.jsonl", records)
        cli("pack", source, "--tokenizer", model, "--max_length", 999, "--output_dir", tmp_path / "data", "--overwrite")
        return {"model_name_or_path": model, "tokenized_mds_train": tmp_path / "data"}

    return pack


def test_named_templates_and_added_tokens_survive_the_export(cli, go, packed, tmp_path):
    model, tokenizer = make_model(tmp_path / "model"), make_tokenizer()
    tokenizer.chat_template = {
        "default": tokenizer.chat_template,
        "tool_use": "{{ tools | tojson }}" + tokenizer.chat_template,
    }
    tokenizer.add_tokens(["<page>"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|extra|>"]})
    tokenizer.save_pretrained(model)
    go(**packed(model, [record | {"tools": [{"name": "look"}]} for record in book_chats(1, 2)]))
    cli("export", tmp_path / "run", "--output_dir", tmp_path / "again")
    for loaded in map(AutoTokenizer.from_pretrained, (tmp_path / "run", tmp_path / "again")):
        assert loaded.chat_template == tokenizer.chat_template and "<|extra|>" in loaded.all_special_tokens
        assert loaded("a<page><|extra|>").input_ids == tokenizer("a<page><|extra|>").input_ids


def test_untrained_turn_markers_are_named(go, packed, tmp_path, capsys):
    model = make_model(tmp_path / "model")
    go(**(data := packed(model, book_chats(1, 2))))
    assert "untrained" not in capsys.readouterr().err
    weights, (start, end, unused) = load_file(model / "model.safetensors"), (2, 3, 9)
    weights["model.embed_tokens.weight"][start] *= 1e-9
    weights["model.embed_tokens.weight"][end] = weights["model.embed_tokens.weight"][unused]
    save_file(weights, model / "model.safetensors")
    go(**data, output_dir=tmp_path / "base")
    assert "The data uses <|im_start|>, <|im_end|>, whose embeddings look untrained" in capsys.readouterr().err


def test_a_rank_that_fails_second_does_not_erase_the_cause(go, tmp_path, monkeypatch):
    go(StopAt(1))
    first, second = RunFolder(tmp_path / "run"), RunFolder(tmp_path / "run")
    write = second._write

    def overtaken(metadata):
        first.fail(0, "the cause")
        write(metadata)

    monkeypatch.setattr(second, "_write", overtaken)
    second.update(state="failed")
    assert first.metadata()["failure"]["cause"] == "the cause"
