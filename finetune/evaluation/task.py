"""A `Task` evaluates one model, and perhaps a base model for comparison, on one set of records.

The results go into one folder, which holds `summary.json` and a file of judged predictions for each model. A model's
*role* is "model" or "base_model", and is also its key in the summary.
"""

import contextlib
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from finetune.config.recipe import Recipe
from finetune.data.records.calls import CallReader
from finetune.data.records.tokens import ChatEncoder
from finetune.data.tokenizer import vocabulary_fingerprint
from finetune.evaluation.answers import AnswerKey, choose_pattern
from finetune.evaluation.journal import Line
from finetune.evaluation.measures import LineMeasure, broken_down
from finetune.evaluation.models import check_prompts, describe_weights
from finetune.evaluation.predict import Predictor
from finetune.evaluation.questions import (
    NO_LIMIT,
    HeldOut,
    Question,
    default_cut_context,
    read_questions,
    with_cut_contexts,
)
from finetune.evaluation.report.evaluations import FILES, FORMAT_VERSION
from finetune.evaluation.score import breakdown, check_fields, preferences, summarize
from finetune.learner.comparison import check_training
from finetune.models.model import Model
from finetune.sampling.scorers import Scorer
from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.files import atomic_file, digest, read_json, read_lines, writing
from finetune.support.folders import StagedFolder, settle
from finetune.support.secrets import redact
from finetune.support.world import World

_SUMMARY = "summary.json"
# Two summaries that agree in these keys describe the same replies.
_SAME_REPLIES = ("predictions", "data_fingerprint", "answer_pattern")


@dataclass(frozen=True)
class Judging:
    """These options say how replies are judged and counted. None of them changes a reply."""

    pattern: str | None  # This regular expression finds the answer in a reply.
    group_by: str | None  # Records with the same value of this field count as right only if all of them are.
    by: list[str]  # The figures are broken down by these fields.
    scorer: Scorer | None

    @property
    def measures(self) -> list[LineMeasure]:
        return broken_down(self.group_by)


def _write_results(folder: Path, files: dict[str, bytes]) -> None:
    """Replace a summary and its predictions together."""
    with StagedFolder(folder, lambda: {folder / name for name in files}, [_SUMMARY]) as staging:
        for name, data in files.items():
            with atomic_file(staging / name) as file:
                file.write(data)


def _move_results(source: Path, target: Path) -> None:
    names = [name for name in (_SUMMARY, *FILES.values()) if (source / name).exists()]
    _write_results(target, {name: (source / name).read_bytes() for name in names})
    with writing(source):
        for name in names:
            (source / name).unlink()


def _has_same_replies(summary: dict[str, Any], earlier: dict[str, Any]) -> bool:
    return all(earlier.get(key) == summary[key] for key in _SAME_REPLIES)


def _accuracy_by_unit(summary: dict[str, Any], earlier: dict[str, Any]) -> dict[str, float]:
    """Return each accuracy that these predictions have been scored by, so that no grouping replaces another."""
    figures = summary["model"]
    if figures["accuracy"] is None:
        return {}
    kept = earlier["accuracy_per"] if _has_same_replies(summary, earlier) else {}
    unit = summary["group_by"] or "example"
    return kept | {unit: figures["accuracy"], "example": figures["example_accuracy"]}


class Task:
    """A task is one evaluation. Building it checks all that can be checked before the ranks meet.

    Args:
        models: The models, by role.
        folder: Where the results go.
        base_parts: Where the base model's unjudged predictions are kept.
        served: If a server gives the model's replies, its address, and its name for the model if that is another.
    """

    def __init__(
        self,
        models: dict[str, Model],
        data: HeldOut,
        judging: Judging,
        folder: Path,
        base_parts: Path,
        served: tuple[str, str | None] | None = None,
    ) -> None:
        self.served = served
        self.models = models
        self.data = data
        self.judging = judging
        self.folder = folder
        self.parts = {"model": folder / "parts", "base_model": base_parts}
        self.max_length = int(min(data.max_length or models["model"].spec.positions, NO_LIMIT))
        self.cut_context = data.cut_context
        self.was_done = False  # `run` sets this if it finds nothing that the folder did not already say.

        self.asked = {"model": self._prepare_questions(models["model"], None)}
        encoder, questions = self.asked["model"]
        self.pattern = choose_pattern(questions, judging.pattern)
        check_fields(questions, judging.group_by, judging.by)
        if base := models.get("base_model"):
            try:
                # A base model with no chat template is asked in the same words as the model.
                self.asked["base_model"] = self._prepare_questions(base, encoder.given)
            except UserError as error:
                raise UserError(
                    f"The base model {base.name} cannot be asked, though the model can: {error}\n"
                    "--chat_template FILE asks both in one template."
                ) from error

    def _prepare_questions(
        self, model: Model, spare_template: str | dict[str, str] | None
    ) -> tuple[ChatEncoder, list[Question]]:
        """Return a model's encoder, and the questions in its tokens."""
        data = self.data
        encoder = data.encoder(model.needed_tokenizer(), spare_template)
        questions = read_questions(data.records, encoder, data.fields, self.max_length, data.loss_only)
        # A base model is asked past its length on purpose, to show what extending it has gained.
        any_length = data.allow_long_prompts or model is not self.models["model"]
        check_prompts(model, encoder, [(question.place, question.prompt) for question in questions], any_length)
        # The first model's questions decide the default, so that both models get the same length.
        self.cut_context = self.cut_context or default_cut_context(questions)
        bos = encoder.tokenizer.bos_token_id
        return encoder, [with_cut_contexts(question, self.cut_context, bos) for question in questions]

    def _earlier_summary(self) -> dict[str, Any]:
        """Return the summary that the folder already holds, or an empty one."""
        settle(self.folder)
        path = self.folder / _SUMMARY
        return read_json(path) if path.exists() else {}

    @property
    def _subject(self) -> dict[str, Any]:
        """Return what the results are about, beyond what their folder's name shows."""
        model = self.models["model"]
        place = Path(model.name).expanduser()
        if model.run:
            model_path = None
        elif place.exists():
            model_path = str(place.resolve())
        else:
            model_path = model.name
        reading = self.data.reading
        if model.run and model.overrides:
            reading = digest([reading, model.overrides])
        return {"data": self.data.name, "reading": reading, "model_path": model_path}

    def make_way(self) -> None:
        """If the folder holds results for another file or model of the same name, move them aside.

        Any earlier results for this file and model are then brought back.
        """
        folder = self.folder
        earlier = self._earlier_summary()
        subject = self._subject
        earlier_subject = {key: earlier.get(key, value) for key, value in subject.items()}
        compared = dict(earlier_subject)
        if earlier.get("data_fingerprint") == self.data.fingerprint:
            compared["data"] = subject["data"]  # The same records under another path are the same data.
        if compared == subject:
            return

        aside = folder.with_name(f"{folder.name}-{digest(earlier_subject)[:8]}")
        returning = folder.with_name(f"{folder.name}-{digest(subject)[:8]}")
        _move_results(folder, aside)
        log.warning(f"The earlier results on {earlier['data']} are now in {aside}.")
        if (returning / _SUMMARY).exists():
            _move_results(returning, folder)
            with contextlib.suppress(OSError):  # The user may have put something there.
                returning.rmdir()

    def run(self, world: World, recipe: Recipe) -> dict[str, Any]:
        """Evaluate each model, write the results, and return their summary. Every rank must call this."""
        summary = self._summary_of_settings()
        judged: dict[str, list[Line]] = {}
        for role, (encoder, questions) in self.asked.items():
            model = self.models[role]
            if not model.spec.is_tested and (recipe.seq_parallel_size > 1 or recipe.fsdp):
                check_training(model.spec, training=False)
            predictor = Predictor(model, encoder, questions, self.data.max_new_tokens, recipe, self.parts[role])
            if role == "model" and self.served:
                predictions = world.first(partial(predictor.from_server, *self.served))
                weights = f"{self.served[1] or model.name} on {redact(self.served[0])}"
                key = fingerprint = digest(predictions)
            else:
                predictions = None
                weights = describe_weights(model)
                key = predictor.key
                fingerprint = model.fingerprint
            if role == "model":
                summary["predictions"] = key
            judged[role] = self._predict_and_judge(predictor, world, predictions)
            summary[role] = {
                "name": model.name,
                "weights": weights,
                "fingerprint": fingerprint,
                "vocabulary": vocabulary_fingerprint(encoder.tokenizer),
                **self._figures(judged[role]),
            }
        if summary["model"]["pairs"] and "base_model" in judged:
            summary["model"]["pairs_against_base"] = preferences(judged["model"], judged["base_model"])
        if world.rank == 0:
            self._add_earlier_results(summary)
            self._write(summary, judged)
        return summary

    def _summary_of_settings(self) -> dict[str, Any]:
        """Return the part of the summary that is known before any model is asked."""
        data = self.data
        judging = self.judging
        checkpoint = self.models["model"].checkpoint
        return {
            "format_version": FORMAT_VERSION,
            **self._subject,
            "split": data.split,
            "data_fingerprint": data.fingerprint,
            "answer_pattern": self.pattern,
            "group_by": judging.group_by,
            "scorer": judging.scorer and judging.scorer.name,
            "cut_context": self.cut_context,
            "limit": data.limit,
            "max_length": self.max_length,
            "checkpoint_step": checkpoint and checkpoint.step,
        }

    def _predict_and_judge(self, predictor: Predictor, world: World, served: list[Line] | None) -> list[Line]:
        questions = predictor.questions
        has_calls = any(question.calls for question in questions)
        call_reader = CallReader.of(predictor.encoder) if has_calls else None
        answer_key = AnswerKey(self.pattern, call_reader, self.judging.scorer)
        answer_key.check(questions)
        predictions = served or predictor.predict(world)
        # `map` is lazy, so only rank 0 judges, and the user's scorer runs once for each reply.
        return world.first(partial(list, map(answer_key.judge, questions, predictions)))

    def _figures(self, lines: list[Line]) -> dict[str, Any]:
        judging = self.judging
        return summarize(lines, judging.group_by) | {"by": breakdown(lines, judging.by, judging.measures)}

    def _add_earlier_results(self, summary: dict[str, Any]) -> None:
        """Add to `summary` whatever still holds of the folder's earlier results, and set `was_done`."""
        earlier = self._earlier_summary()
        self.was_done = all(earlier.get(key) == summary[key] for key in (*_SAME_REPLIES, "group_by", *self.asked))

        # Judging the same replies in another way must not lose the base model's figures.
        base_file = self.folder / FILES["base_model"]
        would_lose_base = "base_model" in earlier and "base_model" not in summary
        if would_lose_base and _has_same_replies(summary, earlier) and base_file.exists():
            summary["base_model"] = earlier["base_model"] | self._figures(read_lines(base_file))
        summary["accuracy_per"] = _accuracy_by_unit(summary, earlier)

    def _write(self, summary: dict[str, Any], judged: dict[str, list[Line]]) -> None:
        texts = {}
        for role, lines in judged.items():
            texts[FILES[role]] = "".join(json.dumps(line) + "\n" for line in lines)
        texts[_SUMMARY] = json.dumps(summary, indent=2) + "\n"
        _write_results(self.folder, {name: text.encode() for name, text in texts.items()})
