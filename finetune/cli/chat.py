"""`finetune chat` talks to a run, an adapter or a model, on a terminal or through a pipe."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.cli.schema import Parser
from finetune.config.flags import argument, count, flag, home_path, mapping, number, switch
from finetune.support.console import log, printable
from finetune.support.errors import UserError
from finetune.support.text import is_valid

if TYPE_CHECKING:
    from finetune.evaluation.chat import Chat


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str = argument("a run, a checkpoint, a model's or an adapter's folder, or a Hub name")
    document: Path | None = flag("a .txt, .md or .pdf file to ask about", read=home_path, metavar="FILE")
    system: str | None = flag("a system prompt", metavar="TEXT")
    no_history: bool = switch("ask each question by itself, as a table of questions trains it")
    max_new_tokens: int = flag("the longest reply", 512, read=count)
    temperature: float = flag("0 takes the likeliest token", 0.0, read=number(float, 0))
    seed: int = flag("the same seed gives the same replies", 42, read=number(int, 0, 2**32))
    chat_template_kwargs: dict[str, Any] | None = flag(
        "variables for the template, as enable_thinking=false", read=mapping, metavar="KEY=VALUE"
    )
    dtype: str | None = flag(
        "the compute type (default: bfloat16 on a GPU, float32 on a CPU)", choices=["bfloat16", "float32"]
    )
    adapter_base: str | None = flag("where an adapter's base model is, if it has moved", metavar="MODEL")
    allow_long_prompts: bool = switch("go on past the length that the model is made for")


def _read_document(path: Path) -> str:
    from finetune.data.records.documents import document_text
    from finetune.data.records.record import BadRecord

    if not path.is_file():
        raise UserError(f"There is no file at {path}. Give --document a .txt, .md or .pdf file.")
    try:
        return document_text(path)
    except BadRecord as error:
        raise UserError(f"--document cannot be used: {error}.") from None


def _template_options_of(run: Path | None) -> dict[str, Any]:
    """Return the template's variables that a run's `data` was packed with."""
    from finetune.config.data_flags import read_data_options
    from finetune.run.folder import RunFolder

    settings = RunFolder(run).settings() if run else {}
    return read_data_options(settings.get("data_options", {})).chat_template_kwargs or {}


def _open_chat(options: Options) -> "Chat":
    document = _read_document(options.document) if options.document else None

    import torch

    from finetune.data.records.tokens import ChatEncoder
    from finetune.engine.decoding.sampler import Sampling
    from finetune.evaluation.chat import Chat
    from finetune.evaluation.models import open_for_asking
    from finetune.support.devices import pick_device

    model = open_for_asking(options.model, options.adapter_base, {}, None)
    # What a user types, or a model writes, stays text even if it spells a turn token.
    encoder = ChatEncoder(model.needed_tokenizer(), last_turn_only=True, special_tokens="text")
    vocabulary = encoder.backend.get_vocab_size()
    sampling = Sampling(options.max_new_tokens, options.temperature, 1.0, vocabulary, model.stop_strings)
    device = pick_device(0, 1, under_torchrun=False)
    dtype = options.dtype or ("float32" if device.type == "cpu" else "bfloat16")
    return Chat(
        model,
        encoder,
        sampling,
        device,
        getattr(torch, dtype),
        system=options.system,
        document=document,
        template_options=_template_options_of(model.run) | (options.chat_template_kwargs or {}),
        keeps_history=not options.no_history,
        any_length=options.allow_long_prompts,
        seed=options.seed,
    )


def _lines() -> Iterator[str]:
    """Yield each line of a pipe, or each line that the user types until Ctrl-D."""
    if not sys.stdin.isatty():
        yield from sys.stdin
        return
    import readline  # noqa: F401 (Importing it gives `input` line editing.)

    print("Type a question. Ctrl-D ends the chat.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")
    print()


def main(argv: list[str]) -> None:
    options = Parser("chat", Options, "With piped input, it answers each line.").parse(argv)
    chat = _open_chat(options)
    for line in _lines():
        if not is_valid(line):
            raise UserError("The input is not UTF-8 text. Convert it first.")
        question = line.removeprefix("\ufeff").strip()
        if question:
            reply = chat.ask(question, lambda text: print(printable(text), end="", flush=True))
            print(flush=True)
            if reply.cut_off:
                log.warning("That reply reached --max_new_tokens.")
