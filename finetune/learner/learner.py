"""The Learner: one sharded model, with its forward and backward passes, its optimizer's step, sampling and saving.

It has two sets of public methods. A script gives examples to the first set, and `docs/learner.md` describes those. The
second set works on planned steps, and divides an optimizer's step into its parts. The first set is built on the second
and on the Learner's `saver`, and so is the loop of `finetune train`. There is no other way to step or to save a model.
"""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from transformers import GenerationConfig

from finetune.batching.microbatch import Document
from finetune.batching.step import Planner, Step
from finetune.config.layout import Layout, resolve_layout
from finetune.config.recipe import Recipe
from finetune.data.records.tokens import ChatEncoder
from finetune.data.steps import ROOM_FOR_BRANCHES
from finetune.engine.decoding.sampler import Sampling
from finetune.engine.dither import dithered
from finetune.engine.engine import BeforePass, Engine
from finetune.engine.fitting import PROCESS_BYTES, choose, fitted
from finetune.engine.memory import USABLE_SHARE, Demand, MemoryModel
from finetune.engine.parallel.apply import checked_backend, compute_dtype, parallelize
from finetune.engine.parallel.mesh import Mesh
from finetune.engine.parallel.ring import load_library
from finetune.engine.parallel.splitting import check_split
from finetune.engine.recompute import MemoryPlan
from finetune.engine.shape import shape_of
from finetune.learner import passes
from finetune.learner.examples import read_examples
from finetune.learner.objectives.base import Objective, StepLoss
from finetune.learner.objectives.choice import Function
from finetune.learner.optimizer import (
    check_optimizer,
    check_optimizer_class,
    decayed_names,
    default_optimizer,
    load_optimizer,
    parameter_groups,
    take_first_step,
    take_step,
)
from finetune.learner.owner import Owner, model_of_state
from finetune.learner.prompts import as_list_of_prompts, episode_of_reply, first_episode, reply_of_episode
from finetune.learner.sampling import ShardedSampler
from finetune.learner.saver import Saver
from finetune.learner.setup import (
    check_dropout,
    check_model,
    check_ring_suits,
    check_tools_suit,
    join_for,
    learner_recipe,
    make_planner,
)
from finetune.models.activated import act_from_marker
from finetune.models.build import empty_model
from finetune.models.checkpoint.format import Checkpoint, named_checkpoint
from finetune.models.model import Model
from finetune.models.opening import open_model, refuse_other_adapter
from finetune.models.shards import local, shard_of
from finetune.models.vocabulary import with_room_for
from finetune.sampling.episodes import Episode, Player
from finetune.sampling.tools import Tools
from finetune.support import devices, host
from finetune.support.console import set_console
from finetune.support.errors import RunError, UserError
from finetune.support.files import digest
from finetune.support.launch import detect_launch
from finetune.support.limits import REPLIES_PER_PROMPT, USUAL_TURNS
from finetune.support.world import World

Examples = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class Workload:
    """What a run knows of its data beforehand. A Learner without one plans for the examples of each call."""

    planner: Planner
    demand: Demand | None = None  # The largest micro-batch. If None, the memory levels are chosen for each step.
    second_head: tuple[int, int] = (0, 0)  # The shape of a teacher's head that stays on the device.


class Learner:
    """A model that learns from examples, in one process or on every rank of a launcher.

    Every rank makes the same calls with all of the examples, and gets the same answers.

    Args:
        model: A Hub name, or the folder of a model, an adapter, a run or a checkpoint.
        **settings: A recipe's keys for the model, the adapter, the layout, AdamW and the export.

    Example:
        >>> learner = Learner("Qwen/Qwen3-8B", lora_r=16, bf16=True)
        >>> learner.forward_backward([{"input_ids": [11, 12, 13], "mask": [0, 0, 1]}])
        >>> learner.optim_step(1e-4)
        >>> learner.save_model("models/mine")
    """

    def __init__(self, model: str | os.PathLike[str], /, **settings: Any) -> None:
        recipe = learner_recipe(model, settings)
        launch = detect_launch()
        set_console(recipe.log_level, launch.rank)
        layout = resolve_layout(recipe, launch.ranks, launch.local_ranks, 1)
        source = open_model(recipe.model_name_or_path, recipe, training=True)
        if source.checkpoint:
            refuse_other_adapter(source.checkpoint, source.identity)
        if recipe.tokenizer_name:
            source = with_room_for(source, len(source.needed_tokenizer()) - 1)
        check_split(shape_of(source.spec), layout)
        check_dropout(recipe, source.spec)
        check_model(source)
        self._build(source, recipe, join_for(recipe, launch), layout, trains=True)
        self.world.share_cores()
        self.load_weights()

    @classmethod
    def build(cls, source: Model, recipe: Recipe, world: World, layout: Layout, trains: bool = True) -> "Learner":
        """Shard a model that is already open, on ranks that have already met. Call `load_weights` next.

        A Learner that never `trains` holds its weights in the compute type.
        """
        learner = cls.__new__(cls)
        learner._build(source, recipe, world, layout, trains)
        return learner

    def _build(self, source: Model, recipe: Recipe, world: World, layout: Layout, trains: bool) -> None:
        self.source = source  # What the model is, and where its weights were loaded from.
        self.recipe = recipe
        self.world = world
        self.layout = layout
        self.rank = world.rank
        self.step = 0  # How many optimizer steps have been taken.
        self.metrics: dict[str, float] = {}  # The metrics that the last loss gave.
        self.before_pass: BeforePass = lambda: None  # Called before each pass through the model. It may raise.
        self.expected_peak = 0  # The bytes that this rank is planned to need.
        self._shape = shape_of(source.spec)
        self._workload: Workload | None = None
        self._optimizer: torch.optim.Optimizer | None = None
        self._is_optimizer_tried = False
        self._has_partial_gradient = False
        self._is_dithered = False
        self._samplings = 0  # How often `generate` has drawn from the Learner's own seed in this step.
        self._owner = Owner(source, recipe)

        if layout.ring > 1:
            load_library()
        mesh = Mesh(world, layout)
        backend = checked_backend(mesh, self._shape, recipe)
        self._device_room, self._host_room = _room_on_all_ranks(world)
        self._memory_model = MemoryModel(
            self._shape,
            recipe,
            layout,
            on_cpu=world.device.type == "cpu",
            demand=Demand(),
            kernels=backend.kernel_names,
            trains=trains,
            generation=min(world.gather(devices.generation(world.device))),
        )
        stock = empty_model(source.spec, compute_dtype(recipe)).train(trains)
        if not trains:
            for parameter in stock.parameters():
                parameter.requires_grad_(False)
                parameter.data = parameter.data.to(compute_dtype(recipe))
        source.weights.load_buffers(stock)
        decoder = parallelize(stock, self._shape, recipe, mesh, self._fit(Demand()), source.weights.formats)
        self._engine = Engine(decoder, backend, mesh)
        self.saver = Saver(source, recipe, layout, self._engine)
        self._sampler = ShardedSampler(self._engine, source.spec, recipe, self._device_room)
        if trains:
            self._serve_as_trained()

    def _serve_as_trained(self) -> None:
        """Whoever calls the stock model, as a callback may, gets the model that would be served."""
        self.model.generation_config = GenerationConfig.from_dict(self.source.served_generation)
        if self.source.spec.marker:
            act_from_marker(self.model, self.source.spec.marker)
        during_call = contextlib.ExitStack()
        self.model.register_forward_pre_hook(lambda *_: during_call.enter_context(self._rounding()), prepend=True)
        self.model.register_forward_hook(lambda *_: during_call.close(), always_call=True)

    # For scripts.

    @property
    def model(self) -> Any:
        """The stock model, sharded."""
        return self._engine.model

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer, with the chat template that it is trained with."""
        return self.source.tokenizer

    def forward(self, examples: Examples) -> list[Tensor]:
        """Return, for each example, an fp32 tensor on the host with the log-probability of each of its targets.

        Args:
            examples: Token records, such as `{"input_ids": [11, 12, 13], "mask": [0, 0, 1]}`.

        Example:
            >>> total = learner.forward([example])[0].sum()
        """
        self._agree("forward")
        step, counts = self._plan_examples(examples, is_plain_loss=False)
        return list(torch.from_numpy(self.score(step)).split(counts))

    def forward_backward(self, examples: Examples, loss: Callable[[list[Tensor]], StepLoss] | None = None) -> float:
        """Add the gradient of a loss to the gradient so far, and return the loss.

        Args:
            examples: Token records, as for `forward`.
            loss: Any differentiable function of what `forward` would return. It may also return a mapping of metrics,
                which `metrics` then holds. By default the loss is the mean cross-entropy.

        Example:
            >>> learner.forward_backward([good, bad], lambda log_probs: log_probs[1].sum() - log_probs[0].sum())
        """
        self._agree("forward_backward", loss=loss is not None)
        step, counts = self._plan_examples(examples, is_plain_loss=not loss)
        objective = Objective()
        if loss:
            objective = Function(lambda by_document: loss(list(torch.cat(by_document).split(counts))))
            # The loss may take a ratio to what `forward` gave, so a stored adapter's dropout must be asked for.
            objective.uses_dropout = bool(self.recipe.lora_dropout)
        with torch.enable_grad():
            return self.total(self.run(step, objective))

    def generate(
        self,
        prompts: str | Sequence[Any],
        num_generations: int = 1,
        max_new_tokens: int = 512,
        temperature: float = 1.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        tools: Sequence[Callable[..., Any]] = (),
        max_turns: int = USUAL_TURNS,
    ) -> list[dict[str, Any]]:
        """Sample replies from the present weights, and return those of each prompt in turn.

        Each reply is an example for the other calls. It also has `text`, `logprobs`, `finish_reason` and
        `prompt_index`. An episode with tools is one such reply: `text` is its last turn, and `turns` has them all.

        Args:
            prompts: Each is a question, a chat, a record, a list of token ids, or what `extend` has returned. One may
                also be given alone.
            num_generations: How many replies each prompt gets.
            max_new_tokens: The longest reply. In an episode, each turn may be this long.
            temperature: 0 takes the likeliest token.
            top_p: Tokens are drawn from the likeliest ones that have this share.
            seed: With a seed, the same call in the same step gives the same replies. Without one, each call draws anew.
            stop: A reply also ends after any of these texts, and after those of the model's generation config.
            tools: Typed functions with docstrings. When a reply calls some, it gets their results and goes on.
            max_turns: The most replies in such an episode.

        Example:
            >>> print(learner.generate(["What is 2 + 2?"], temperature=0)[0]["text"])
        """
        if not (
            min(num_generations, max_new_tokens, max_turns) >= 1 and 0 <= temperature < math.inf and 0 < top_p <= 1
        ):
            raise UserError("generate takes counts from 1, a temperature from 0, and a top_p above 0 and up to 1.")
        if num_generations > REPLIES_PER_PROMPT:
            raise UserError(f"num_generations is {num_generations:,}, and the limit is {REPLIES_PER_PROMPT:,}.")
        if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise UserError(f"The seed is {seed!r}. Give a whole number from 0.")
        prompts = as_list_of_prompts(prompts)
        stop_strings = (*self.source.stop_strings, *filter(None, [stop] if isinstance(stop, str) else stop))
        encoder = self.chat_encoder
        functions = Tools([tools] if callable(tools) else tools)
        check_tools_suit(self.source.spec, bool(functions))
        room = self.source.context - max_new_tokens
        player = Player(encoder, frozenset(self.source.stop_ids), functions, max_turns, room)
        asked = [first_episode(n, each, encoder, functions, self._shape.vocabulary) for n, each in enumerate(prompts)]
        sampling = Sampling(max_new_tokens, temperature, top_p, encoder.backend.get_vocab_size(), stop_strings)
        settings = (sampling, num_generations, seed, max_turns, list(functions.functions))
        self._agree("generate", prompts=digest([each.all_ids.tolist() for each in asked]), settings=settings)
        call = 0
        if seed is None:
            seed = self.recipe.seed
            call = self._samplings
            self._samplings += 1
        numbers = list(itertools.product(range(len(asked)), range(num_generations)))
        episodes = [replace(asked[n], seed=(seed, self.step, n, sample, call)) for n, sample in numbers]
        played = self.play(episodes, player, sampling)
        return [{"prompt_index": n, **reply_of_episode(each)} for (n, _), each in zip(numbers, played, strict=True)]

    def extend(self, reply: dict[str, Any], messages: Sequence[dict[str, Any]] | dict[str, Any]) -> dict[str, Any]:
        """Add turns to a sampled reply, and return a prompt for `generate`.

        The sampled tokens, their mask and their log-probabilities stay as they were. The added tokens are the chat
        template's, and are never targets. The reply to the new prompt is an example of the whole episode.

        Args:
            reply: One of the replies that `generate` has returned. It is not changed.
            messages: Tools' results or a user's turn, each with its `role` and `content`.

        Example:
            >>> (reply,) = learner.generate(learner.extend(reply, [{"role": "user", "content": "Are you sure?"}]))
        """
        if isinstance(messages, str):
            raise UserError('extend takes turns, such as [{"role": "user", "content": "..."}], and not a text.')
        turns = [messages] if isinstance(messages, dict) else list(messages)
        return reply_of_episode(self._extender.extended(episode_of_reply(reply), turns))

    @cached_property
    def _extender(self) -> Player:
        return Player(self.chat_encoder, frozenset())

    def optim_step(self, learning_rate: float | None = None) -> float:
        """Clip the gradient, step AdamW and clear the gradient. Return the gradient's norm before clipping.

        Args:
            learning_rate: The rate of this step. By default it is the Learner's `learning_rate`.

        Example:
            >>> norm = learner.optim_step(1e-5 * min(1, (learner.step + 1) / 10))
        """
        rate = self.recipe.learning_rate if learning_rate is None else float(learning_rate)
        self._agree("optim_step", rates=repr(rate))
        if not 0 <= rate < math.inf:
            raise UserError(f"The learning rate is {rate}. Give one of 0 or more.")
        try:
            norm = self.gradient_norm()
            if not math.isfinite(norm):
                raise RunError(f"The gradient's norm is {norm}. It was cleared, and not applied. Check the loss.")
            self.clip_gradient(norm)
            for group in self.optimizer.param_groups:
                group["lr"] = rate
            self.apply_gradient()
        finally:
            self.clear_gradient()
        return norm

    def save_state(self, path: str | os.PathLike[str]) -> None:
        """Write the weights, AdamW's state and `step`. This Learner's earlier state in that folder is replaced.

        Args:
            path: A folder. It becomes a checkpoint, which `finetune export` and `finetune eval` take too.

        Example:
            >>> learner.save_state("runs/loop/state")
        """
        self._agree("save_state")
        if any(parameter.grad is not None for parameter in self.trained_parameters.values()):
            raise UserError("A state holds no gradient, and one is waiting. Call optim_step before save_state.")
        folder = Path(path).expanduser()
        provenance = self.world.first(lambda: self._owner.provenance(self.step))
        replaceable = partial(self._owner.replaceable_state, folder)
        self.world.first(replaceable)
        identity = self.source.identity.to_stored() | {"seed": self.recipe.seed}
        details = {"identity": identity, "origin": None, "samplings": self._samplings}
        self.saver.start_checkpoint(folder, self.optimizer, provenance, details, replaceable).commit()

    def load_state(self, path: str | os.PathLike[str]) -> None:
        """Go back to a saved state, with its weights, AdamW's state, `step`, tokenizer, template and stop ids.

        Args:
            path: A state that any layout has saved, or a run's checkpoint.

        Example:
            >>> learner.load_state("runs/loop/state")
        """
        self._agree("load_state")
        checkpoint = self.world.first(lambda: named_checkpoint(os.fspath(path)))
        if changes := checkpoint.model.changes_to(self.source.identity):
            raise UserError(f"{checkpoint.path} is of another model:\n{changes}Build the Learner as it was then.")
        source = model_of_state(self.source, checkpoint)
        check_optimizer_class(checkpoint, self.optimizer)
        self.load_weights(source)
        self.load_optimizer_state(checkpoint)
        self.step = checkpoint.step
        self._samplings = checkpoint.manifest.get("samplings", 0)
        self.source = source
        vars(self).pop("_extender", None)  # The state may have another template.
        self.model.generation_config = GenerationConfig.from_dict(source.served_generation)
        self.saver = Saver(source, self.recipe, self.layout, self._engine)
        self.saver.read_assets()  # The state's folder may be gone by the next save.
        self._owner.adopt(checkpoint)

    def save_model(self, path: str | os.PathLike[str]) -> None:
        """Write a Hugging Face model, or a PEFT adapter. This Learner's earlier model in that folder is replaced.

        Args:
            path: A folder. Other files in it are left alone.

        Example:
            >>> learner.save_model("models/mine")
        """
        self._agree("save_model")
        folder = Path(path).expanduser()
        provenance = self.world.first(lambda: self._owner.provenance(self.step))
        self.saver.export(folder, provenance, partial(self._owner.check_model_folder, folder))

    def _agree(self, call: str, **arguments: object) -> None:
        """Refuse to go on unless every rank is making this call, with these arguments."""
        calls = self.world.gather((call, arguments))
        for rank, (other_call, other_arguments) in enumerate(calls):
            if other_call != calls[0][0]:
                raise UserError(
                    f"Rank 0 called {calls[0][0]} while rank {rank} called {other_call}. Every rank must make the same "
                    "calls, also those that save."
                )
            for name, value in calls[0][1].items():
                if other_arguments[name] != value:
                    raise UserError(f"The ranks gave different {name} to {call}. Give every rank the same.")

    # Weights.

    @property
    def trained_parameters(self) -> dict[str, nn.Parameter]:
        """The parameters that checkpoints and exports hold: all of them, or an adapter's. Some may be frozen."""
        return self._engine.own_parameters

    @property
    def has_weights(self) -> bool:
        return bool(self._engine.parameters)

    def load_weights(self, model: Model | None = None) -> None:
        """Fill the weights from the Learner's own model, or from another that has the same parameters."""
        model = model or self.source
        self.world.each(model.fetch_weights)
        if checkpoint := model.checkpoint:
            self.world.each(lambda: checkpoint.verify(self.rank, self.world.size))
        self.fill_weights(model.read)
        model.weights.load_buffers(self.model)

    def fill_weights(self, read: Callable[[str, Tensor], Tensor]) -> None:
        """Fill the weights from a function that returns this rank's part of a parameter, given its name and itself."""

        def fill() -> None:
            for name, parameter in self._engine.parameters.items():
                local(parameter).copy_(read(name, parameter))

        self._engine.allocate(self.recipe.offloads)
        self.clear_gradient()
        self.world.each(fill)

    def drop_gathered_weights(self) -> None:
        """Call this after other code may have run the stock model. The copies that FSDP kept would go stale."""
        self._engine.drop_gathered_weights()
        self._sampler.forget_replies()

    def read_weights(self, model: Model) -> dict[str, Tensor]:
        """Return this rank's part of another model's values for the weights that train, on the host."""
        self.world.each(model.fetch_weights)
        return {name: model.read(name, parameter).clone() for name, parameter in self.trained_parameters.items()}

    @contextlib.contextmanager
    def holding(self, weights: dict[str, Tensor]) -> Iterator[None]:
        """Within the block, the model has these weights from the host, and `weights` has the model's own."""

        def swap() -> None:
            for name, values in weights.items():
                shard = local(self._engine.parameters[name])
                weights[name] = shard.to("cpu", copy=True)
                shard.copy_(values)
            self.drop_gathered_weights()

        swap()
        try:
            yield
        finally:
            swap()

    def release(self) -> None:
        """Free the weights. The Learner cannot be used afterwards."""
        self._engine.release()

    def as_exported(self) -> contextlib.AbstractContextManager[None]:
        """Within the block, the model computes what its export would. Where that needs a copy, it is on the host."""
        rounding = self.saver.export_rounding
        rounded = {}
        if rounding.changes_the_model(compute_dtype(self.recipe)):
            for name, parameter in self.trained_parameters.items():
                rounded[name] = rounding.apply(name, local(parameter).to("cpu", copy=True), shard_of(parameter))
        return self.holding(rounded)

    @contextlib.contextmanager
    def _rounding(self) -> Iterator[None]:
        """Within the block, the weights reach bf16 by stochastic rounding. Blocks may be nested."""
        if not self.recipe.bf16 or self._is_dithered or not self.has_weights:
            yield
            return
        self._is_dithered = True
        try:
            with dithered(self._engine, self.recipe.offloads):
                yield
        finally:
            self._is_dithered = False

    # Planning a step.

    def expect(self, workload: Workload) -> None:
        """Say what the steps will hold, so that the memory levels and the chunks are chosen once for all of them."""
        self._workload = workload
        self._memory_model = replace(self._memory_model, second_head=workload.second_head)
        if workload.demand:
            self._engine.decoder.use_levels(self._fit(workload.demand))

    @property
    def memory(self) -> MemoryPlan:
        """What is recomputed, and how large a chunk is."""
        return self._engine.decoder.memory

    @property
    def kernel_description(self) -> str:
        return self._engine.backend.description

    @property
    def planner(self) -> Planner:
        """The workload's planner, with the chunks that fit this device. It needs no model, so a worker can run it."""
        assert self._workload
        return fitted(self._workload.planner, self.memory)

    def arrange(self, documents: list[Document]) -> Step:
        """Plan a step of these documents. Without a workload, this also chooses the memory levels for that step."""
        self._sampler.forget_replies()  # A pass needs their memory.
        lengths = [len(document.ids) for document in documents]
        longest = max(lengths, default=1)
        if self.layout.ring > 1:
            check_ring_suits(self._shape, self.source.spec, longest)
        if self._workload:
            planner = self._workload.planner
        else:
            budget = self.recipe.per_device_max_tokens or max(lengths, default=0) + ROOM_FOR_BRANCHES
            planner = make_planner(self.recipe, self.layout, self.source.spec, budget)
        if not (self._workload and self._workload.demand):
            shares = [work for each in planner.arrange(documents, lengths, None).shares for work in each]
            self._engine.decoder.use_levels(self._fit(Demand.of(shares, longest, planner.max_tokens)))
        return fitted(planner, self.memory).arrange(documents, lengths, self.rank)

    def _fit(self, demand: Demand) -> MemoryPlan:
        memory_model = replace(self._memory_model, demand=demand)
        plan = choose(memory_model, self._device_room, self._host_room)
        self.expected_peak = memory_model.footprint(plan).peak
        return plan

    def _plan_examples(self, examples: Examples, is_plain_loss: bool) -> tuple[Step, list[int]]:
        """Return the step of these examples, and the number of targets in each example."""
        documents: list[Document] = []
        counts: list[int] = []

        def read() -> str:
            documents[:], counts[:] = read_examples(
                examples, self._shape.vocabulary, self.source.spec.marker, is_plain_loss
            )
            hasher = xxhash.xxh3_64(repr(counts).encode())
            for document in documents:
                hasher.update(document.ids.tobytes() + document.targets.tobytes())
            return hasher.hexdigest()

        if len(set(self.world.each(read))) > 1:
            raise UserError("The ranks gave different examples. Give each all of them: the Learner divides the work.")
        return self.arrange(documents), counts

    # Running a step.

    def score(self, step: Step, states: bool = False, temperature: float = 1.0) -> np.ndarray:
        """Return the log-probability of every target of `step.documents` in turn, or else its last hidden state."""
        if list(map(id, step.documents)) != list(map(id, step.planned)):
            step = self.arrange(step.documents)
        with self._rounding():
            return passes.score(self._engine, step, self.before_pass, states, temperature)

    def losses(self, step: Step) -> np.ndarray:
        """Return the cross-entropy of every target of `step.documents` in turn."""
        return -self.score(step).astype(np.float64)

    def shares(self, step: Step, objective: Objective) -> list[Tensor]:
        """Run a step forward, and backward too if gradients are on. Over all ranks, the result sums to the loss."""
        had_gradient = any(parameter.grad is not None for parameter in self._engine.parameters.values())
        backward_passes = self._engine.backward_passes
        drops = torch.is_grad_enabled() and objective.uses_dropout
        dropout = self._engine.with_dropout(self.recipe.seed, self.step) if drops else contextlib.nullcontext()
        try:
            with self._rounding(), dropout:
                outcome = passes.run_step(self._engine, step, objective, self.before_pass)
        except BaseException:
            if self._engine.backward_passes > backward_passes:  # A part of this step is in the gradient.
                self.clear_gradient()
                self._has_partial_gradient = had_gradient
            raise
        self.metrics = outcome.metrics
        return outcome.shares

    def run(self, step: Step, objective: Objective) -> Tensor:
        """Do the same, and return this rank's share of the loss as one number."""
        return sum(self.shares(step, objective), torch.zeros((), device=self.world.device))

    def total(self, share: Tensor) -> float:
        """Add up the ranks' shares of a loss."""
        return self.world.all_reduce([float(share)])[0]

    @property
    def chat_encoder(self) -> ChatEncoder:
        """Turns a chat into the tokens that a server would give the model."""
        return ChatEncoder(self.source.needed_tokenizer(), split_turns=True)

    def play(self, episodes: list[Episode], player: Player, sampling: Sampling) -> list[Episode]:
        """Sample episodes to their end from the present weights, and return all of them on every rank."""
        with self._rounding():
            return self._sampler.play(episodes, player, sampling)

    def end_step(self) -> int:
        """Wait for the device, and return the most memory that this rank has used since the last call."""
        return self._engine.end_step(self.recipe.cuda_empty_cache)

    # The optimizer.

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The optimizer that `use_optimizer` was given, or else AdamW with the Learner's settings."""
        if self._optimizer is None:
            kind, arguments = default_optimizer(self.recipe)
            groups = parameter_groups(self.trained_parameters, decayed_names(self.model), self.recipe.weight_decay)
            self._optimizer = kind(groups, **arguments)
        return self._optimizer

    def use_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Take an optimizer of the caller's. Its state must be numbers, and fp32 tensors of their parameter's shape."""
        check_optimizer(optimizer, self.trained_parameters)
        self._optimizer = optimizer
        self._is_optimizer_tried = False

    def load_optimizer_state(self, checkpoint: Checkpoint) -> None:
        self.world.each(lambda: load_optimizer(checkpoint, self.trained_parameters, self.optimizer))

    def gradient_norm(self) -> float:
        """Return the norm of the whole gradient. It is the same number on every rank."""
        if self._has_partial_gradient:
            raise RunError(
                "A forward_backward failed halfway through its backward passes, which spoilt the gradient of the calls "
                "before it. No step was taken. Repeat all of this step's calls."
            )
        return self._engine.gradient_norm()

    def clip_gradient(self, norm: float) -> None:
        """Scale the gradient, whose norm is given, down to `max_grad_norm`."""
        self._engine.clip(norm, self.recipe.max_grad_norm)

    def apply_gradient(self) -> None:
        """Step the optimizer. With no gradient, that changes nothing but `step`."""
        if self._is_optimizer_tried:
            take_step(self.optimizer)
        else:
            take_first_step(self.optimizer)
            self._is_optimizer_tried = any(parameter.grad is not None for parameter in self.model.parameters())
        self.drop_gathered_weights()
        self.step += 1
        self._samplings = 0

    def clear_gradient(self) -> None:
        self.drop_gathered_weights()
        self.model.zero_grad()
        self._has_partial_gradient = False


def _room_on_all_ranks(world: World) -> tuple[float, float]:
    """Return the bytes that every rank has on its device, and on its host. All must plan for the same room."""
    on_host = host.memory() / world.launch.local_ranks
    if world.device.type == "cpu":
        room = on_host / 3, math.inf  # The heap holds on to freed tensors, which can double what a process takes.
    else:
        on_device = torch.get_device_module(world.device).get_device_properties(world.device).total_memory
        room = on_device * USABLE_SHARE, on_host - PROCESS_BYTES
    each = world.gather(room)
    return min(device for device, _ in each), min(on_host for _, on_host in each)
