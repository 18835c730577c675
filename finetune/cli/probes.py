"""finetune probes"""

import argparse
import itertools
import json
from pathlib import Path

from finetune.cli.flags import Parser, count, new_file, number
from finetune.support.console import command, counted, say
from finetune.support.errors import UserError

_TASKS = ["needle", "similar", "values", "trace"]


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser("probes")
    parser.flag("--tokenizer", "the Hub name or folder of the model that you will test", required=True)
    parser.flag("--haystack", "long texts: files, folders or globs", nargs="+", required=True, metavar="INPUT")
    parser.flag("--lengths", "tokens in a record", type=count, nargs="+", required=True)
    parser.flag("--output", "a new .jsonl file", type=Path, required=True, metavar="FILE")
    parser.flag("--samples", "questions for each task, length and depth", type=count, default=20)
    parser.flag("--tasks", "which kinds of question", choices=_TASKS, nargs="+", default=_TASKS)
    depths = [0, 25, 50, 75, 100]
    parser.flag("--depths", "where the answer lies, in per cent", type=number(int, 0, 101), nargs="+", default=depths)
    parser.flag("--seed", "chooses the passages and the answers", type=number(int, 0, 2**32), default=42)
    parser.flag("--text_field", "the field that holds the text, if it has an unusual name", metavar="NAME")
    parser.flag("--chat_template", "a Jinja file to use in place of the model's template", type=Path, metavar="FILE")
    parser.switch("--overwrite", "replace the output")
    return parser.parse(argv)


def _text(arguments: argparse.Namespace) -> str:
    """Of a chat, its questions. A paragraph that comes again, as a book does with each claim, is taken once."""
    from finetune.data.files.inputs import Inputs
    from finetune.data.records.fields import Fields
    from finetune.data.records.forms import conversations_of
    from finetune.data.records.record import BadRecord, refusal_of

    fields, paragraphs = Fields(text=arguments.text_field), dict[str, None]()
    enough, size = 8 * arguments.samples * max(arguments.lengths) + 2**20, 0  # characters
    for record in Inputs(arguments.haystack, None, fields):
        try:
            if record.problem or not (chats := conversations_of(record.value, fields)):
                raise BadRecord(record.problem or "it is tokens, and not text")
        except BadRecord as error:
            raise refusal_of(record, str(error)) from None
        texts = [chats[0].text] if chats[0].text else [x["content"] for x in chats[0].messages if x["role"] == "user"]
        new = dict.fromkeys(line for text in texts for line in text.splitlines() if line not in paragraphs)
        paragraphs |= new
        if (size := size + sum(map(len, new))) > enough:
            break
    return "\n".join(line for line in paragraphs if line.strip())


def main(argv: list[str]) -> None:
    arguments = _parse(argv)
    output = new_file(arguments.output, arguments.overwrite, arguments.haystack)
    from tqdm import tqdm

    from finetune.data.probes import MOST_DEPTHS, Haystacks
    from finetune.data.records.record import BadRecord
    from finetune.data.records.tokens import ChatEncoder
    from finetune.data.tokenizer import load_tokenizer
    from finetune.support.files import atomic_file
    from finetune.support.hub import fetch
    from finetune.support.limits import TEXT_CHARACTERS
    from finetune.support.text import read_text

    lengths, depths, tasks = (list(dict.fromkeys(x)) for x in (arguments.lengths, arguments.depths, arguments.tasks))
    if len(depths) > MOST_DEPTHS:
        raise UserError(f"There are {len(depths)} --depths. Give at most {MOST_DEPTHS}.")
    text, template = _text(arguments), arguments.chat_template and read_text(arguments.chat_template, TEXT_CHARACTERS)
    haystacks, written = Haystacks(text, ChatEncoder(load_tokenizer(fetch(arguments.tokenizer)), template)), 0
    haystacks.check(max(lengths))
    try:
        with atomic_file(output) as file:
            for length, sample in tqdm(list(itertools.product(lengths, range(arguments.samples))), disable=None):
                for record in haystacks.records(length, sample, tasks, depths, arguments.seed):
                    file.write((json.dumps(record, ensure_ascii=False) + "\n").encode())
                    written += 1
    except BadRecord as error:
        raise UserError(f"The haystack cannot be used: {error}.") from None
    say(f"Wrote {counted(written, 'question')} to {output}.")
    say(f"Judge a model with: {command('eval', 'MODEL', '--data', output, '--by', 'task', 'length', 'depth')}")
