"""An online run samples each step's examples from the model that trains. The field calls this GRPO.

    prompts of the step  ->  num_generations episodes of each  ->  rewards  ->  advantages within each prompt's group

Every draw follows from the seed and from the step's place in the data, so a resumed run samples the same replies.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from finetune.batching.markers import marker_start
from finetune.batching.microbatch import Document
from finetune.batching.step import Step
from finetune.data.records.prompts import Prompt
from finetune.data.rollouts import advantages_within
from finetune.data.shards.mixture import Dataset
from finetune.data.shards.views import PromptShards
from finetune.engine.decoding.sampler import Sampling
from finetune.learner.learner import Learner
from finetune.learner.objectives.policy_gradient import nearest_temperature
from finetune.run.folder import RunFolder
from finetune.run.run import Run
from finetune.run.second_model import second_model_of
from finetune.run.validation import MOST_SAMPLES, sample_line, validation_rows
from finetune.sampling.episodes import Episode, Player
from finetune.sampling.scorers import Scorer
from finetune.sampling.served_adapter import ServedAdapter
from finetune.sampling.server import Server
from finetune.sampling.tools import Tools
from finetune.support.console import log
from finetune.support.errors import OutsideFailure, UserError
from finetune.support.files import write_lines, writing

REPLIES_VERSION = 1
_TRAINING, _VALIDATION = range(2)  # One of these goes into every seed.
_TIED_STEPS = 10  # The run warns each time that this many steps in a row have had nothing to learn from.
_CHECKED_TARGETS = 256  # A server is checked on whole groups, until they have this many targets.
_REQUESTS_AT_ONCE = 64


@dataclass(frozen=True)
class _Group:
    """The episodes of one prompt, with a reward for each."""

    episodes: list[Episode]
    rewards: np.ndarray

    @property
    def sampled_tokens(self) -> int:
        return sum(episode.sampled_tokens for episode in self.episodes)


def _figures(groups: list[_Group]) -> dict[str, float]:
    episodes = [episode for group in groups for episode in group.episodes]
    return {
        "reward": float(np.mean([group.rewards for group in groups])),
        "reply_tokens": float(np.mean([episode.sampled_tokens for episode in episodes])),
        "cut_off_share": float(np.mean([episode.finish_reason != "stop" for episode in episodes])),
        "tied_share": float(np.mean([not np.ptp(group.rewards) for group in groups])),
    }


@contextlib.contextmanager
def _outside_the_run() -> Iterator[None]:
    """Within the block, every error reaches all ranks, and leaves the weights fit to be saved."""
    try:
        yield
    except UserError as error:
        raise OutsideFailure(str(error)) from error


class OnlineSteps:
    """The `StepSource` of an online run. It also validates, by the reward on held-out prompts."""

    has_progressed = False

    def __init__(self, run: Run, learner: Learner, folder: RunFolder) -> None:
        recipe = run.recipe
        assert recipe.scorer
        self.metrics: dict[str, float] = {}
        self._run = run
        self._learner = learner
        self._folder = folder
        self._scorer = Scorer(recipe.scorer)
        self._starting_weights: dict[str, Any] = {}
        self._tied_steps = 0

        encoder = run.chat_encoder
        vocabulary = encoder.backend.get_vocab_size()
        self._sampling = Sampling(recipe.max_new_tokens, recipe.temperature, 1.0, vocabulary, run.model.stop_strings)
        room = run.model.context - recipe.max_new_tokens
        self._player = Player(encoder, frozenset(run.model.stop_ids), Tools.named(recipe.tools), recipe.max_turns, room)
        self._served: ServedAdapter | None = None
        if recipe.server:
            server = Server(recipe.server, "", self._sampling, encoder.backend, _REQUESTS_AT_ONCE, "Check the server.")
            server.hide_credentials()
            self._served = ServedAdapter(server, folder.served)

    @property
    def steps_per_epoch(self) -> int:
        return self._run.order.steps_per_epoch

    def prepare(self) -> None:
        if self._run.recipe.kl_coefficient:
            self._starting_weights = self._learner.read_weights(second_model_of(self._run))

    @contextlib.contextmanager
    def opened(self, position: int) -> Iterator[None]:
        try:
            yield
        finally:
            self._unload()

    def _unload(self) -> None:
        if self._served and self._learner.rank == 0:
            self._served.unload()

    # Sampling and rating.

    def _from_server(self, served: ServedAdapter, episodes: list[Episode]) -> list[Episode]:
        learner = self._learner
        world = learner.world
        version = world.first(lambda: served.new_folder(learner.step))
        learner.saver.export_adapter_alone(version, learner.step)
        world.first(lambda: served.load(version))
        progress = world.first(lambda: [each.progress() for each in self._player.play(episodes, served.sample)])
        return [replace(episode, **done) for episode, done in zip(episodes, progress, strict=True)]

    def _rewards(self, episodes: list[Episode]) -> np.ndarray:
        """Rate the episodes. The ranks share that work."""
        world = self._learner.world
        mine = episodes[world.rank :: world.size]
        rewards = np.zeros(len(episodes))
        by_rank = world.each(lambda: [self._scorer(each.prompt.record, each.text, each.turns) for each in mine])
        for rank, of_rank in enumerate(by_rank):
            rewards[rank :: world.size] = of_rank
        return rewards

    def _groups(self, prompts: Sequence[Prompt], seed: tuple[int, ...]) -> tuple[list[_Group], dict[str, float]]:
        """Sample and rate a group of episodes for each prompt. Returns the groups, and their metrics."""
        size = self._run.recipe.num_generations
        repeated = [prompt for prompt in prompts for _ in range(size)]
        episodes = [Episode(prompt, (self._run.recipe.seed, *seed, number)) for number, prompt in enumerate(repeated)]
        self._learner.before_pass()
        with _outside_the_run():
            if self._served:
                episodes = self._from_server(self._served, episodes)
            else:
                episodes = self._learner.play(episodes, self._player, self._sampling)
            rewards = self._rewards(episodes)
            spans = [slice(start, start + size) for start in range(0, len(episodes), size)]
            groups = [_Group(episodes[span], rewards[span]) for span in spans]
            of_server = {"sampler_distance": self._distance_of_server(groups)} if self._served else {}
        return groups, _figures(groups) | of_server

    def _documents(self, groups: list[_Group]) -> list[Document]:
        marker = self._run.spec.marker
        weight = 1 / sum(group.sampled_tokens for group in groups)
        documents: list[Document] = []
        for group in groups:
            prompt = group.episodes[0].prompt.ids
            # An activated adapter acts from the prompt's marker on, even if a reply spells the marker again.
            frozen = marker_start(prompt, marker) if marker else 0
            for episode, advantage in zip(group.episodes, advantages_within(group.rewards), strict=True):
                targets = len(prompt) + np.flatnonzero(episode.mask)
                columns = {"advantage": float(advantage)}
                documents.append(Document(episode.all_ids, targets, weight, len(documents), frozen, columns=columns))
        return documents

    def _distance_of_server(self, groups: list[_Group]) -> float:
        """Compare the server's log-probabilities with the model's own, and refuse a server with other weights."""
        targets = np.cumsum([group.sampled_tokens for group in groups])
        checked = groups[: int(targets.searchsorted(_CHECKED_TARGETS)) + 1]
        episodes = [episode for group in checked for episode in group.episodes]
        served = np.concatenate([np.array(episode.logprobs)[np.flatnonzero(episode.mask)] for episode in episodes])
        step = self._learner.arrange(self._documents(checked))
        fit = nearest_temperature(self._learner, step, served, sorted({1.0, self._run.recipe.temperature}))
        if fit.is_far:
            raise UserError(
                f"The server holds other weights than the model after step {self._learner.step}: {fit}. Start it on "
                f"{self._run.model.base_folder}, with the same config, precision and quantization."
            )
        return fit.distance

    # Training.

    def step_at(self, position: int) -> Step:
        learner = self._learner
        prompts = [_prompts_of(self._run.train[number]).prompt(row) for number, row in self._run.order.rows(position)]
        groups, self.metrics = self._groups(prompts, (_TRAINING, position))
        self._note_ties()
        documents = self._documents(groups)
        learner.world.first(lambda: self._record(groups, documents))
        step = learner.arrange(documents)
        if self._starting_weights:
            with learner.holding(self._starting_weights):
                scores = learner.score(step, temperature=self._run.recipe.temperature)
            for document in step.documents:
                document.columns["reference"] = scores[document.first_target :][: len(document.targets)]
        return step

    def _note_ties(self) -> None:
        self._tied_steps = self._tied_steps + 1 if self.metrics["tied_share"] == 1 else 0
        if self._tied_steps and self._tied_steps % _TIED_STEPS == 0:
            log.warning(
                f"For {self._tied_steps} steps, the replies to each prompt have all had the same reward, so there was "
                f"nothing to learn from them. Read the replies in {self._folder.replies}. The prompts may be too easy "
                "or too hard, max_new_tokens may be too low, or the scorer may be wrong."
            )

    def _record(self, groups: list[_Group], documents: list[Document]) -> None:
        """Store a step's replies. A step that is taken again replaces its file."""
        lines: list[dict[str, Any]] = []
        for number, group in enumerate(groups):
            for episode, reward in zip(group.episodes, group.rewards.tolist(), strict=True):
                line = {"place": episode.prompt.record.place, "group": number, "text": episode.text, "reward": reward}
                line["advantage"] = documents[len(lines)].columns["advantage"]
                lines.append(line | episode.progress() | {"format_version": REPLIES_VERSION})
        with writing(self._folder.replies):
            self._folder.replies.mkdir(exist_ok=True)
        write_lines(self._folder.replies_of(self._learner.step + 1), lines)

    def how_to_inspect(self, position: int) -> str:
        return f"Its replies are in {self._folder.replies_of(self._learner.step + 1)}"

    # Validation.

    def validate(self, prefix: str) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """Return the metrics on the held-out prompts, and a few of the replies as lines of `samples.jsonl`.

        Every validation has the same seeds. Its loss is what the policy gradient minimises: minus the mean reward.
        """
        (dataset,) = self._run.validation
        rows = [row for rows in validation_rows(dataset, self._run.recipe.max_eval_rows) for row in rows]
        try:
            groups, figures = self._groups([_prompts_of(dataset).prompt(row) for row in rows], (_VALIDATION, 0))
        finally:
            self._unload()
        targets = sum(group.sampled_tokens for group in groups)
        metrics = figures | {"loss": 0 - figures["reward"], "target_tokens": targets}
        backend = self._player.encoder.backend
        samples = [sample_line(each.episodes[0], backend) | {"reward": float(each.rewards[0])} for each in groups]
        return {f"{prefix}_{name}": value for name, value in metrics.items()}, samples[:MOST_SAMPLES]


def _prompts_of(dataset: Dataset) -> PromptShards:
    assert isinstance(dataset.shards, PromptShards)
    return dataset.shards
