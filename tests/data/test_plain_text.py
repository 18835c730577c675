"""Extending a context: plain text and tokens in, mixtures, and the loss by position out."""

import gzip
import json

import numpy as np
import plain
import pytest
import torch
from ranks import train
from tiny import book_rows, flags, make_tokenizer, metrics_of, write_jsonl, write_rows

from finetune import load_recipe
from finetune.data import windows
from finetune.data.shards.reader import Shards
from finetune.run.resolve import resolve

TOKENIZER = make_tokenizer()
BOOKS = {
    f"{name}.txt": " ".join(f"{name} {n * n}" for n in range(60)) + "\né"
    for name in ("a", "b", "The Test of Time", "d")
}


def documents(folder):
    shards = Shards(str(folder), folder.parent / "cache")
    return [(ids.tolist(), mask.tolist()) for row in range(len(shards)) for ids, mask in shards[row].documents(True)]


@pytest.fixture
def pack(cli, model_dir, tmp_path):
    def run(source, *more, **options):
        argv = "--tokenizer", model_dir, "--output_dir", tmp_path / "data", "--overwrite", "--workers", 1
        return cli("pack", source, *argv, "--max_length", 150, *more, **options)

    return run


@pytest.fixture
def books(tmp_path):
    folder = tmp_path / "books"
    folder.mkdir()
    (a, b, c, d), texts = BOOKS, BOOKS.values()
    forms = [
        (a, "utf-8", "\n"),
        (b.replace("txt", "MD"), "utf-16", "\r\n"),
        (c, "utf-8-sig", "\n"),
        (f"{d}.gz", "utf-8", "\n"),
    ]
    for (name, encoding, newline), text in zip(forms, texts, strict=True):
        data = text.replace("\n", newline).encode(encoding)
        (folder / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    (folder / "README.md").write_text("About these books.")
    return folder


def test_books_are_split_with_every_token_kept_and_held_out_whole(cli, pack, books, model_dir, tmp_path):
    assert "--too_long split to keep every token" in pack(books, status=2)
    assert "Use --too_long split" in pack(books, "--too_long", "cut_middle", status=2)
    said = pack(books, "--too_long", "split", "--validation_fraction", 0.25)
    assert "Split 4 of 4" in said and "such as README.md" in said
    (held,) = (json.loads(line)["text"] for line in (tmp_path / "data/validation.jsonl").read_text().splitlines())
    for folder, texts in (("data", set(BOOKS.values()) - {held}), ("data/validation", [held])):
        whole = [[*TOKENIZER.encode(text), 1] for text in texts]
        wanted = [ids[at : at + 150] for ids in whole for at in range(0, len(ids), 150)]
        assert sorted(ids for ids, _ in documents(tmp_path / folder)) == sorted(wanted)

    argv = "eval", model_dir, "--data", tmp_path / "data/validation.jsonl", "--output_dir", tmp_path / "eval"
    found, stock = json.loads(cli(*argv, "--json"))["model"], plain.stock_model(model_dir)
    losses = [-plain.log_probabilities(stock, ids, [1] * len(ids)).detach().numpy() for ids in wanted]
    assert [(span["start"], span["end"]) for span in found["loss_by_position"]] == [(0, 64), (64, 128), (128, 256)]
    for span in found["loss_by_position"]:
        own = np.concatenate([x[max(0, span["start"] - 1) : span["end"] - 1] for x in losses])
        assert (span["loss"], span["tokens"]) == (pytest.approx(own.mean(), rel=1e-5), len(own))
    assert "at positions 64 to 127" in cli(*argv) and found["accuracy"] is None


def test_text_files_that_are_not_data(pack, books, tmp_path):
    write_jsonl(books / "records.jsonl", [{"text": "yes or no"}])
    assert "Which is the data?" in pack(books, status=2)
    for name in ("b.MD", "d.txt.gz"):
        (books / name).unlink()
    pack(books)
    assert len(documents(tmp_path / "data")) == 1, "beside records, a few short text files are notes"
    assert "name it .jsonl" in pack(write_jsonl(tmp_path / "a.txt", [{"text": "yes"}]), status=2)
    (tmp_path / "a.txt").write_text("Prompt\tCompletion\nWho?\tAnn\n", "utf-16")
    assert "name it .tsv" in pack(tmp_path / "a.txt", status=2)
    (tmp_path / "a.txt").write_bytes("café".encode("latin-1"))
    assert "Save it as UTF-8" in pack(tmp_path / "a.txt", status=2)


IDS, ONE = [20, 21, 22, 3], [([20, 21, 22, 3], [0, 0, 1, 1])]


@pytest.mark.parametrize(
    ("record", "wanted"),
    [
        ({"input_ids": IDS, "labels": [-100, -100, 22, 3], "id": 7}, ONE),
        ({"Input_IDs": IDS, "assistant_masks": [False, False, True, True]}, ONE),
        ({"input_ids": [1, *IDS], "completion_mask": [1, 0, 0, 1, 1], "attention_mask": [0, 1, 1, 1, 1]}, ONE),
        ({"input_ids": json.dumps(IDS), "mask": "[0, 0, 1, 1]"}, ONE),
        ({"input_ids": IDS}, [(IDS, [0, 1, 1, 1])]),
        ({"input_ids": IDS, "position_ids": [0, 1, 0, 1]}, [([20, 21], [0, 1]), ([22, 3], [0, 1])]),
        ({"input_ids": IDS, "seq_lengths": [2, 2]}, [([20, 21], [0, 1]), ([22, 3], [0, 1])]),
        ({"input_ids": IDS, "cu_seqlens": [0, 2, 4]}, [([20, 21], [0, 1]), ([22, 3], [0, 1])]),
        ({"input_ids": [IDS, IDS], "mask": [[0, 0, 1, 1]] * 2}, ONE * 2),
        ({"text": "yes or no", "input_ids": IDS, "labels": [-100, -100, 22, 3]}, ONE),
        ({"input_ids": IDS, "response_mask": [0, 0, 1, 1]}, "--ignore response_mask"),
        ({"text": "yes or no", "input_ids": IDS, "prompt_length": 2}, "--ignore prompt_length"),
        ({"input_ids": IDS, "labels": [21, 22, 3, -100]}, "shifted by one"),
        ({"input_ids": IDS, "labels": IDS[:3]}, "has 3 entries"),
        ({"input_ids": IDS, "loss_mask": [0, 2, 1, 1]}, "only 0 and 1"),
        ({"input_ids": IDS, "labels": [-100] * 4}, "no target"),
        ({"input_ids": [20, 9000]}, "the id 9000"),
        ({"input_ids": IDS, "weight": 0.5}, "cannot be weighted"),
    ],
)
def test_tokenized_records(pack, tmp_path, record, wanted):
    said = pack(write_jsonl(tmp_path / "a.jsonl", [record]), status=2 if isinstance(wanted, str) else 0)
    assert wanted in said if isinstance(wanted, str) else documents(tmp_path / "data") == wanted


def _mixture(folder):
    text = [[(np.arange(60) + n, np.arange(60) > 0)] for n in range(60)]
    chats = [[(np.arange(20) + n, np.arange(20) >= 10)] for n in range(60)]
    return [f"{write_rows(folder / 'text', text)}@0.7", f"{write_rows(folder / 'chat', chats)}@0.3"]


@pytest.mark.parametrize("unit", ["rows", "tokens"])
def test_a_mixture_has_the_shares_that_it_shows(cli, settings, tmp_path, unit):
    settings |= {"tokenized_mds_train": _mixture(tmp_path), "mixture_unit": unit, "global_batch_size": 60}
    shares = json.loads(cli("plan", *flags(settings), "--json"))["mixture"]
    assert shares[0][unit] == pytest.approx(0.7, abs=0.012)
    banner, lines = train(settings).output(), metrics_of(tmp_path / "run", None)
    tokens, targets = (sum(line[key] for line in lines) for key in ("tokens", "target_tokens"))
    rows = round(120 * shares[1]["rows"])
    assert (shares[1]["tokens"], shares[1]["targets"]) == pytest.approx((20 * rows / tokens, 10 * rows / targets))
    assert f"{targets / tokens:.2%} of tokens" in banner and f"{shares[1]['targets']:.1%} of targets: " in banner


@pytest.mark.parametrize(("batch", "ranks"), [(2, 1), (8, 2)])
def test_shares_of_targets_are_those_of_each_step_s_loss(settings, model_dir, tmp_path, batch, ranks):
    settings |= {"tokenized_mds_train": _mixture(tmp_path), "mixture_unit": "targets", "global_batch_size": batch}
    settings |= {"max_steps": 3, "learning_rate": 1e-12}
    job, stock = resolve(load_recipe(**settings), 1, 1), plain.stock_model(model_dir)
    assert "70.0% of the loss" in train(settings, ranks).output()
    for step, line in enumerate(metrics_of(tmp_path / "run")):
        means = []
        for number, dataset in enumerate(job.train):
            own = [x for owner, row in job.order.rows(step) if owner == number for x in dataset.documents(row)]
            means.append(-torch.cat([plain.log_probabilities(stock, *x) for x in own]).mean().item())
        assert line["loss"] == pytest.approx(0.7 * means[0] + 0.3 * means[1], rel=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_a_text_in_windows_has_the_tokens_of_the_whole(monkeypatch, seed):
    words = ["the ", "book", "  ", "\n\n", "é", "你好", "🙂", "1234", "<|im_end|>", "says that "]
    parts = np.random.default_rng(seed).choice(words, 9000).tolist()
    text = "".join([*parts[:4000], "thebook" * 2000 * (seed % 2), *parts[4000:]])
    monkeypatch.setattr(windows, "WINDOW", 3000)
    whole = TOKENIZER.backend_tokenizer.encode(text, add_special_tokens=False)
    assert windows.tokenize(TOKENIZER.backend_tokenizer, text).tolist() == np.c_[whole.ids, whole.offsets].tolist()


def test_the_export_says_what_was_changed(settings, tmp_path):
    train(settings | {"max_steps": 1})
    rope = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 131072}}
    stage = {
        "init_from_checkpoint": tmp_path / "run/checkpoint-1",
        "config_overrides": rope,
        "output_dir": tmp_path / "long",
    }
    data = write_rows(tmp_path / "my-books", book_rows(1))
    assert "the data start again" in train(settings | stage | {"tokenized_mds_train": data}).output()
    assert json.loads((tmp_path / "long/tokenizer_config.json").read_text())["model_max_length"] == 524288
    assert all(word in (tmp_path / "long/README.md").read_text() for word in ("run/checkpoint-1", "yarn", "my-books"))
