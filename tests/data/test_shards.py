"""Reading MDS shards, also damaged ones and those of other writers."""

import bz2
import gzip
import json
import random
import shutil
import struct
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import brotli
import cramjam
import numpy as np
import pytest
import zstandard
from tiny import book_rows, flags, write_rows

from finetune import UserError
from finetune.data.columns import MASKS
from finetune.data.shards import reader as shards_module
from finetune.data.shards.mds import write_shards
from finetune.data.shards.mixture import open_dataset, rows_per_epoch
from finetune.data.shards.reader import Shards

CODECS = {
    "zstd:7": zstandard.compress,
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "br": brotli.compress,
    "snappy": lambda data: bytes(cramjam.snappy.compress_raw(data)),
}


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    for shard in index["shards"]:
        change(shard)
    (folder / "index.json").write_text(json.dumps(index))
    return folder


def compressed(folder, codec):
    def change(shard):
        raw = folder / shard["raw_data"]["basename"]
        size = raw.with_suffix(".z").write_bytes(CODECS[codec](raw.read_bytes()))
        shard.update(compression=codec, zip_data={"basename": raw.with_suffix(".z").name, "bytes": size, "hashes": {}})
        raw.unlink()

    return edit_index(folder, change)


def one_row(folder, **columns):
    """Each column is (encoding, bytes)."""
    row = struct.pack(f"<{len(columns)}I", *(len(data) for _, data in columns.values())) + b"".join(
        d for _, d in columns.values()
    )
    folder.mkdir()
    size = (folder / "s.mds").write_bytes(struct.pack("<3I", 1, 12, 12 + len(row)) + row)
    shard = {
        "format": "mds", "samples": 1, "column_names": list(columns), "column_sizes": [None] * len(columns),
        "column_encodings": [kind for kind, _ in columns.values()], "raw_data": {"basename": "s.mds", "bytes": size,
        "hashes": {}},
    }  # fmt: skip
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": [shard]}))
    return folder


@pytest.fixture
def opened(tmp_path):
    return lambda entry, *rest: open_dataset(str(entry), tmp_path / "cache", *rest)


@pytest.mark.parametrize("codec", CODECS)
def test_compressed_shards_unpack_once_under_many_readers(tmp_path, shards_dir, opened, monkeypatch, codec):
    folder, unpacked, real = compressed(write_rows(tmp_path / "z", book_rows()), codec), [], shards_module.unpack
    monkeypatch.setattr(shards_module, "unpack", lambda *arguments: (unpacked.append(arguments[0]), real(*arguments)))
    before, rows = sorted(folder.iterdir()), book_rows()
    order = np.random.default_rng(0).permutation(48) % 12
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda row: Shards(str(folder), tmp_path / "cache")[int(row)], order))
    assert all(np.array_equal(row.ids, rows[number][0][0]) for row, number in zip(found, order, strict=True))
    assert sorted(unpacked) == before[1:] and sorted(folder.iterdir()) == before
    assert opened(folder).index.fingerprint == opened(shards_dir).index.fingerprint


def test_a_missing_extra_is_named(opened, monkeypatch):
    monkeypatch.setitem(sys.modules, "streaming.base.storage.download", None)
    with pytest.raises(UserError, match=r"pip install '.\[streaming\]'"):
        opened("s3://bucket/data")
    with pytest.raises(UserError, match="holds a credential"):
        opened("sftp://me:secret@127.0.0.1/data")


def test_nested_folders_with_no_or_a_wrong_root_index(tmp_path, opened):
    for part in ("a", "b/c"):
        write_rows(tmp_path / "d" / part, book_rows(seed=len(part)))
    assert len(opened(tmp_path / "d").shards) == 24
    shutil.copy(tmp_path / "d/a/index.json", tmp_path / "d")  # its paths lack the sub-folder
    assert len(opened(tmp_path / "d").shards) == 24
    edit_index(tmp_path / "d", lambda shard: shard["raw_data"].update(basename="a/" + shard["raw_data"]["basename"]))
    assert len(opened(tmp_path / "d").shards) == 24  # it leaves one out
    shutil.rmtree(tmp_path / "d/a")
    with pytest.raises(UserError, match=r"a/shard.00000.mds is missing"):
        opened(tmp_path / "d")


def test_short_and_corrupt_shards_are_named_at_start(tmp_path, opened):
    shard = write_rows(tmp_path / "d", book_rows()) / "shard.00001.mds"
    opened(tmp_path / "d")
    data = shard.read_bytes()
    shard.write_bytes(data[:-1])
    with pytest.raises(UserError, match=r"shard.00001.mds has \d+ bytes"):
        opened(tmp_path / "d")
    shard.write_bytes(data[:-1] + b"\x07")
    with pytest.raises(UserError, match=r"shard.00001.mds is corrupt"):
        opened(tmp_path / "d")


@pytest.mark.parametrize(
    ("ids", "indices", "mask", "message"),
    [
        ([1, 2, 3], [[0, 4]], [1, 1, 1], "outside the row's 3 tokens"),
        ([1, 2, 3], [[0, 2], [1, 3]], [1, 1, 1], "overlap"),
        ([1, 2, 3], [[0, 3]], [1, 1], "'mask' should be 3 numbers"),
        ([1, 2, 331], [[0, 3]], [1, 1, 1], "331 is beyond the model's vocabulary"),
    ],
)
def test_a_bad_row_is_named(cli, settings, tmp_path, ids, indices, mask, message):
    rows = [([1, 2], [[0, 2]], [0, 1]), (ids, indices, mask)]
    write_shards(tmp_path / "d", [tuple(map(np.array, row)) for row in rows])
    output = cli("train", *flags(settings | {"tokenized_mds_train": tmp_path / "d"}), status=2)
    assert "shard.00000.mds, row 1" in output and message in output


def test_pickles_are_never_loaded_and_widths_never_guessed(tmp_path, opened):
    bomb = f"cos\nmkdir\n(V{tmp_path}/ran\ntR.".encode()
    dataset = opened(one_row(tmp_path / "a", extra=("pkl", bomb), input_ids=("json", b"[5, 6, 7]")))
    assert [(ids.tolist(), mask.tolist()) for ids, mask in dataset.shards[0].documents(dataset.use_mask)] == [
        ([5, 6, 7], [False, True, True])
    ]
    with pytest.raises(UserError, match="no 'mask' column"):
        opened(tmp_path / "a", True)
    with pytest.raises(UserError, match="'indices' is pickled"):
        opened(one_row(tmp_path / "b", indices=("pkl", bomb), input_ids=("json", b"[5]")))
    with pytest.raises(UserError, match="raw bytes"):
        opened(one_row(tmp_path / "c", input_ids=("bytes", bytes(8))))
    assert not (tmp_path / "ran").exists()


def test_repeats_and_shares(tmp_path, opened):
    a, b = write_rows(tmp_path / "a@1", book_rows()), write_rows(tmp_path / "b", book_rows(2))
    assert rows_per_epoch([opened(a), opened(f"{b}#2")]) == [12, 16]
    assert rows_per_epoch([opened(f"{a}@1"), opened(f"{b}@2")]) == [7, 13]
    for entries, message in (
        ([f"{a}@1", b], "a share, or none"),
        ([f"{a}@1", f"{b}@1e-9"], "no rows"),
        ([f"{b}#0"], "positive"),
    ):
        with pytest.raises(UserError, match=message):
            rows_per_epoch([opened(entry) for entry in entries])


def _mutated(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = _mutated(value[key], rng)
        return value
    return rng.choice(
        [
            None,
            -1,
            0,
            1,
            2**31,
            2**39,
            2**70,
            1.5,
            "",
            "../x",
            "\0",
            "x" * 999,
            "ndarray:int8:-1,9",
            "ndarray",
            "json",
            "gz",
            [],
            {},
        ]
    )


def test_fuzzed_shards_give_only_clear_errors(tmp_path, opened):
    def unhashed(name):
        return edit_index(
            write_rows(tmp_path / name, book_rows(1, 3, 8)), lambda shard: shard["raw_data"].update(hashes={})
        )

    originals, refused = [unhashed("raw")] * 5 + [compressed(unhashed(codec[:2]), codec) for codec in CODECS], 0
    tracemalloc.start()
    for seed in range(800):
        rng = random.Random(seed)
        folder = shutil.copytree(rng.choice(originals), tmp_path / str(seed))
        path = rng.choice(sorted(folder.iterdir()))
        data = bytearray(path.read_bytes())
        if path.suffix == ".json" and rng.random() < 0.8:
            data = json.dumps(_mutated(json.loads(data), rng)).encode()
        else:
            for _ in range(rng.choice([1, 4, 30])):
                data[rng.randrange(rng.choice([24, len(data)]))] = rng.choice([0, 255, rng.randrange(256)])
        path.write_bytes(data)
        try:
            opened(folder)
        except UserError as error:
            assert str(folder) in str(error)
            refused += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refused > 500 and peak < 64 * 2**20


@pytest.mark.parametrize(
    ("columns", "wanted"),
    [
        ({"labels": [-100, -100, 7, 8]}, [([5, 6, 7, 8], [0, 0, 1, 1])]),
        *(({name: [0, 0, 1, 1]}, [([5, 6, 7, 8], [0, 0, 1, 1])]) for name in MASKS),
        ({"loss_mask": [0, 1, 1, 1], "attention_mask": [1, 1, 1, 0]}, [([5, 6, 7], [0, 1, 1])]),
        ({"position_ids": [0, 1, 0, 1]}, [([5, 6], [0, 1]), ([7, 8], [0, 1])]),
    ],
)
def test_other_writers_columns_are_read_as_pack_reads_them(tmp_path, opened, columns, wanted):
    stored = {name: ("json", json.dumps(x).encode()) for name, x in (columns | {"input_ids": [5, 6, 7, 8]}).items()}
    assert [
        (ids.tolist(), mask.tolist()) for ids, mask in opened(one_row(tmp_path / "a", **stored)).documents(0)
    ] == wanted


@pytest.mark.parametrize("name", ["units", "prefix_units"])
def test_units_under_either_name(tmp_path, opened, name):
    columns = {
        "input_ids": ("json", b"[5, 6, 7, 8]"),
        "indices": ("json", b"[[0, 2], [2, 4]]"),
        name: ("json", b"[3, 3]"),
    }
    assert opened(one_row(tmp_path / "a", **columns)).shards[0].units.tolist() == [3, 3]
