"""A Chat keeps a conversation with a model. Its cache holds all that has been said, so a document is read only once."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from finetune.data.records.documents import before_question
from finetune.data.records.fields import Fields
from finetune.data.records.prompts import read_prompts
from finetune.data.records.record import Record
from finetune.data.records.tokens import ChatEncoder
from finetune.engine.decoding.prefix_cache import PrefixCache
from finetune.engine.decoding.sampler import Reply, Request, Sampler, Sampling
from finetune.evaluation.models import check_prompts
from finetune.models.model import Model

_UNFINISHED_CHARACTER = "\ufffd"


class Chat:
    """A conversation with one model, on one device.

    Args:
        document: A text that goes before the first question, as `--documents` puts it in training.
        keeps_history: If False, each question is asked by itself, about the same document.
    """

    def __init__(
        self,
        model: Model,
        encoder: ChatEncoder,
        sampling: Sampling,
        device: torch.device,
        dtype: torch.dtype,
        *,
        system: str | None = None,
        document: str | None = None,
        template_options: dict[str, Any] | None = None,
        keeps_history: bool = True,
        any_length: bool = False,
        seed: int = 0,
    ) -> None:
        self.model = model
        self.encoder = encoder
        self.document = document
        self.fields = Fields(options=template_options or {})
        self.keeps_history = keeps_history
        self.any_length = any_length
        self.seed = seed
        self.questions = 0
        self.history: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
        self.sampler = Sampler(PrefixCache(model.load(device, dtype), model.spec.marker), sampling, encoder.backend)

    def _with_question(self, question: str) -> list[dict[str, Any]]:
        is_first = all(turn["role"] != "user" for turn in self.history)
        if self.document and is_first:
            question = before_question(self.document, question)
        return [*self.history, {"role": "user", "content": question}]

    def ask(self, question: str, show: Callable[[str], None]) -> Reply:
        """Answer a question, and give `show` each piece of the reply's text as soon as it is known."""
        self.questions += 1
        place = f"question {self.questions}"
        messages = self._with_question(question)
        (prompt,) = read_prompts([Record(place, {"messages": messages}, 0)], self.fields, self.encoder)
        check_prompts(self.model, self.encoder, [(place, prompt.ids)], self.any_length)
        shown = ""

        def show_new_text(reply: Reply, is_whole: bool = False) -> None:
            nonlocal shown
            text = reply.text(self.encoder.backend)
            if not is_whole:  # One character may take several tokens.
                text = text.rstrip(_UNFINISHED_CHARACTER)
            if len(text) > len(shown):
                show(text[len(shown) :])
                shown = text

        request = Request(prompt.ids, prompt.stop_ids.union(self.model.stop_ids), (self.seed, self.questions))
        (reply,) = replace(self.sampler, on_token=show_new_text).all_replies([request])
        show_new_text(reply, is_whole=True)
        if self.keeps_history and shown.strip():
            self.history = [*messages, {"role": "assistant", "content": shown}]
        return reply
