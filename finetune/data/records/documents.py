"""A record may name a document, such as `one.txt`, in place of holding it. This module puts the text into its chat."""

import logging
import os
import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from finetune.data.records.accounting import ignoring
from finetune.data.records.conversations import Conversation
from finetune.data.records.fields import COMPLETIONS, PROMPTS, Fields, lowered, take_path
from finetune.data.records.record import BadRecord
from finetune.support.errors import UserError, first_line
from finetune.support.limits import RECORD_CHARACTERS, text_size
from finetune.support.text import is_valid, read_text

SUFFIXES = (".txt", ".md", ".pdf")
_FILE_NAME = re.compile(r"[^\n]{1,200}\.(txt|md|pdf)", re.IGNORECASE)
# Under --documents, the first of these fields names the document, even without a suffix.
_USUAL_FIELDS = ("document", "doc", "file", "filename", "file_name", "path", "story", "book", "article")
_SHOWN_FIELDS = ("context", "input")  # The model would see a name in one of these, in place of the text.
_SHORT_RECORD = 1000  # A record of fewer characters cannot hold its document already.


def _pdf_text(path: Path) -> str:
    try:
        import pypdf
    except ImportError:
        raise UserError(f"{path} is a PDF, which needs another package: pip install 'long-finetune[pdf]'") from None
    logging.getLogger("pypdf").setLevel(logging.ERROR)
    try:
        return "\n\n".join(page.extract_text() for page in pypdf.PdfReader(path).pages)
    except Exception as error:  # A damaged file raises errors of many classes.
        raise BadRecord(f"the PDF {path} cannot be read ({first_line(error)}). Save its text as a .txt file") from None


@lru_cache(maxsize=8)
def _text_of(path: Path, _changed_at: int) -> str:
    is_pdf = path.suffix.lower() == ".pdf"
    text = (_pdf_text(path) if is_pdf else read_text(path, RECORD_CHARACTERS)).strip()
    if not text:
        advice = "If it is a scan, run OCR on it first" if is_pdf else "Give it its text"
        raise BadRecord(f"the document {path} has no text. {advice}")
    if not is_valid(text):
        raise BadRecord(f"the text of {path} is not valid Unicode. Save it as a .txt file")
    return text


def document_text(path: Path) -> str:
    """Return the text of a .txt, .md or .pdf file. The last few are remembered until they change."""
    if path.suffix.lower() not in SUFFIXES:
        raise BadRecord(f"the document {path} is not one of {', '.join(SUFFIXES)}. Save it as one of those")
    return _text_of(path, path.stat().st_mtime_ns)


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES and path.is_file())


def _find(name: str, folder: Path) -> Path:
    """Return the file that a name means. The name may lack its suffix, or begin with the folder's own name."""
    relative = name.strip().replace("\\", "/")
    stems = (relative, relative.removeprefix(f"{folder.name}/"))
    for stem in stems:
        # A link that the user has put in the folder may lead anywhere, but a record's name may not.
        path = Path(os.path.normpath(folder / stem))
        if folder not in path.parents:
            raise BadRecord(f"its document '{name}' lies outside {folder}. Name a file in that folder")
        if os.path.isfile(path):
            return path
        with_suffix = [each for each in (Path(f"{path}{suffix}") for suffix in SUFFIXES) if os.path.isfile(each)]
        if len(with_suffix) > 1:
            raise BadRecord(f"its document '{name}' may be {' or '.join(each.name for each in with_suffix)}. Name one")
        if with_suffix:
            return with_suffix[0]
    other_case = [path for path in files_in(folder) if str(path.relative_to(folder)).lower() == relative.lower()]
    if len(other_case) != 1:
        raise BadRecord(f"its document '{name}' is not in {folder}. Correct the name, or add the file")
    return other_case[0]


def _fields_with_file_names(record: dict[str, Any], fields: Fields) -> list[str]:
    """A question or an answer may be about a file, so those fields do not count."""
    sides = (fields.sides.first, fields.sides.second) if fields.sides else ("chosen", "rejected")
    spoken = {*PROMPTS, *COMPLETIONS, *sides, *fields.named().values(), "text", "reference"}
    texts = {name: value for name, value in record.items() if isinstance(value, str) and name not in spoken}
    return [name for name, text in texts.items() if _FILE_NAME.fullmatch(text.strip())]


def _document_field(record: dict[str, Any], fields: Fields) -> str:
    if fields.document_field:
        return fields.document_field
    found = _fields_with_file_names(record, fields) or [name for name in _USUAL_FIELDS if name in record][:1]
    if len(found) != 1:
        problem = f"both '{found[0]}' and '{found[1]}' name a file" if found else "no field of it names a document"
        raise BadRecord(f"{problem}. Say which does, with --document_field NAME")
    return found[0]


def _without_documents(value: dict[str, Any], fields: Fields) -> Any:
    """Refuse a record whose file name would stand in for its document. A name that only groups records is dropped."""
    record = lowered(value, "a record", fields.ignored)
    is_reply = "finish_reason" in record  # `generate` has put the text into the chat.
    for name in _fields_with_file_names(record, fields):
        if is_reply:
            _, value = take_path(value, name)
        elif name in _SHOWN_FIELDS or text_size(record) < _SHORT_RECORD:
            raise BadRecord(
                f"its field '{name}' names the file {record[name].strip()}, whose text the model would not see. Give "
                f"the folder of such files with --documents FOLDER, or go ahead without it: {ignoring(name)}"
            )
    if fields.group_by in _USUAL_FIELDS and text_size(record.get(fields.group_by or "")) < _SHORT_RECORD // 10:
        _, value = take_path(value, fields.group_by or "")
    return value


def take_document(value: Any, fields: Fields) -> tuple[Path | None, Any]:
    """Return the document that a record names, if any, and the record without that field."""
    if not isinstance(value, dict):
        if fields.documents:
            raise BadRecord("it has no fields, so it cannot name a document. Remove --documents")
        return None, value
    if not fields.documents:
        return None, _without_documents(value, fields)
    field = _document_field(lowered(value, "a record", fields.ignored), fields)
    name, rest = take_path(value, field)
    if not isinstance(name, str | int) or not str(name).strip():
        raise BadRecord(f"its field '{field}' should name one file in {fields.documents}")
    return _find(str(name), Path(fields.documents)), rest


def before_question(document: str, question: str) -> str:
    return question if question.startswith(document) else f"{document}\n\n{question}"


def with_document(chat: Conversation, path: Path) -> Conversation:
    """Return the chat with the document's text before its first question."""
    turn = next((number for number, message in enumerate(chat.messages) if message["role"] == "user"), None)
    if turn is None:
        raise BadRecord("it has no question to put its document before. Remove --documents")
    messages = list(chat.messages)
    messages[turn] = messages[turn] | {"content": before_question(document_text(path), messages[turn]["content"])}
    return replace(chat, messages=messages, document=path)
