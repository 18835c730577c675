"""Exporting a run or a checkpoint, and rounding its weights."""

import json
import logging
import shutil
import types

import plain
import pytest
import torch
from ranks import train
from tiny import TEMPLATES, book_chats, make_model, weights_of, write_jsonl
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoTokenizer

from finetune.cli import main
from finetune.models.checkpoint.format import named_checkpoint
from finetune.models.export.files import ExportPlace, Provenance, write_model
from finetune.models.export.tensors import exported_from, surviving_update
from finetune.models.rounding import Rounding
from finetune.models.shards import Shard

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
        if path.name not in ("README.md", ".export.json"):  # The card of an export has no local paths.
            assert path.read_bytes() == (run / path.name).read_bytes(), path.name
    assert "not an empty folder" in cli("export", run, "--output_dir", tmp_path / "same", status=2)
    cli("export", run, "--output_dir", tmp_path / "wide", "--export_dtype", "fp32")
    cli("export", run, "--output_dir", tmp_path / "nearest", "--export_rounding", "nearest")
    wide, nearest = weights_of(tmp_path / "wide"), weights_of(tmp_path / "nearest")
    assert all(x.dtype == torch.float32 and torch.equal(x.bfloat16(), nearest[name]) for name, x in wide.items())
    assert not torch.equal(nearest["lm_head.weight"], weights_of(run)["lm_head.weight"])
    assert not torch.equal(wide["lm_head.weight"], wide["lm_head.weight"].bfloat16().float())


def test_a_large_model_is_split_over_files(run, tmp_path):
    checkpoint = named_checkpoint(run)
    stored = exported_from(checkpoint)
    provenance = Provenance.of(checkpoint)
    write_model(ExportPlace(tmp_path, tmp_path), stored.tensors(limit=20_000), stored.assets, provenance)
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 2
    torch.testing.assert_close(
        plain.stock_model(tmp_path).state_dict(), plain.stock_model(run).state_dict(), rtol=0, atol=0
    )


def test_a_damaged_checkpoint_is_not_exported(cli, run, tmp_path):
    copy = shutil.copytree(run / "checkpoint-2", tmp_path / "copy")
    (copy / "model-00001.safetensors").write_bytes(b"")
    assert "is damaged" in cli("export", copy, "--output_dir", tmp_path / "out", status=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_keeps_a_small_update_and_leaves_the_rest_exact(dtype):
    random = torch.Generator().manual_seed(0)
    start = (0.02 * torch.randn(1501, 999, generator=random)).to(dtype).float()
    update = 1e-6 * torch.randn(start.shape, generator=random).sign()
    update[::2] = 0
    rounding, trained = Rounding(dtype), start + update
    rounded = rounding.apply("w", trained)
    assert torch.equal(rounded[::2].float(), start[::2])
    assert float(((rounded.float() - start) * update).sum() / update.square().sum()) == pytest.approx(1, abs=0.04)
    assert float(((trained.to(dtype).float() - start) * update).sum() / update.square().sum()) < 0.3
    up, down = (torch.nextafter(rounded, torch.full_like(rounded, end)).float() for end in (torch.inf, -torch.inf))
    assert ((down < trained) & (trained < up)).all(), "each value goes to one of its two neighbours"

    shape, width = tuple(trained.shape), trained.shape[1]
    rows = (0, 3), (3, 1100), (1100, 1100), (1100, 1501)
    parts = [rounding.apply("w", trained[a:b], Shard(shape, (a, 0), (b - a, width))) for a, b in rows]
    assert torch.equal(rounding.apply("w", trained[3:9, 5:20], Shard(shape, (3, 5), (6, 15))), rounded[3:9, 5:20])
    assert torch.equal(torch.cat(parts), rounded)
    assert not torch.equal(rounding.apply("v", trained), rounded)


def test_a_float16_model_in_bf16_keeps_its_update_at_its_true_size():
    trained = torch.full((2000, 1000), 1 + 2**-14)
    in_float16 = Rounding(torch.float16).apply("w", trained)
    assert (Rounding(torch.bfloat16).apply("w", in_float16).double() - 1).mean() == pytest.approx(2**-14, rel=0.05)


def test_the_noise_of_the_rounding_never_changes():
    halfway = torch.full((16,), 1 + 2**-8)
    assert "".join(str(int(x > 1)) for x in Rounding(torch.bfloat16).apply("w", halfway)) == "1001101111000001"


def test_the_tokenizer_loads_without_the_mistral_advice(run, tmp_path, caplog, monkeypatch):
    """transformers gives it only for a vocabulary of over 100,000 tokens."""
    copy = shutil.copytree(run, tmp_path / "copy")
    tokenizer = json.loads((copy / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"filler{n}": n for n in range(len(vocabulary), 100_100)}
    (copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    AutoTokenizer.from_pretrained(copy)
    assert "fix_mistral_regex" not in caplog.text
    config = json.loads((copy / "config.json").read_text())
    del config["transformers_version"]
    (copy / "config.json").write_text(json.dumps(config | {"model_type": "mistral"}))
    AutoTokenizer.from_pretrained(copy)
    assert "fix_mistral_regex" in caplog.text, "this test would not see the advice"


def test_the_update_is_measured_in_pieces():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not function.is_view:
                self.size = max(self.size, result.numel())
            return result

    start = torch.randn(5000, 1000, generator=torch.Generator().manual_seed(0)).bfloat16()
    trained, rounding = start.float() + 1e-4, Rounding(torch.bfloat16)
    with Largest() as largest:
        alone = types.SimpleNamespace(gather=lambda value: [value])
        found = surviving_update({"w": trained}, lambda name, whole, part: start[part.spans], rounding, alone)
    changed = (rounding.apply("w", trained) != start).double().mean()
    assert largest.size <= 2**20 and found["changed"] == pytest.approx(float(changed))
    assert found["along"] == pytest.approx(1, abs=0.02)
