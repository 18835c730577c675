"""One model, and perhaps a second for comparison, evaluated on one set of records into one folder."""

import contextlib
import math
from pathlib import Path
from typing import Any

from finetune.basics.console import log
from finetune.basics.errors import UserError
from finetune.batching.markers import marker_start
from finetune.config.recipe import Recipe
from finetune.data.records.tokens import ChatEncoder
from finetune.data.tokenizer import vocabulary_fingerprint
from finetune.evaluation.models import Candidate
from finetune.evaluation.predict import Predictor
from finetune.evaluation.prefix_cache import check_cache
from finetune.evaluation.questions import HeldOut, Question, read_questions
from finetune.evaluation.score import TAGGED, AnswerKey, preferences
from finetune.learner.comparison import check_training
from finetune.parallel.world import World
from finetune.system.storage import digest, read_json, write_json, write_lines, writing

FORMAT_VERSION = 1
_SUMMARY = "summary.json"
_SAME_REPLIES = ("predictions", "data_fingerprint", "answer_pattern")  # keys of a summary
_FILES = {"model": "predictions.jsonl", "base_model": "base_predictions.jsonl"}


def _positions(candidate: Candidate) -> float:
    return getattr(candidate.saved.spec.config(), "max_position_embeddings", math.inf)


def _check(candidate: Candidate, encoder: ChatEncoder, questions: list[Question]) -> None:
    if not candidate.saved.spec.is_tested:
        check_cache(candidate.saved.spec)
    context, marker = _positions(candidate), candidate.saved.spec.marker
    if beyond := [question.place for question in questions if len(question.prompt) > context]:
        log.warning(
            f"{len(beyond)} prompt(s), such as {beyond[0]}, run past the {context:,} positions of {candidate.name}. "
            "They are evaluated whole."
        )
    if lacking := [q.place for q in questions if marker and marker_start(q.prompt, marker) == len(q.prompt)]:
        raise UserError(
            f"{len(lacking)} prompt(s), such as {lacking[0]}, lack the adapter's marker, so the base model would "
            f"answer them. It is {encoder.tokenizer.decode(marker)!r}. Use the chat template that it was trained with."
        )


def _move_results(source: Path, target: Path) -> None:
    with writing(target):
        target.mkdir(exist_ok=True)
        for name in (*_FILES.values(), _SUMMARY):
            if (source / name).exists():
                (source / name).replace(target / name)


class Task:
    """Building one checks all that can be checked before the ranks meet."""

    def __init__(self, candidates: dict[str, Candidate], data: HeldOut, folder: Path, base_parts: Path) -> None:
        self.candidates, self.data, self.folder = candidates, data, folder
        self.parts = {"model": folder / "parts", "base_model": base_parts}
        self.max_length = int(min(data.max_length or _positions(candidates["model"]), 2**31))
        self.asked: dict[str, tuple[ChatEncoder, list[Question]]] = {}
        template = None
        for role, candidate in candidates.items():
            tokenizer = candidate.tokenizer()
            # A base model with no template is asked in the same words as the model.
            vocabulary, packed = data.packed_template or (None, None)
            packed = packed if vocabulary == vocabulary_fingerprint(tokenizer) else None
            template = data.template or packed or tokenizer.chat_template or template
            encoder = ChatEncoder(tokenizer, template, data.today, data.last_turn_only, True, data.special_tokens)
            self.asked[role] = (
                encoder,
                read_questions(data.records, encoder, data.fields, self.max_length, data.loss_only),
            )
            _check(candidate, *self.asked[role])
        references = [q.reference for q in self.asked["model"][1] if q.reference is not None]
        tagged = references and all(map(AnswerKey(TAGGED, None).answer, references))
        self.answer_key = AnswerKey(data.pattern or (TAGGED if tagged else None), data.group_by)
        self.answer_key.check(self.asked["model"][1])
        self.was_done = False  # whether `run` found nothing that the folder did not already say

    def _earlier(self) -> dict[str, Any]:
        return read_json(self.folder / _SUMMARY) if (self.folder / _SUMMARY).exists() else {}

    def _measures(self, summary: dict[str, Any], earlier: dict[str, Any]) -> dict[str, float]:
        """Each accuracy that these predictions have been scored by, so that no grouping replaces another."""
        found, same = summary["model"], all(earlier.get(key) == summary[key] for key in _SAME_REPLIES)
        if found["accuracy"] is None:
            return {}
        own = {summary["group_by"] or "example": found["accuracy"], "example": found["example_accuracy"]}
        return (earlier["accuracy_per"] if same else {}) | own

    @property
    def _subject(self) -> dict[str, Any]:
        """What the results are of, beyond what their folder's name shows."""
        model = self.candidates["model"]
        place = Path(model.name).expanduser()
        path = None if model.run else str(place.resolve()) if place.exists() else model.name
        return {"data": self.data.name, "reading": self.data.reading, "model_path": path}

    def make_way(self) -> None:
        """Many files, and many models, have one name. Results on another such move aside, and this one's return."""
        folder, earlier, subject = self.folder, self._earlier(), self._subject
        was = {key: earlier.get(key, value) for key, value in subject.items()}
        same_records = earlier.get("data_fingerprint") == self.data.fingerprint
        if was | ({"data": subject["data"]} if same_records else {}) == subject:
            return
        aside, own = (folder.with_name(f"{folder.name}-{digest(x)[:8]}") for x in (was, subject))
        _move_results(folder, aside)
        log.warning(f"The earlier results on {earlier['data']} are now in {aside}.")
        if (own / _SUMMARY).exists():
            _move_results(own, folder)
            with contextlib.suppress(OSError):  # the user has put something there
                own.rmdir()

    def run(self, world: World, recipe: Recipe) -> dict[str, Any]:
        data, checkpoint = self.data, self.candidates["model"].saved.checkpoint
        summary: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            **self._subject,
            "split": data.split,
            "data_fingerprint": data.fingerprint,
            "answer_pattern": self.answer_key.pattern,
            "group_by": self.answer_key.group_by,
            "limit": data.limit,
            "max_length": self.max_length,
            "checkpoint_step": checkpoint and checkpoint.step,
        }
        found = {}
        for role, (encoder, questions) in self.asked.items():
            candidate = self.candidates[role]
            if not candidate.saved.spec.is_tested and (recipe.seq_parallel_size > 1 or recipe.fsdp):
                check_training(candidate.saved.spec, training=False)
            predictor = Predictor(candidate, encoder, questions, data.max_new_tokens, recipe, self.parts[role])
            if role == "model":
                summary["predictions"] = predictor.key
            scores, found[role] = self.answer_key.score(questions, predictor.predict(world))
            names = {"name": candidate.name, "weights": candidate.weights}
            summary[role] = names | {"vocabulary": vocabulary_fingerprint(encoder.tokenizer)} | scores
            if world.rank == 0:
                write_lines(self.folder / _FILES[role], found[role])
        if summary["model"]["pairs"] and "base_model" in found:
            summary["model"]["pairs_against_base"] = preferences(found["model"], found["base_model"])
        if world.rank == 0:
            earlier = self._earlier()
            self.was_done = all(earlier.get(key) == summary[key] for key in (*_SAME_REPLIES, "group_by", *self.asked))
            summary["accuracy_per"] = self._measures(summary, earlier)
            write_json(self.folder / _SUMMARY, summary)
        return summary
