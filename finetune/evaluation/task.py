"""One model, and perhaps a second for comparison, evaluated on one set of records into one folder."""

import contextlib
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from finetune.config.recipe import Recipe
from finetune.data.records.tokens import ChatEncoder
from finetune.data.tokenizer import vocabulary_fingerprint
from finetune.evaluation.answers import AnswerKey, choose_pattern
from finetune.evaluation.calls import CallReader
from finetune.evaluation.measures import LineMeasure, broken_down
from finetune.evaluation.models import check_prompts, describe_weights
from finetune.evaluation.predict import Predictor
from finetune.evaluation.questions import HeldOut, Question, default_cut, read_questions, with_cut_contexts
from finetune.evaluation.report.evaluations import FILES, FORMAT_VERSION
from finetune.evaluation.score import breakdown, check_fields, preferences, summarize
from finetune.evaluation.scorers import Scorer
from finetune.learner.comparison import check_training
from finetune.models.model import Model
from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.files import atomic_file, digest, read_json, read_lines, writing
from finetune.support.folders import StagedFolder, settle
from finetune.support.world import World

_SUMMARY = "summary.json"
_SAME_REPLIES = ("predictions", "data_fingerprint", "answer_pattern")  # keys of a summary


@dataclass(frozen=True)
class Judging:
    pattern: str | None
    group_by: str | None
    by: list[str]
    scorer: Scorer | None

    @property
    def measures(self) -> list[LineMeasure]:
        return broken_down(self.group_by)


def _write_results(folder: Path, files: dict[str, bytes]) -> None:
    """A summary and its predictions are replaced together."""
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


class Task:
    """Building one checks all that can be checked before the ranks meet."""

    def __init__(
        self, models: dict[str, Model], data: HeldOut, judging: Judging, folder: Path, base_parts: Path
    ) -> None:
        self.models, self.data, self.judging, self.folder = models, data, judging, folder
        self.parts = {"model": folder / "parts", "base_model": base_parts}
        self.max_length = int(min(data.max_length or models["model"].spec.positions, 2**31))
        self.cut = data.cut_context
        self.asked = {"model": self._ask(models["model"], None)}
        encoder, questions = self.asked["model"]
        self.pattern = choose_pattern(questions, judging.pattern)
        check_fields(questions, judging.group_by, judging.by)
        if base := models.get("base_model"):
            try:  # one with no template is asked in the same words as the model
                self.asked["base_model"] = self._ask(base, encoder.given)
            except UserError as error:
                raise UserError(
                    f"The base model {base.name} cannot be asked, though the model can: {error}\n"
                    "--chat_template FILE asks both in one template."
                ) from error
        self.was_done = False  # whether `run` found nothing that the folder did not already say

    def _ask(self, model: Model, spare_template: Any) -> tuple[ChatEncoder, list[Question]]:
        data, encoder = self.data, self.data.encoder(model.needed_tokenizer(), spare_template)
        questions = read_questions(data.records, encoder, data.fields, self.max_length, data.loss_only)
        check_prompts(model, encoder, [(question.place, question.prompt) for question in questions])
        self.cut = self.cut or default_cut(questions)
        return encoder, [with_cut_contexts(x, self.cut, encoder.tokenizer.bos_token_id) for x in questions]

    def _earlier(self) -> dict[str, Any]:
        settle(self.folder)
        return read_json(self.folder / _SUMMARY) if (self.folder / _SUMMARY).exists() else {}

    @staticmethod
    def _is_same(summary: dict[str, Any], earlier: dict[str, Any]) -> bool:
        return all(earlier.get(key) == summary[key] for key in _SAME_REPLIES)

    def _earlier_base(self, earlier: dict[str, Any]) -> dict[str, Any]:
        """Judging the same replies in another way does not lose the base model's row."""
        lines, judging = read_lines(self.folder / FILES["base_model"]), self.judging
        by = breakdown(lines, judging.by, judging.measures)
        return dict(earlier["base_model"] | summarize(lines, judging.group_by) | {"by": by})

    def _measures(self, summary: dict[str, Any], earlier: dict[str, Any]) -> dict[str, float]:
        """Each accuracy that these predictions have been scored by, so that no grouping replaces another."""
        found, same = summary["model"], self._is_same(summary, earlier)
        if found["accuracy"] is None:
            return {}
        own = {summary["group_by"] or "example": found["accuracy"], "example": found["example_accuracy"]}
        return (earlier["accuracy_per"] if same else {}) | own

    @property
    def _subject(self) -> dict[str, Any]:
        """What the results are of, beyond what their folder's name shows."""
        model = self.models["model"]
        place = Path(model.name).expanduser()
        path = None if model.run else str(place.resolve()) if place.exists() else model.name
        reading = digest([self.data.reading, model.overrides]) if model.run and model.overrides else self.data.reading
        return {"data": self.data.name, "reading": reading, "model_path": path}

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
        data, judging, checkpoint = self.data, self.judging, self.models["model"].checkpoint
        summary: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            **self._subject,
            "split": data.split,
            "data_fingerprint": data.fingerprint,
            "answer_pattern": self.pattern,
            "group_by": judging.group_by,
            "scorer": judging.scorer and judging.scorer.name,
            "cut_context": self.cut,
            "limit": data.limit,
            "max_length": self.max_length,
            "checkpoint_step": checkpoint and checkpoint.step,
        }
        found: dict[str, list[dict[str, Any]]] = {}
        for role, (encoder, questions) in self.asked.items():
            model = self.models[role]
            if not model.spec.is_tested and (recipe.seq_parallel_size > 1 or recipe.fsdp):
                check_training(model.spec, training=False)
            predictor = Predictor(model, encoder, questions, data.max_new_tokens, recipe, self.parts[role])
            if role == "model":
                summary["predictions"] = predictor.key
            key = AnswerKey(
                self.pattern, CallReader.of(encoder) if any(x.calls for x in questions) else None, judging.scorer
            )
            key.check(questions)
            predictions = predictor.predict(world)
            found[role] = world.first(partial(list, map(key.judge, questions, predictions)))
            lines = found[role]
            names = {"name": model.name, "weights": describe_weights(model), "fingerprint": model.fingerprint}
            summary[role] = names | {"vocabulary": vocabulary_fingerprint(encoder.tokenizer)}
            summary[role] |= summarize(lines, judging.group_by) | {"by": breakdown(lines, judging.by, judging.measures)}
        if summary["model"]["pairs"] and "base_model" in found:
            summary["model"]["pairs_against_base"] = preferences(found["model"], found["base_model"])
        if world.rank == 0:
            earlier = self._earlier()
            self.was_done = all(earlier.get(key) == summary[key] for key in (*_SAME_REPLIES, "group_by", *self.asked))
            if (
                "base_model" in earlier.keys() - summary.keys()
                and self._is_same(summary, earlier)
                and (self.folder / FILES["base_model"]).exists()
            ):
                summary["base_model"] = self._earlier_base(earlier)
            summary["accuracy_per"] = self._measures(summary, earlier)
            files = {FILES[role]: "".join(json.dumps(line) + "\n" for line in lines) for role, lines in found.items()}
            files[_SUMMARY] = json.dumps(summary, indent=2) + "\n"
            _write_results(self.folder, {name: text.encode() for name, text in files.items()})
        return summary
