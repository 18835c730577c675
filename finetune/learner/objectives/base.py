"""`Objective` is the loss of supervised fine-tuning, and also the base class of every other objective."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np
from torch import Tensor

from finetune.batching.microbatch import Document
from finetune.batching.step import Step, Work
from finetune.config.recipe import Recipe
from finetune.data.shards.mixture import Dataset
from finetune.engine.decoder import Predictions
from finetune.engine.head import Head
from finetune.support.errors import UserError
from finetune.support.measure import Better, Measure

StepLoss = Tensor | tuple[Tensor, dict[str, Any]]  # A step's loss is a scalar, which may come with metrics.


# A setting with this in its field's metadata is left out of a run's identity while it has its default.
UNRECORDED_AT_DEFAULT = "unrecorded at its default"


class Student(Protocol):
    """What an objective may ask of the model that trains. All ranks ask together, and get the same answers."""

    def losses(self, step: Step) -> np.ndarray:
        """Return the cross-entropy of every target of `step.documents` under the present weights, as (targets,)."""

    def score(self, step: Step, states: bool = False, temperature: float = 1.0) -> np.ndarray:
        """Return the log-probability of every target in turn, from logits that are divided by `temperature`."""

    def arrange(self, documents: list[Document]) -> Step:
        """Plan a step of other documents, or of the same ones with other targets or weights."""


@dataclass(frozen=True)
class Prepared:
    """The result of `Objective.prepare`."""

    step: Step  # This step is the one that is trained on.
    scored: Work = field(default_factory=Work)  # This work was also run forward, and counts towards the FLOPs.
    metrics: dict[str, float] = field(default_factory=dict)  # These figures join the step's line of metrics.


@dataclass(frozen=True)
class SecondModel:
    """A model that scores the data once, before training. Each document gets its scores as the column named `role`."""

    role: str
    name: str | None = None  # None means the model that the run starts from.
    gives_states: bool = False  # If True, a target's score is its last hidden state, and not its log-probability.
    # This function gets a document's columns, and says whether the document needs scores.
    is_wanted: Callable[[dict[str, Any]], bool] = lambda _columns: True
    temperature: float = 1.0  # Its logits are divided by this.
    has_own_prompt: bool = False  # If True, it reads a record's `teacher_prompt` in place of the student's prompt.


@dataclass(frozen=True)
class ColumnAdvice:
    """What to tell a user whose data lacks one of an objective's columns, or has it under another objective."""

    holds: str  # What such data is, as in "pairs of a chosen and a rejected answer".
    to_get_it: str
    to_use_it: str


class Objective:
    """The loss that a step minimises. This base class gives the weighted cross-entropy of the targets.

    For another loss, subclass it and override one of two methods. `step_loss` sees the log-probabilities of the whole
    step, so it may compare documents. `loss` sees one micro-batch's hidden states, so it may use the whole vocabulary.

    Attributes:
        columns: The names of the columns that every document must have.
        column_advice: What to tell a user whose data lacks a column, by the column's name.
        higher_is_better: The names of the metrics that should rise. `finetune report` ranks runs only by metrics that
            are named here or in `lower_is_better`.
        lower_is_better: The names of the metrics that should fall.
        independent_of_settings: The names of the metrics that mean the same under any settings of the objective.
        terms: Which documents `step_loss` couples. It is "step" for all of them, "document" for none, or the name of
            a column in which coupled documents agree. The fewer are coupled, the fewer micro-batches run twice.
        second_model: A model that scores the data once before training, such as a teacher or a reference.
        second_head: The head of a second model that gives hidden states. The run sets it before it calls `begin`.
        settled: What the objective has decided from the starting model. The loop sets it.
        uses_dropout: Whether an adapter's dropout is on. A ratio to another model's probabilities needs it off.
        scores_first: Whether `prepare` runs the whole step forward, which `finetune plan` then counts.

    Example:
        >>> class Focal(Objective):
        ...     def loss(self, head, hidden, predictions):
        ...         log_p = head.log_probabilities(hidden, predictions.labels)
        ...         return -((1 - log_p.exp()) ** 2 * log_p * predictions.weights).sum()
        >>> Trainer(load_recipe("bookclaim.yaml"), objective=Focal()).train()
    """

    columns: tuple[str, ...] = ()
    column_advice: ClassVar[dict[str, ColumnAdvice]] = {}
    higher_is_better: tuple[str, ...] = ()
    lower_is_better: tuple[str, ...] = ()
    independent_of_settings: tuple[str, ...] = ()
    terms = "step"
    second_model: SecondModel | None = None
    second_head: Head | None = None
    uses_dropout = True
    scores_first = False
    settled: dict[str, Any] | None = None

    def check_recipe(self, recipe: Recipe) -> None:
        """Raise a `UserError` if the objective cannot work with its settings or with the recipe. Return nothing.

        This is called when a run is planned, and when a Trainer is built.

        Args:
            recipe: All settings of the run.

        Example:
            >>> def check_recipe(self, recipe):
            ...     if not recipe.token_scaled_loss:
            ...         raise UserError("This objective takes its own mean. Set token_scaled_loss true.")
        """

    def meet_data(self, datasets: list[Dataset], recipe: Recipe, is_new_run: bool) -> None:
        """Take note of the training data, and refuse what a run must not begin with. Resolving a run calls this."""

    def settle(self, step: Step, student: Student) -> dict[str, Any] | None:
        """Check the starting model against a step, and return what that has decided, or None to be asked again.

        The loop stores the result in each checkpoint, and sets it as `settled`.
        """
        return {}

    @property
    def logit_temperature(self) -> float:
        """The logits are divided by this before `step_loss` gets their log-probabilities."""
        return 1.0

    def begin(self) -> None:
        """Set up whatever the objective needs during training. This takes no arguments, and returns nothing.

        Every rank calls it at the start of each attempt, so also on a resume, before the model's weights load.

        Example:
            >>> def begin(self):
            ...     self.token_weights = torch.load("token_weights.pt")
        """

    def prepare(self, step: Step, student: Student) -> Prepared:
        """Return the step to train on, as a `Prepared`. By default that is the given step.

        Every rank calls this before a step's first micro-batch, and all ranks must make the same choice.

        Args:
            step: The step as it was planned. `step.documents` holds the documents of all ranks.
            student: The model that trains. It can score a step, and plan a step of other documents.

        Example:
            >>> def prepare(self, step, student):
            ...     short = [document for document in step.documents if len(document.targets) <= 100]
            ...     return Prepared(student.arrange(short))
        """
        return Prepared(step)

    def step_loss(self, log_probs: list[Tensor], documents: list[Document]) -> StepLoss:
        """Return the whole step's loss as a scalar tensor, or a pair of that loss and a mapping of metrics.

        Any differentiable function of `log_probs` is exact on any layout. The method may be called several times in a
        step, at first with zeros for the targets that are not scored yet, so it should have no side effects.

        Args:
            log_probs: For each document, the log-probabilities of its targets: an fp32 tensor (targets,) on the host.
            documents: The step's documents in the same order, each with its `ids`, `targets`, `weight` and `columns`.

        Example:
            >>> def step_loss(self, log_probs, documents):
            ...     means = torch.stack([of_document.mean() for of_document in log_probs])
            ...     return -means.mean(), {"worst_document": -means.min()}
        """
        raise NotImplementedError

    def loss(self, head: Head, hidden: Tensor, predictions: Predictions) -> Tensor:
        """Return this rank's share of the loss in one micro-batch or chunk, as a scalar tensor.

        The shares are summed. The total is the same on any layout if each share is a weighted sum over predictions.

        Args:
            head: The model's output layer, which makes the logits one tile at a time. Use it even when there are no
                predictions, so that the ranks stay in step.
            hidden: The last hidden states, (predictions, hidden size).
            predictions: The `labels` and the `weights`, each (predictions,). The weights hold the step's divisor.

        Example:
            >>> def loss(self, head, hidden, predictions):
            ...     log_p = head.log_probabilities(hidden, predictions.labels)
            ...     return -(log_p.clamp(min=-10) * predictions.weights).sum()
        """
        return head.cross_entropy(hidden, predictions.labels, predictions.weights)

    def for_validation(self) -> "Objective":
        """Return the objective whose loss validation reports. This takes no arguments.

        By default, an objective that overrides `step_loss` is validated by that loss, and any other objective by the
        plain cross-entropy.

        Example:
            >>> def for_validation(self):
            ...     return self  # Validate by this class's `loss`.
        """
        return self if self.has_step_loss else Objective()

    def count(self, step: Step) -> float:
        """Return how many items the step's loss is a mean over. Validation weighs its batches by that number."""
        return step.work.targets

    def likely_kept(self, documents: list[Document]) -> list[Document]:
        """Return the documents that `prepare` will train on, or as many others, for `finetune plan`."""
        return documents

    @property
    def measures(self) -> list[Measure]:
        """The objective's metrics, as validation logs them."""
        directions: dict[str, Better] = dict.fromkeys(self.higher_is_better, "higher")
        directions |= dict.fromkeys(self.lower_is_better, "lower")
        return [
            Measure(f"eval_{name}", better, depends_on_settings=name not in self.independent_of_settings)
            for name, better in directions.items()
        ]

    @property
    def has_step_loss(self) -> bool:
        """Whether the objective's class overrides `step_loss`."""
        return type(self).step_loss is not Objective.step_loss

    @property
    def is_plain(self) -> bool:
        """Whether the objective is the plain cross-entropy, and not a subclass."""
        return type(self) is Objective


def check_loss_types(objective: str, given: Sequence[str], known: Sequence[str]) -> None:
    """Refuse a `loss_type` that the named objective does not have."""
    for word in given:
        if word not in known:
            raise UserError(f"loss_type {word} is not one of {objective}'s. Choose from: {', '.join(known)}.")


def refuse_row_scaling(objective: str, recipe: Recipe) -> None:
    """Refuse `token_scaled_loss: false` for an objective that chooses its own divisor."""
    if not recipe.token_scaled_loss:
        raise UserError(f"The objective {objective} takes a mean of its own, so set token_scaled_loss true.")
