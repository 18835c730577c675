"""Records that name their documents, and openings that are tokenized once."""

import os
import random

import pytest
from chats import documents
from tiny import chat, make_tokenizer, write_jsonl
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from finetune.data.openings import Openings
from finetune.data.records.documents import document_text

STORY = "the book says that it is true"


def write_pdf(path, text):
    pypdf = pytest.importorskip("pypdf")
    from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

    def entries(**values):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in values.items()})

    writer = pypdf.PdfWriter()
    page = writer.add_blank_page(300, 100)
    font = entries(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    page[NameObject("/Resources")] = entries(Font=entries(F1=font))
    content = DecodedStreamObject()
    content.set_data(f"BT /F1 10 Tf 10 50 Td ({text}) Tj ET".encode())
    page.replace_contents(content)
    writer.write(path)


@pytest.fixture
def pack(cli, model_dir, tmp_path, monkeypatch):
    """Pack records beside a folder of stories. Returns the packed documents, or the error."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stories" / "old").mkdir(parents=True)
    (tmp_path / "stories" / "one.txt").write_text(STORY + "\n")
    (tmp_path / "stories" / "old" / "two.md").write_text(STORY, encoding="utf-16")
    (tmp_path / "private.txt").write_text("not a story")

    def run(records, *more, status=0):
        options = "--tokenizer", model_dir, "--max_length", 2000, "--output_dir", "shards", "--overwrite"
        output = cli("pack", write_jsonl("records.jsonl", records), *options, *more, status=status)
        return output if status else repr(documents(tmp_path / "shards"))

    return run


def asking(**fields):
    return [{**fields, "question": "is it?", "answer": "yes"}]


def test_every_way_to_name_a_document_gives_the_tokens_of_its_text(pack, tmp_path):
    write_pdf(tmp_path / "stories" / "three.pdf", STORY)
    wanted = pack([chat(f"{STORY}\n\nis it?", "yes")])
    names = ["one.txt", "one", " One.TXT ", "stories/one.txt", "old/two.md", "old\\two.md", "three.pdf"]
    for name in [*names, str(tmp_path / "stories" / "one.txt")]:
        assert pack(asking(Document=name), "--documents", "stories/") == wanted, name
    assert pack(asking(document="one.txt", paragraphs="2, 3, 5"), "--documents", "stories") == wanted
    assert pack(asking(context="one.txt"), "--documents", "stories") == wanted
    assert pack([chat("is it?", "yes", source="one.txt")], "--documents", "stories") == wanted
    assert pack(asking(tale="one"), "--documents", "stories", "--document_field", "tale") == wanted
    pair = {"chosen": "yes", "rejected": "no"}
    whole = pack([{"prompt": f"{STORY}\n\nis it?", **pair}])
    assert pack([{"prompt": "is it?", "file": "one.txt", **pair}], "--documents", "stories") == whole


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("none.txt", "'none.txt' is not in"),
        ("../private.txt", "'../private.txt' lies outside"),
        ("scan.pdf", "scan.pdf has no text"),
        ("broken.pdf", "broken.pdf cannot be read"),
        ("", "should name one file"),
    ],
)
def test_a_bad_document_is_refused_by_name(pack, tmp_path, name, message):
    write_pdf(tmp_path / "stories" / "scan.pdf", "")
    (tmp_path / "stories" / "broken.pdf").write_text("no PDF")
    assert message in pack(asking(document=name), "--documents", "stories", status=2)


@pytest.mark.parametrize("field", ["document", "context", "file", "source"])
def test_a_column_of_file_names_needs_the_folder(pack, field):
    assert "--documents FOLDER" in pack(asking(**{field: "one.txt"}), status=2)


def test_a_name_beside_its_text_may_group_records(pack):
    record = chat(f"{STORY} " * 40 + "is it?", "yes")
    assert pack([record | {"document": "one.txt"}], "--group_by", "document") == pack([record])


def test_replies_to_questions_on_documents_can_be_packed(pack, generate):
    (line,) = generate(asking(document="one.txt"), "--documents", "stories")
    assert line["messages"][0]["content"] == f"{STORY}\n\nis it?"
    assert pack([line]) == pack([line], "--documents", "stories")


def prose(dice, words):
    pieces = ["the", "there", "book", "booking", "1234567", "é", "日本語", " ", "\n\n", "!!!", "it's", "<|im_end|>"]
    return "".join(dice.choice(pieces) + dice.choice([" ", " ", ""]) for _ in range(words))


def trained(pre_tokenizer, normalizer=None):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    backend.normalizer = normalizer
    backend.train_from_iterator(
        [prose(random.Random(1), 1500)], trainers.BpeTrainer(vocab_size=200, show_progress=False)
    )
    return backend


BACKENDS = {
    "ours": lambda: make_tokenizer().backend_tokenizer,
    "a prefix space": lambda: trained(pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "metaspace": lambda: trained(pre_tokenizers.Metaspace(prepend_scheme="first"), normalizers.NFKC()),
    "never splits": lambda: trained(
        None, normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    ),
}


@pytest.mark.parametrize("kind", BACKENDS)
def test_a_shared_opening_gives_the_tokens_of_the_whole_text(kind):
    backend = BACKENDS[kind]()
    dice = random.Random(0)
    openings = Openings()
    for _ in range(4):
        book = prose(dice, 1500)
        for _ in range(12):
            text = book[: len(book) - dice.randrange(400)] + prose(dice, dice.randrange(30))
            assert openings.tokenize(backend, text).tolist() == backend.encode(text, add_special_tokens=False).ids
    assert bool(openings.reused) == (kind != "never splits")


def test_a_tail_that_splits_otherwise_than_the_whole_text_is_not_joined():
    """Digits are split in threes from the start of their number, which lies before the overlap."""
    backend = trained(pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated"))
    for extra in range(3):
        book = "1234567" * 900 + "1" * extra
        openings = Openings()
        for text in (f"{book} is it?", f"{book} there"):
            assert openings.tokenize(backend, text).tolist() == backend.encode(text, add_special_tokens=False).ids


def test_a_document_that_changes_is_read_again(tmp_path):
    path = tmp_path / "one.txt"
    for seconds, text in enumerate(["the first", "the second"]):
        path.write_text(text)
        os.utime(path, (seconds, seconds))
        assert document_text(path) == text
