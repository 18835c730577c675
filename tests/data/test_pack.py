"""`finetune pack`, on files as people save them."""

import csv
import gc
import gzip
import io
import json
import os
import re
import shlex
import sys

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from chats import documents
from ranks import run
from tiny import TEMPLATES, book_chats, chat, flags, make_tokenizer, write_jsonl

from finetune import UserError
from finetune.data.files import sources
from finetune.data.files.inputs import Inputs
from finetune.data.packing import best_fit
from finetune.data.records import record
from finetune.data.records.encoding import Encoder
from finetune.data.records.fields import Fields
from finetune.support.folders import StagedFolder

PAIRS = [('Is it "so"; or not?\nSay, é', "yes"), ("x" * 200_000, "no"), ("1,5", "007")]
RECORDS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(delimiter=",", header=("prompt", "completion"), rows=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def quoted(cells):
    return ['"' + cell.replace('"', '""') + '"' for cell in cells]


def parquet():
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([chat(*pair) for pair in PAIRS]), data)
    return data.getvalue()


FILES = {
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "windows.jsonl": ("\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-16"),
    "unmarked.jsonl": LINES.encode("utf-16-be"),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "frames.jsonl.zst": zstandard.compress(LINES[:9].encode()) + zstandard.compress(LINES[9:].encode()),
    "array.json": json.dumps(RECORDS, indent=1).encode(),
    "one-line.jsonl": json.dumps(RECORDS).encode(),
    "lines.json": LINES.encode(),
    "pretty.json": "".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "a.parquet": parquet(),
    "a.csv": table().encode(),
    "excel.csv": ("My data;\n\n" + table(";", (" Prompt", "COMPLETION ")) + ";\n")
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "spaced.csv": "".join(f"{a}, {b}\n" for a, b in [("prompt", "completion"), *map(quoted, PAIRS)]).encode(),
    "a.tsv": table("\t").encode("utf-16"),
    "chats.csv": table(",", ["messages"], [[json.dumps(chat(*pair)["messages"])] for pair in PAIRS]).encode(),
}


@pytest.fixture
def pack(cli, model_dir, tmp_path):
    def call(*argv, status=0, out="out", max_length=300_000):
        return cli(
            "pack",
            "--tokenizer",
            model_dir,
            "--max_length",
            max_length,
            "--output_dir",
            tmp_path / out,
            *argv,
            status=status,
        )

    return call


def contents(folder):
    """Every byte of a folder, apart from the names and hashes of the input files."""
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    return {name: re.sub(rb'"inputs": \[.*?\n  \]', b"", data, flags=re.DOTALL) for name, data in files.items()}


def test_files_as_people_save_them_give_the_same_bytes(pack, tmp_path):
    pack(write_jsonl(tmp_path / "clean.jsonl", RECORDS), "--workers", 1, out="clean")
    assert [answer for _, answer in documents(tmp_path / "clean")[0]] == [f"{answer}<|im_end|>" for _, answer in PAIRS]
    for name, data in FILES.items():
        (tmp_path / name).write_bytes(data)
        pack(tmp_path / name, "--overwrite")
        assert contents(tmp_path / "out") == contents(tmp_path / "clean"), name


def test_folders_globs_and_named_fields(pack, tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    for name, (question, answer) in zip(("in/a.jsonl", "in/deep/b.jsonl"), PAIRS[::2], strict=True):
        write_jsonl(tmp_path / name, [{"q": question, "a": answer, "text": "no"}])
    for source in (tmp_path / "in", tmp_path / "in/**/*.jsonl"):
        pack(source, "--prompt_field", "q", "--completion-field", "a", "--overwrite")
        assert [answer for _, answer in documents(tmp_path / "out")[0]] == ["yes<|im_end|>", "007<|im_end|>"]
    assert "No data file" in pack(tmp_path / "in", tmp_path / "typo.jsonl", status=2, out="none")


def test_a_tsv_with_no_quoting_keeps_its_quotation_marks(tmp_path):
    rows = [('"Unclosed', "a"), ('"Call me," he said.', '"b"'), ('size 5"', "c")]
    (tmp_path / "a.tsv").write_text("prompt\tcompletion\n" + "".join(f"{q}\t{a}\n" for q, a in rows))
    assert [tuple(r.value.values()) for r in Inputs([str(tmp_path / "a.tsv")], None, Fields())] == rows


def test_parquet_invents_no_arguments(tmp_path):
    rows = [{"call": [{"arguments": {"city": "P"}}]}, {"call": [{"arguments": {"page": 1}}]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert [found.value for found in Inputs([str(tmp_path / "a.parquet")], None, Fields())] == rows


def test_records_are_counted_for_the_progress_bar(tmp_path):
    for name, data in {"a.jsonl": LINES.encode(), "b.parquet": parquet(), "c.csv": table().encode()}.items():
        (tmp_path / name).write_bytes(data)
    known = Inputs([f"{tmp_path}/[ab].*"], None, Fields())
    assert known.count() == len(list(known)) == 6 and Inputs([str(tmp_path)], None, Fields()).count() is None


def test_a_typo_does_not_wait_for_a_download(monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: pytest.fail("downloaded first"))
    with pytest.raises(UserError, match=r"No data file was found at 'typo\.jsonl'"):
        Inputs(["someone/books", "typo.jsonl"], "train", Fields())


def test_saved_and_hub_datasets(pack, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    datasets.DatasetDict(dev=datasets.Dataset.from_list(RECORDS)).save_to_disk(tmp_path / "saved")
    assert "one of: dev" in pack(tmp_path / "saved", status=2)
    pack(tmp_path / "saved", "--split", "dev", out="a")
    # The real loader, on a folder laid out as a Hub repository is.
    (tmp_path / "repo").mkdir()
    write_jsonl(tmp_path / "repo/test.jsonl", RECORDS)
    real = datasets.load_dataset
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, split: real(str(tmp_path / name.partition("/")[2]), split=split)
    )
    pack("someone/repo", "--split", "test", out="b")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "a.jsonl, line 3: it is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "é"}'.encode("latin-1"), "line 2: 'text' is not valid Unicode"),
        ("a.json", b'[\n{"text": "a"},\n{"txt": "b"}\n]', "line 3: its form is not known"),
        ("a.json", b'[\n{"text": "a"},\n', "never closed"),
        ("a.csv", b'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: it has more cells"),
        ("a.csv", b'prompt,completion\na,"b\nc,d\n', "line 2: unexpected end"),
        ("a.csv", b"x,y\n1,2\n", "has no header"),
        ("a.csv", b"messages\n\"[{'role': 'user', 'content': 'a'}]\"\n", "line 2: 'messages' is in Python's spelling"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "is whole"),
        ("a.jsonl.zst", zstandard.compress(LINES.encode())[:-4], "is whole"),
        ("a.parquet", b"PAR1", "as Parquet"),
        ("a.jsonl", b"", "None of the 0 records"),
        ("a.pkl", b"", "type of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named_and_leave_nothing(pack, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    assert message in pack(tmp_path / name, status=2)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_huge_record_is_refused(pack, tmp_path, monkeypatch, name):
    for module in (record, sources):
        monkeypatch.setattr(module, "RECORD_CHARACTERS", 1000)
    (tmp_path / name).write_bytes(
        {"a.jsonl": LINES.encode(), "a.json": FILES["array.json"], "a.csv": FILES["a.csv"]}[name]
    )
    assert "longer than the limit" in pack(tmp_path / name, status=2)


def test_skip_bad_keeps_and_counts_the_rejects(pack, tmp_path):
    assert "Left out 1 bad" in pack(
        write_jsonl(tmp_path / "a.jsonl", [chat("a", "b"), chat("c", "", id=9)]), "--skip_bad"
    )
    (reject,) = map(json.loads, (tmp_path / "out/rejects.jsonl").read_text().splitlines())
    assert reject["place"].endswith("line 2") and reject["record"]["id"] == 9 and "empty answer" in reject["cause"]


def test_too_long(pack, tmp_path):
    source = write_jsonl(
        tmp_path / "a.jsonl", [chat("short", "a"), chat("BEGIN" + "z" * 900 + "END", "answer"), chat("q", "z" * 300)]
    )
    output = pack(source, status=2, max_length=200)
    assert "2 of 3 examples" in output and "The longest has 9" in output and "line 2" in output
    assert "2 too long" in pack(source, "--too_long", "drop", max_length=200)
    assert "without cutting an answer" in pack(
        source, "--too_long", "cut_middle", "--overwrite", status=2, max_length=200
    )
    assert len(documents(tmp_path / "out")) == 1, "a failed pack leaves the old shards"
    pack(source, "--too_long", "cut_middle", "--skip_bad", "--overwrite", max_length=200)
    ((text, answer),) = documents(tmp_path / "out")[1]
    assert (
        "user\nBEGINzz" in text and "zzEND<|im_end|>" in text and answer == "answer<|im_end|>" and text.count("z") < 200
    )


def test_claims_about_a_cut_book_still_share_it(pack, cli, tmp_path):
    book = " ".join(map(str, range(9000)))
    pack(
        write_jsonl(tmp_path / "a.jsonl", [chat(f"{book} {'z' * n}", "a") for n in (1, 2, 3)]),
        "--too_long",
        "cut_middle",
        max_length=12_800,
    )
    assert json.loads(cli("inspect", tmp_path / "out", "--json"))["saving_by_prefix_group_size"]["4"] > 2.9


def test_best_fit():
    assert best_fit([5, 7, 3, 2, 3], 10) == [[1, 2], [0, 4, 3]]


def test_books_stay_together_and_on_one_side(pack, tmp_path):
    records = sorted(book_chats(8, 4), key=lambda record: record["pair"][-1])
    pack(write_jsonl(tmp_path / "a.jsonl", records), "--validation_fraction", 0.25, max_length=1300)
    sides = [documents(tmp_path / name) for name in ("out", "out/validation")]
    books = [[{text[:200] for text, _ in row} for row in side] for side in sides]
    assert [len(side) for side in books] == [6, 2] and len(set().union(*books[0], *books[1])) == 8
    held = [json.loads(line) for line in (tmp_path / "out/validation.jsonl").read_text().splitlines()]
    assert len(held) == 8 and all(record in records for record in held)
    assert all(any(record["messages"][0]["content"] in text for row in sides[1] for text, _ in row) for record in held)


def test_output_is_never_overwritten_unasked(pack, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [chat("a", "b")])
    pack(source)
    assert "--overwrite" in pack(source, status=2)
    (tmp_path / "out/notes.txt").write_text("mine")
    assert "did not write" in pack(source, "--overwrite", status=2)


def test_a_base_model_and_another_tokenizer(cli, settings, tmp_path):
    make_tokenizer(None, "quite other words").save_pretrained(tmp_path / "base")
    argv = [
        "pack",
        write_jsonl(tmp_path / "a.jsonl", book_chats()),
        "--tokenizer",
        tmp_path / "base",
        "--max_length",
        999,
        "--output_dir",
        tmp_path / "out",
    ]
    assert "--chat_template FILE" in cli(*argv, status=2)
    cli(*argv, "--chat_template", TEMPLATES / "llama3.jinja")
    assert "was packed with the tokenizer of" in cli(
        "train", *flags(settings | {"tokenized_mds_train": tmp_path / "out"}), status=2
    )


def test_inspect(pack, cli, tmp_path):
    pack(write_jsonl(tmp_path / "a.jsonl", [*book_chats(2, 4), chat("\x1b[2J", "b")]), max_length=400)
    found = json.loads(cli("inspect", tmp_path / "out", "--json", "--verify"))
    assert (found["rows"], found["documents"], found["prefix_groups"], found["verified"]) == (
        8,
        9,
        3,
        {"hashes": 1, "rows": 8},
    )
    assert (
        sum(bar["documents"] for bar in found["length_histogram"]) == 9
        and found["saving_by_prefix_group_size"]["4"] > 2
    )
    output = cli("inspect", tmp_path / "out")
    assert "[[<answer>FALSE</answer><|im_end|>]]" in output and "tokens ...]" in output
    row = next(n for n, row in enumerate(documents(tmp_path / "out")) if len(row) == 2)
    assert "\\x1b[2J" in cli("inspect", tmp_path / "out", "--row", row, "--document", 1)


def cells(tmp_path, name, text, **options):
    (tmp_path / name).write_text(text)
    return [tuple(found.value.values()) for found in Inputs([str(tmp_path / name)], None, Fields(**options))]


def test_quotes_in_a_tsv_are_never_removed_on_a_guess(tmp_path):
    head = 'prompt\tcompletion\nGreet\t"Hello"\n'
    for other in ("", "a\tb\n", "short\n"):
        with pytest.raises(UserError, match=r'line 2: the quotes in "Hello".*--quoting none'):
            cells(tmp_path, "a.tsv", head + other)
    assert (
        cells(tmp_path, "a.tsv", head, quoting="none")[0][1]
        == cells(tmp_path, "a.tsv", head + 'a\t5"\n')[0][1]
        == '"Hello"'
    )
    assert (
        cells(tmp_path, "a.tsv", head, quoting="csv")[0][1]
        == cells(tmp_path, "a.tsv", head + 'a\t"b\nc"\n')[0][1]
        == "Hello"
    )


def test_a_space_in_the_header_strips_no_indentation(tmp_path):
    assert cells(tmp_path, "a.csv", "prompt, completion\nq,    return\nr,x\n") == [("q", "    return"), ("r", "x")]
    text = 'prompt, completion\nq,     return\nr, "  a,  b"\n'
    with pytest.raises(UserError, match=r"line 2: a cell begins with spaces.*--delimiter ', '"):
        cells(tmp_path, "a.csv", text)
    assert cells(tmp_path, "a.csv", text, delimiter=", ") == [("q", "    return"), ("r", "  a,  b")]


def test_json_as_other_programs_write_it(tmp_path):
    wanted = [("q", "a"), ("r", "b")]
    assert cells(tmp_path, "a.json", '{"prompt": ["q", "r"], "completion": ["a", "b"]}') == wanted
    assert cells(tmp_path, "a.json", '{"prompt": {"0": "q", "7": "r"}, "completion": {"0": "a", "7": "b"}}') == wanted
    assert len(cells(tmp_path, "a.json", json.dumps(chat("q", "a"), indent=1))) == 1
    assert [row[0] for row in cells(tmp_path, "a.json", '[{"text": "a", "x": NaN}, {"text": "b"},\n]')] == ["a", "b"]


@pytest.mark.parametrize(
    "names",
    [
        ("data/train-00000-of-00001", "data/test-00000-of-00001"),
        ("train", "test"),
        ("train/0", "test/0"),
        ("my_training_2", "sub/eval.v1"),
        ("trainset", "testData"),
    ],
)
def test_splits_are_never_mixed(pack, tmp_path, names):
    for name, split in zip(names, ("train", "test"), strict=True):
        path = tmp_path / "in" / f"{name}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([chat("q", split)]), path)
    for source in (tmp_path / "in", tmp_path / "in/**/*.parquet"):
        assert "never mixed" in pack(source, "--overwrite", status=2)
        assert "no split 'dev'" in pack(source, "--split", "dev", "--overwrite", status=2)
        for split in ("train", "test"):
            pack(source, "--split", split, "--overwrite")
            assert [answer for _, answer in documents(tmp_path / "out")[0]] == [f"{split}<|im_end|>"]


def test_a_dataset_card_says_which_files_a_split_has(tmp_path):
    pytest.importorskip("datasets")
    write_jsonl(tmp_path / "a.jsonl", RECORDS[:1])
    write_jsonl(tmp_path / "train.jsonl", RECORDS[2:])
    files = "".join(
        f"  - split: {split}\n    path: {name}.jsonl\n" for split, name in (("train", "a"), ("test", "train"))
    )
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n- config_name: default\n  data_files:\n{files}---\n")
    assert [found.value for found in Inputs([str(tmp_path)], "train", Fields())] == RECORDS[:1]


def values(*names, split=None, **fields):
    return [found.value for found in Inputs(list(map(str, names)), split, Fields(**fields))]


def test_a_card_s_files_are_read_as_they_are_now(tmp_path):
    pytest.importorskip("datasets")
    for number, answer in enumerate(("007", "NA")):
        folder = tmp_path / str(number) / "mine"
        (folder / "data").mkdir(parents=True)
        (folder / "README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: data/*\n---\n")
        (folder / "data/a.csv").write_text(table(rows=[("Who?", answer)]))
        assert values(folder) == [{"prompt": "Who?", "completion": answer}]


@pytest.mark.parametrize(
    ("names", "are_splits"),
    [
        (("wiki.train.txt", "wiki.test.txt"), True),
        (("train/a.md", "test/b.md"), True),
        (("Night Train.txt", "The Test of Time.txt"), False),
        (("intro.md", "testing.md"), False),
        (("a.md", "dev/setup.md"), False),
    ],
)
def test_the_names_of_texts_are_splits_or_titles(tmp_path, names, are_splits):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    if are_splits:
        assert values(tmp_path, split="train") == [{"text": names[0]}]
        with pytest.raises(UserError, match="never mixed"):
            values(tmp_path)
    else:
        assert values(tmp_path) == [{"text": name} for name in names]


def test_a_split_column(tmp_path):
    records = [chat("q", "a", Split=split) for split in ("train", "Test", "train")]
    source = write_jsonl(tmp_path / "a.jsonl", records)
    assert values(source, split="train") == records[::2] and values(source, split="test") == records[1:2]
    with pytest.raises(UserError, match=r"line 2: .* never mixed"):
        values(source)
    assert values(source, ignored=frozenset({"split"})) == records


def test_a_folder_s_links_are_followed_and_its_metadata_is_not_data(tmp_path):
    for name in ("in", "elsewhere"):
        (tmp_path / name).mkdir()
        write_jsonl(tmp_path / name / "a.jsonl", RECORDS[:1])
    (tmp_path / "in/dataset_info.json").write_text("{}")
    (tmp_path / "in/more").symlink_to(tmp_path / "elsewhere")
    assert values(tmp_path / "in") == RECORDS[:1] * 2


def test_overwrite_takes_only_what_pack_wrote(pack, tmp_path):
    source, out = write_jsonl(tmp_path / "a.jsonl", book_chats()), tmp_path / "out"
    out.mkdir()
    (out / "manifest.json").write_text('{"mine": 1}')
    assert "did not write" in pack(source, "--overwrite", status=2)
    (out / "manifest.json").unlink()
    for written in ([], ["--validation_fraction", 0.25]):
        pack(source, "--overwrite", *written)
        if written:
            assert "would be replaced" in pack(out / "validation.jsonl", "--overwrite", status=2)
        write_jsonl(out / "validation.jsonl", RECORDS)
        assert "validation.jsonl" in pack(source, "--overwrite", status=2)
        (out / "validation.jsonl").unlink()


def test_a_rerun_removes_what_a_killed_pack_left(pack, tmp_path):
    source, out = write_jsonl(tmp_path / "a.jsonl", RECORDS[:1]), tmp_path / "out"
    killed = "import sys; from finetune.support.folders import *; StagedFolder(Path(sys.argv[1]), set, []); os._exit(9)"
    run(sys.executable, "-c", killed, out, status=9)
    (tmp_path / ".out.mine.partial").mkdir()
    assert len(list(tmp_path.glob(".out.*"))) == 2 and "Removed" in pack(source)
    with StagedFolder(out, set, ["index.json"]) as live:
        pack(source, "--overwrite")
        assert live.is_dir() and list(tmp_path.glob(".out.*")) == [tmp_path / ".out.mine.partial"]


def test_splits_that_the_shell_spelt_out_are_not_mixed(pack, tmp_path):
    files = [write_jsonl(tmp_path / f"{split}.jsonl", [chat(split, "b")]) for split in ("test", "train")]
    assert "never mixed" in pack(*files, status=2)
    pack(*files, "--split", "train")
    assert ["train" in text for row in documents(tmp_path / "out") for text, _ in row] == [True]


def test_books_beside_their_catalogue(pack, tmp_path):
    (folder := tmp_path / "books").mkdir()
    for number in range(20):
        (folder / f"{number}.txt").write_text(f"Book {number}. " * 9)
    (folder / "catalogue.csv").write_text("title,text\nOne,A blurb\n")
    for_texts = shlex.split(re.search(r"Give (.*) for the texts", pack(folder, status=2))[1])
    pack(*for_texts)
    assert sum(map(len, documents(tmp_path / "out"))) == 20


@pytest.mark.parametrize("seed", range(3))
def test_a_book_that_has_most_of_the_claims_is_on_one_side(pack, tmp_path, seed):
    books = [record["messages"][0]["content"] for record in book_chats(5, 1)]
    records = [chat(f"{books[0 if n < 92 else 1 + n % 4]} {n}", "yes") for n in range(100)]
    pack(write_jsonl(tmp_path / "a.jsonl", records), "--validation_fraction", 0.05, "--seed", seed, max_length=999)
    sides = [
        {text[:200] for row in documents(tmp_path / name) for text, _ in row} for name in ("out", "out/validation")
    ]
    assert all(sides) and not sides[0] & sides[1]


def test_two_templates_in_one_run(cli, pack, settings, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [chat("a", "b")])
    pack(source, out="a")
    pack(source, "--chat_template", TEMPLATES / "llama3.jinja", out="b")
    settings |= {"tokenized_mds_train": [tmp_path / "a", tmp_path / "b"], "max_steps": 1}
    assert "different chat templates" in cli("train", *flags(settings), status=2)
    cli("train", *flags(settings | {"chat_template": tmp_path / "b"}))
    assert (tmp_path / "run/chat_template.jinja").read_text() == (TEMPLATES / "llama3.jinja").read_text()


def test_inspect_prints_a_whole_example(cli, pack, tmp_path):
    pack(write_jsonl(tmp_path / "a.jsonl", [chat(question := "Is it so? " * 300, "yes")]))
    assert question not in cli("inspect", tmp_path / "out") and question in cli("inspect", tmp_path / "out", "--whole")


def test_a_worker_never_frees_the_garbage_that_it_inherits(pack, tmp_path, monkeypatch):
    parent = os.getpid()

    class OwnsAThread:
        def __del__(self):
            if os.getpid() != parent:
                os._exit(1)

    def collect_and_encode(encoder, one, encode=Encoder.__call__):
        gc.collect()
        return encode(encoder, one)

    def drop_garbage_and_fork(fork=os.fork):
        garbage = OwnsAThread()
        garbage.itself = garbage
        del garbage
        return fork()

    monkeypatch.setattr(Encoder, "__call__", collect_and_encode)
    monkeypatch.setattr(os, "fork", drop_garbage_and_fork)
    pack(write_jsonl(tmp_path / "clean.jsonl", RECORDS), "--workers", 1)
    assert sum(map(len, documents(tmp_path / "out"))) == len(RECORDS)
