"""A few greedy replies at each validation, so that the user can read what the loss stands for."""

import itertools
from pathlib import Path
from typing import Any

from finetune.config.recipe import Recipe
from finetune.data.files.inputs import Inputs
from finetune.data.files.sources import KINDS
from finetune.data.records.fields import Fields
from finetune.data.records.prompts import Prompt, read_prompts
from finetune.data.records.record import Record
from finetune.engine.decoding.sampler import Request, Sampling
from finetune.learner.learner import Learner
from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.files import read_lines, write_lines
from finetune.support.text import kind_of

MOST_SAMPLES = 32
_SHOWN = 200  # characters of a prompt's end, and of a reply on the console


def sample_records(recipe: Recipe) -> list[Record]:
    """An entry is a question, unless it is one word that ends as a data file does."""
    records: list[Record] = []
    for number, entry in enumerate(recipe.sample_prompts, 1):
        if len(entry.split()) == 1 and kind_of(Path(entry)) in KINDS:
            records += itertools.islice(Inputs([entry], None, Fields()), MOST_SAMPLES + 1)
        else:
            records.append(Record(f"sample_prompts, entry {number}", {"prompt": entry}, 0))
    if len(records) > MOST_SAMPLES:
        raise UserError(f"sample_prompts has over {MOST_SAMPLES} prompts. Give fewer, and run `finetune eval` on all.")
    if records and not recipe.tokenized_mds_validation:
        raise UserError("sample_prompts are answered at each validation. Set tokenized_mds_validation, or remove them.")
    return records


class Samples:
    def __init__(self, learner: Learner, file: Path) -> None:
        self.learner, self.file, records = learner, file, sample_records(learner.recipe)
        self.prompts: list[Prompt] = read_prompts(records, Fields(), learner.talk.encoder) if records else []

    def log(self, step: int, write: bool) -> None:
        if not self.prompts:
            return
        talk, limit, lines = self.learner.talk, self.learner.recipe.sample_max_new_tokens, list[dict[str, Any]]()
        requests = [Request(prompt.ids, prompt.stop_ids | talk.stop_ids) for prompt in self.prompts]
        replies = self.learner.sample(requests, Sampling(limit, vocabulary=talk.backend.get_vocab_size()))
        for prompt, reply in zip(self.prompts, replies, strict=True):
            asked = prompt.history[-1]["content"] if prompt.history else talk.backend.decode(prompt.ids.tolist())
            found = {"reply": reply.text(talk.backend), "finish_reason": reply.finish_reason}
            lines.append({"step": step, "place": prompt.record.place, "prompt_end": asked[-_SHOWN:], **found})
            log.info(f"step {step}  {asked[-60:]!r} -> {found['reply'][:_SHOWN]!r}")
        if write:
            self.learner.world.first(lambda: self._write(step, lines))

    def _write(self, step: int, lines: list[dict[str, Any]]) -> None:
        """A resumed run takes its last steps again."""
        write_lines(self.file, [line for line in read_lines(self.file) if line["step"] < step] + lines)
