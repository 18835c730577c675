"""Against the real mosaicml-streaming, in the environment of `make test-streaming`."""

import json
import os
import subprocess
import sys
import types

import numpy as np
import pytest
from ranks import ROOT, train
from tiny import assert_same_run, book_rows, flags, write_rows

from finetune import UserError, load_recipe
from finetune.data.shards.mixture import open_dataset
from finetune.run.resolve import resolve

pytestmark = pytest.mark.streaming


def test_the_library_reads_our_shards(tmp_path):
    from streaming import LocalDataset, StreamingDataset

    rows = [a + b for a, b in zip(book_rows(length=300), book_rows(seed=1), strict=True)]
    folder = write_rows(tmp_path / "data", rows)
    copied = StreamingDataset(remote=str(folder), local=str(tmp_path / "copy"), batch_size=1, validate_hash="xxh64")
    for dataset in (LocalDataset(str(folder)), copied):
        assert len(dataset) == len(rows)
        for number, ((first, first_mask), (second, second_mask)) in enumerate(rows):
            found, total = dataset[number], len(first) + len(second)
            assert found["input_ids"].tolist() == [*first, *second] and found["mask"].tolist() == [
                *first_mask,
                *second_mask,
            ]
            assert found["indices"].tolist() == [[0, len(first)], [len(first), total]] and found["length"] == total


@pytest.mark.parametrize("compression", [None, "zstd", "zstd:16", "gz", "bz2", "br", "snappy"])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"])
def test_we_read_the_librarys_shards(tmp_path, dtype, compression):
    from streaming import MDSWriter

    random = np.random.default_rng(0)
    rows = [
        {
            "input_ids": random.integers(0, 127, 300).astype(dtype),
            "mask": random.integers(0, 3, 300).astype(dtype),
            "indices": np.array([[0, 9], [9, 120]], dtype),
        }
        for _ in range(9)
    ]
    forms = {
        "fixed": lambda value: f"ndarray:{dtype}:{','.join(map(str, value.shape))}",
        "typed": lambda value: f"ndarray:{dtype}",
        "free": lambda value: "ndarray",
        "json": lambda value: "json",
    }
    for name, form in forms.items():  # as sub-folders, with no root index
        columns = {key: form(value) for key, value in rows[0].items()} | {"a": "pkl", "j": "int", "z": "str"}
        with MDSWriter(
            out=str(tmp_path / "data" / name),
            columns=columns,
            compression=compression,
            hashes=["sha1"],
            size_limit=9000,
        ) as writer:
            for row in rows:
                writer.write(row | {"a": object, "j": 1, "z": "text"})
    shards = open_dataset(str(tmp_path / "data"), tmp_path / "cache").shards
    assert len(shards) == 36 and shards.check_hashes() == len(shards.shards)
    for number, row in enumerate(rows * 4):
        found = shards[number]
        assert np.array_equal(found.ids, row["input_ids"]) and np.array_equal(found.mask, row["mask"] != 0)
        assert np.array_equal(found.spans, row["indices"])


def test_a_merged_index(tmp_path):
    from streaming.base.util import merge_index

    for part in "ab":
        write_rows(tmp_path / "data" / part, book_rows())
    merge_index(str(tmp_path / "data"), keep_local=True)
    assert len(open_dataset(str(tmp_path / "data"), tmp_path / "cache").shards) == 24


@pytest.fixture
def bucket(monkeypatch, shards_dir):
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    env = {
        "S3_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    client = boto3.client("s3", endpoint_url=endpoint)
    client.create_bucket(Bucket="books")
    for path in shards_dir.iterdir():
        client.upload_file(str(path), "books", f"data/{path.name}")
    yield client
    server.stop()


def test_a_new_run_takes_remote_data_as_it_is_now(bucket, settings, tmp_path):
    remote = settings | {"tokenized_mds_train": "s3://books/data", "cache_dir": tmp_path / "cache"}

    def rows():
        return len(resolve(load_recipe(**remote), 1, 1).train[0].shards)

    assert rows() == 12
    for path in write_rows(tmp_path / "fewer", book_rows(2, seed=1)).iterdir():
        bucket.upload_file(str(path), "books", f"data/{path.name}")
    assert rows() == 8
    bucket.delete_object(Bucket="books", Key="data/index.json")
    assert rows() == 8


def test_training_from_s3_and_then_from_the_cache(bucket, settings, tmp_path):
    remote = settings | {"tokenized_mds_train": "s3://books/data", "cache_dir": tmp_path / "cache"}
    assert train(remote, 2).output().count("Downloading") <= 1
    train(settings | {"output_dir": tmp_path / "local"}, 2)
    assert_same_run(tmp_path / "run", tmp_path / "local")
    bucket.delete_object(Bucket="books", Key="data/shard.00001.mds")
    assert len(open_dataset("s3://books/data", tmp_path / "cache").shards) == 12
    with pytest.raises(UserError, match=r"Cannot download s3://books/data/shard.00001.mds"):
        open_dataset("s3://books/data", tmp_path / "new-cache")


def test_downloads_are_retried(bucket, tmp_path, monkeypatch):
    from streaming.base.storage.download import S3Downloader

    real, calls = S3Downloader.download, []

    def flaky(self, remote, local):
        calls.append(remote)
        if len(calls) == 3:
            raise ConnectionError("dropped")
        real(self, remote, local)

    monkeypatch.setattr(S3Downloader, "download", flaky)
    assert len(open_dataset("s3://books/data", tmp_path).shards) == 12 and calls[2] == calls[3]


PROBE = """
import json, sys, torch, transformers
folder = sys.argv[1]
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
chat = [{"role": "user", "content": " Is it 12345 é?\\n\\n  yes"}]
ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
ids += tokenizer("the book").input_ids
positions = 100_000 + 500 * torch.arange(len(ids))[None]
mask = torch.ones_like(positions)
logits = model(input_ids=torch.tensor([ids]), position_ids=positions, attention_mask=mask).logits[0, -1]
print(json.dumps([transformers.__version__[0], ids, model.generation_config.eos_token_id, logits.tolist()]))
"""


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        (
            "llama",
            {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
            },
        ),
        ("qwen3", {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}),
    ],
)
def test_an_export_of_transformers_5_reads_the_same_under_4(settings, tmp_path, family, rope):
    five = os.environ["PYTHON_WITH_TRANSFORMERS_5"]
    script = f"import sys, tiny, finetune.cli; tiny.make_model({str(tmp_path / 'model')!r}, {family!r}); "
    script += "sys.exit(finetune.cli.main(sys.argv[1:]))"
    own = {"model_name_or_path": str(tmp_path / "model"), "config_overrides": {"rope_theta": 5e5, "rope_scaling": rope}}
    subprocess.run(
        [five, "-c", script, "train", *flags(settings | own)], cwd=ROOT / "tests/helpers", check=True, timeout=300
    )
    old, new = (
        json.loads(subprocess.check_output([python, "-c", PROBE, tmp_path / "run"], timeout=300))
        for python in (sys.executable, five)
    )
    assert (old[0], new[0]) == ("4", "5") and old[1:3] == new[1:3]
    assert old[3] == pytest.approx(new[3], abs=1e-4)


@pytest.mark.streaming
def test_a_missing_file_is_known_by_its_status_and_not_by_its_words():
    from azure.core.exceptions import HttpResponseError, ResourceNotFoundError
    from google.api_core.exceptions import Forbidden, NotFound

    from finetune.data.shards.remote import _is_missing

    answer = types.SimpleNamespace(status_code=404, reason="The specified blob does not exist.", text=lambda: "")
    assert _is_missing(NotFound("No such object")) and _is_missing(ResourceNotFoundError(response=answer))
    assert not any(map(_is_missing, (Forbidden("key not found"), HttpResponseError("host not found"))))
