"""The objective's second model, named by its content: a teacher, a reference, or the run's own starting model."""

from dataclasses import dataclass
from typing import Any

from finetune.config.rules import RULES
from finetune.learner.comparison import check_training
from finetune.learner.objectives.base import SecondModel
from finetune.models.config import source_folder
from finetune.models.identity import describe_model
from finetune.models.model import SavedModel, open_saved
from finetune.models.weights import Source
from finetune.run.run import Job
from finetune.run.start import Origin
from finetune.support.errors import UserError
from finetune.support.files import digest
from finetune.support.hub import fetch

SCORES_VERSION = 2


@dataclass(frozen=True)
class Second:
    model: SecondModel
    fingerprint: Any
    saved: SavedModel | None = None  # None for the run's own weights of step 0
    version: int = SCORES_VERSION  # version 1 has no checksums, and serves only the runs that began with it


def open_second(job: Job, origin: Origin, starting_weights: str) -> Second | None:
    recipe, model = job.recipe, job.objective.second_model
    if not (job.second and model):
        return None
    if model.name:
        saved = open_saved(fetch(model.name, weights=True), cache_dir=recipe.cache_dir)
        if not saved.spec.is_tested:
            check_training(saved.spec, training=False)
        if origin.rules < RULES and saved.source:
            return Second(model, [saved.source.fingerprint(sampled=True), saved.spec.values], saved, 1)
        return Second(model, saved.fingerprint(), saved)
    if not recipe.branch_from_checkpoint:
        return Second(model, [starting_weights, describe_model(job.spec)])

    # A branch keeps the model that its parent started from.
    folder = source_folder(recipe, weights=True)
    source = Source.checked(folder, job.spec, recipe.seed, recipe.cache_dir)
    fingerprint = [source.fingerprint(), describe_model(job.spec)]
    if origin.continued["identity"].get(model.role) != digest(fingerprint):
        fix = "Name that model as reference_name_or_path" if model.role == "reference" else "Start a new stage"
        raise UserError(
            f"The {model.role} of a branch is that of its parent, which is not {recipe.model_name_or_path}. {fix}."
        )
    return Second(model, fingerprint, SavedModel(folder, {}, job.spec, source, None))
