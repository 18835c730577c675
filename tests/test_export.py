import json
import shutil

import plain
import pytest
import torch
from ranks import train
from tiny import TEMPLATES, book_chats, make_model, weights_of, write_jsonl
from transformers import AutoTokenizer

from finetune.cli import main
from finetune.runs.checkpoints import named_checkpoint
from finetune.training.export import export_checkpoint

pytestmark = pytest.mark.core


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained from a bf16 base, which is then deleted, on data with a template of its own."""
    folder = tmp_path_factory.mktemp("export")
    model, chats = make_model(folder / "base", dtype=torch.bfloat16), write_jsonl(folder / "a.jsonl", book_chats(2, 2))
    packing = [
        "pack",
        chats,
        "--tokenizer",
        model,
        "--max_length",
        500,
        "--output_dir",
        folder / "data",
        "--chat_template",
        TEMPLATES / "llama3.jinja",
    ]
    assert main(list(map(str, packing))) == 0
    settings = {
        "model_name_or_path": model,
        "tokenized_mds_train": folder / "data",
        "output_dir": folder / "run",
        "fsdp": "full_shard",
    }
    train(settings | {"config_overrides": "rope_theta=5e5", "learning_rate": 1e-3}, 3)
    shutil.rmtree(model)
    return (folder / "run").rename(folder / "moved")


def test_the_final_model_stands_alone(run):
    config, model, tokenizer = (
        json.loads((run / "config.json").read_text()),
        plain.stock_model(run),
        AutoTokenizer.from_pretrained(run),
    )
    assert (config["architectures"], config["rope_theta"], config["torch_dtype"]) == (
        ["LlamaForCausalLM"],
        5e5,
        "bfloat16",
    )
    assert weights_of(run).keys() == model.state_dict().keys() and {x.dtype for x in weights_of(run).values()} == {
        torch.bfloat16
    }
    assert model.generation_config.eos_token_id == tokenizer.convert_tokens_to_ids(["</s>", "<|eot|>"])
    assert (
        tokenizer.chat_template == (TEMPLATES / "llama3.jinja").read_text()
        and "base model" in (run / "README.md").read_text()
    )


def test_exporting_a_checkpoint(cli, run, tmp_path):
    cli("export", run / "checkpoint-2", "--output_dir", tmp_path / "same")
    for path in (tmp_path / "same").iterdir():
        assert path.read_bytes() == (run / path.name).read_bytes(), path.name
    assert "not an empty folder" in cli("export", run, "--output_dir", tmp_path / "same", status=2)
    cli("export", run, "--output_dir", tmp_path / "wide", "--export_dtype", "fp32")
    wide = weights_of(tmp_path / "wide")
    assert all(
        x.dtype == torch.float32 and torch.equal(x.bfloat16(), weights_of(run)[name]) for name, x in wide.items()
    )
    assert not torch.equal(wide["lm_head.weight"], wide["lm_head.weight"].bfloat16().float())


def test_a_large_model_is_split_over_files(run, tmp_path):
    export_checkpoint(named_checkpoint(run), tmp_path, None, limit=20_000)
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 2
    torch.testing.assert_close(
        plain.stock_model(tmp_path).state_dict(), plain.stock_model(run).state_dict(), rtol=0, atol=0
    )


def test_a_damaged_checkpoint_is_not_exported(cli, run, tmp_path):
    copy = shutil.copytree(run / "checkpoint-2", tmp_path / "copy")
    (copy / "model-00001.safetensors").write_bytes(b"")
    assert "is damaged" in cli("export", copy, "--output_dir", tmp_path / "out", status=2)
    assert not (tmp_path / "out").exists()
