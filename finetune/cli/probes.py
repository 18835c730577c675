"""`finetune probes` hides facts in a user's long texts, and writes questions about those facts for `finetune eval`."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from finetune.cli.flags import check_new_jsonl
from finetune.cli.schema import Parser
from finetune.config.flags import REQUIRED, count, flag, home_path, number, switch
from finetune.support.console import command, counted, say
from finetune.support.errors import UserError
from finetune.support.limits import PROBES_PER_SETTING

if TYPE_CHECKING:
    from finetune.data.files.inputs import Inputs

_TASKS = ("needle", "similar", "values", "trace")
_CHARACTERS_PER_TOKEN = 8  # This is generous, so that enough text is read.
_SPARE_CHARACTERS = 2**20


@dataclass(frozen=True, kw_only=True)
class Options:
    tokenizer: str = flag("the Hub name or folder of the model that you will test", REQUIRED)
    haystack: tuple[str, ...] = flag("long texts: files, folders or globs", REQUIRED, takes="several", metavar="INPUT")
    lengths: tuple[int, ...] = flag("tokens in a record", REQUIRED, read=count, takes="several")
    output: Path = flag("a new .jsonl file", REQUIRED, read=home_path, metavar="FILE")
    samples: int = flag("questions for each task, length and depth", 20, read=number(int, 1, PROBES_PER_SETTING + 1))
    tasks: tuple[str, ...] = flag("which kinds of question", _TASKS, choices=_TASKS, takes="several")
    depths: tuple[int, ...] = flag(
        "where the answer lies, in per cent", (0, 25, 50, 75, 100), read=number(int, 0, 101), takes="several"
    )
    seed: int = flag("chooses the passages and the answers", 42, read=number(int, 0, 2**32))
    text_field: str | None = flag("the field that holds the text, if it has an unusual name", metavar="NAME")
    chat_template: Path | None = flag("a Jinja file to use in place of the model's template", read=Path, metavar="FILE")
    overwrite: bool = switch("replace the output")


def _text(haystack: "Inputs", options: Options) -> str:
    """Return enough of the records' text for all samples. A chat gives only the user's messages.

    A paragraph that comes again, as a book does with each claim, is taken once.
    """
    from finetune.data.records.forms import conversations_of
    from finetune.data.records.record import BadRecord, refusal_of

    fields = haystack.fields
    paragraphs: dict[str, None] = {}
    enough = _CHARACTERS_PER_TOKEN * options.samples * max(options.lengths) + _SPARE_CHARACTERS
    characters = 0
    for record in haystack:
        try:
            if record.problem:
                raise BadRecord(record.problem)
            chats = conversations_of(record.value, fields)
            if not chats:
                raise BadRecord("it is tokens, and not text")
        except BadRecord as error:
            raise refusal_of(record, str(error)) from None
        chat = chats[0]
        if chat.text:
            texts = [chat.text]
        else:
            texts = [message["content"] for message in chat.messages if message["role"] == "user"]
        new = dict.fromkeys(line for text in texts for line in text.splitlines() if line not in paragraphs)
        paragraphs |= new
        characters += sum(map(len, new))
        if characters > enough:
            break
    return "\n".join(line for line in paragraphs if line.strip())


def main(argv: list[str]) -> None:
    options = Parser("probes", Options).parse(argv)
    from finetune.data.files.inputs import Inputs
    from finetune.data.records.fields import Fields

    output = options.output
    haystack = Inputs(list(options.haystack), None, Fields(text=options.text_field))
    check_new_jsonl(output, options.overwrite, haystack.files)
    from tqdm import tqdm

    from finetune.data.probes import MOST_DEPTHS, Haystacks
    from finetune.data.records.record import BadRecord
    from finetune.data.records.tokens import ChatEncoder
    from finetune.data.tokenizer import load_tokenizer
    from finetune.support.files import atomic_file
    from finetune.support.hub import fetch
    from finetune.support.limits import TEXT_CHARACTERS
    from finetune.support.text import read_text

    lengths = list(dict.fromkeys(options.lengths))
    depths = list(dict.fromkeys(options.depths))
    tasks = list(dict.fromkeys(options.tasks))
    if len(depths) > MOST_DEPTHS:
        raise UserError(f"There are {len(depths)} --depths. Give at most {MOST_DEPTHS}.")
    text = _text(haystack, options)
    template = read_text(options.chat_template, TEXT_CHARACTERS) if options.chat_template else None
    tokenizer = load_tokenizer(fetch(options.tokenizer))
    haystacks = Haystacks(text, ChatEncoder(tokenizer, template))
    haystacks.check(max(lengths))
    written = 0
    try:
        with atomic_file(output, replace=options.overwrite) as file:
            for length, sample in tqdm(list(itertools.product(lengths, range(options.samples))), disable=None):
                for record in haystacks.records(length, sample, tasks, depths, options.seed):
                    file.write((json.dumps(record, ensure_ascii=False) + "\n").encode())
                    written += 1
    except BadRecord as error:
        raise UserError(f"The haystack cannot be used: {error}.") from None
    say(f"Wrote {counted(written, 'question')} to {output}.")
    say(f"Judge a model with: {command('eval', 'MODEL', '--data', output, '--by', 'task', 'length', 'depth')}")
