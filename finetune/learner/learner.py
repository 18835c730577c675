"""The Learner: forward, backward, an optimizer's step and saving, for a loop of anyone's own."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from transformers import GenerationConfig

from finetune.batching.microbatch import Document
from finetune.batching.step import Planner, Step
from finetune.config.rules import RULES
from finetune.data.steps import ROOM_FOR_BRANCHES
from finetune.engine.decoding.prefix_cache import PrefixCache
from finetune.engine.decoding.sampler import Reply, Request, Sampler, Sampling
from finetune.engine.dither import dithered
from finetune.engine.engine import Between, Engine
from finetune.engine.fitting import PROCESS_BYTES, choose, fitted
from finetune.engine.memory import USABLE_SHARE, Demand, MemoryModel
from finetune.engine.parallel.apply import checked_backend, compute_dtype, parallelize
from finetune.engine.parallel.ring import load_library
from finetune.engine.recompute import MemoryPlan
from finetune.engine.shape import shape_of
from finetune.learner import passes, saving
from finetune.learner.blueprint import Blueprint, from_settings
from finetune.learner.examples import read_examples
from finetune.learner.exporting import Exporter
from finetune.learner.objectives.base import Objective, StepLoss
from finetune.learner.objectives.choice import Function
from finetune.learner.sampling import Talk, decoding
from finetune.learner.state import TrainState
from finetune.models.activated import act_from_marker
from finetune.models.build import empty_model
from finetune.models.export.assets import served_generation
from finetune.models.quantized.packed import formats_of
from finetune.models.rounding import rounded
from finetune.models.shards import local, shard_of
from finetune.models.weight_files import load_buffers
from finetune.run.run import check_ring_suits, make_planner
from finetune.support import devices, host
from finetune.support.errors import RunError, UserError
from finetune.support.files import digest

Examples = Sequence[dict[str, Any]]


class Learner:
    """`Learner("Qwen/Qwen3-8B", lora_r=16, bf16=True)`, in one process or on every rank of a launcher.

    The settings are a recipe's keys. Every rank makes the same calls, and gets the same answers.
    """

    def __init__(self, model: str | os.PathLike[str] | Blueprint, /, **settings: Any) -> None:
        """Our own commands give a blueprint, and then `load` the weights."""
        self._plan, source = (model, None) if isinstance(model, Blueprint) else from_settings(model, settings)
        self.recipe, self.world, self._shape = self._plan.recipe, self._plan.mesh.world, shape_of(self._plan.spec)
        self.engine = self._build()
        self.rank = self.world.rank
        self.step = 0  # how many times `optim_step` has been called
        self.metrics: dict[str, float] = {}  # those that the last loss gave
        self.between: Between = lambda: None
        if source:
            self.load(source.read)

    # For scripts.

    @property
    def model(self) -> Any:
        """The stock model, sharded."""
        return self.engine.model

    @property
    def tokenizer(self) -> Any:
        return self.exporter.product.tokenizer

    def forward(self, examples: Examples) -> list[Tensor]:
        """For each example, the log-probability of each of its targets."""
        step, counts = self._read(examples)
        return list(torch.from_numpy(self.score(step)).split(counts))

    def forward_backward(self, examples: Examples, loss: Callable[[list[Tensor]], StepLoss] | None = None) -> float:
        """Add the gradient of `loss(log_probs)`, by default of the mean cross-entropy. Returns its value."""
        (step, counts), objective = self._read(examples), Objective()
        if loss:
            objective = Function(lambda by_document: loss(list(torch.cat(by_document).split(counts))))
        with torch.enable_grad():
            return self.world.all_reduce([float(self.run(step, objective))])[0]

    def generate(
        self,
        prompts: Sequence[Any],
        num_generations: int = 1,
        max_new_tokens: int = 512,
        temperature: float = 1.0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> list[dict[str, Any]]:
        """Sample from the present weights. Each prompt's replies come in turn, as examples for the other calls."""
        if not (num_generations >= 1 and max_new_tokens >= 1 and 0 <= temperature < math.inf and 0 < top_p <= 1):
            raise UserError("generate takes counts from 1, a temperature from 0, and a top_p above 0 and up to 1.")
        talk, seed = self.talk, self.recipe.seed if seed is None else seed
        asked = [talk.prompt(number, prompt, self._shape.vocabulary) for number, prompt in enumerate(prompts)]
        if len(set(self.world.gather(digest([[x.tolist() for x in asked], seed])))) > 1:
            raise UserError("The ranks gave different prompts. Give each all of them.")
        numbers = list(itertools.product(range(len(asked)), range(num_generations)))
        requests = [Request(asked[n], talk.stop_ids, (seed, self.step, n, sample)) for n, sample in numbers]
        replies = self.sample(requests, Sampling(max_new_tokens, temperature, top_p, talk.backend.get_vocab_size()))
        return [
            {"prompt_index": n, "text": x.text(talk.backend), "finish_reason": x.finish_reason, **x.after(asked[n])}
            for (n, _), x in zip(numbers, replies, strict=True)
        ]

    def optim_step(self, learning_rate: float | None = None) -> float:
        """Clip the gradient, step AdamW, and clear the gradient. Returns its norm before clipping."""
        rate = self.recipe.learning_rate if learning_rate is None else float(learning_rate)
        if not 0 <= rate < math.inf:
            raise UserError(f"The learning rate is {rate}. Give one of 0 or more.")
        try:
            _, norm = self.engine.totals(torch.zeros(()))
            if not math.isfinite(norm):
                raise RunError(f"The gradient's norm is {norm}. It was cleared, and not applied. Check the loss.")
            self.engine.clip(norm, self.recipe.max_grad_norm)
            for group in self._optimizer.param_groups:
                group["lr"] = rate
            self._optimizer.step()
        finally:
            self.model.zero_grad()
            self.engine.drop_gathered_weights()
        self.step += 1
        return norm

    def save_state(self, path: str | os.PathLike[str]) -> None:
        """Write the weights, AdamW's state and `step`. An earlier state in that folder is replaced."""
        if any(parameter.grad is not None for parameter in self.engine.own_parameters.values()):
            raise UserError("A state holds no gradient, and one is waiting. Call optim_step before save_state.")
        saving.save_state(self.exporter, self._state, self.step, Path(path).expanduser().resolve())

    def load_state(self, path: str | os.PathLike[str]) -> None:
        """Go back to a state that any layout saved, or to a run's checkpoint."""
        checkpoint = saving.open_state(self.exporter, Path(path).expanduser())
        self.model.zero_grad()
        self.engine.drop_gathered_weights()
        self.world.each(lambda: self._state.load(checkpoint))
        self.step = checkpoint.step

    def save_model(self, path: str | os.PathLike[str]) -> None:
        """Write a Hugging Face model, or a PEFT adapter."""
        folder, product = Path(path).expanduser(), self.exporter.product
        self.world.first(lambda: saving.refuse_foreign_folder(folder, [self.exporter.base, product.inherited]))
        if not self.engine.weights_are_finite():
            raise RunError("The weights are not finite, so they were not saved. Go back with load_state.")
        self.exporter.write(folder, saving.describe(product, self.step))

    # For objectives, and for our own commands.

    def load(self, read: Callable[[str, Tensor], Tensor]) -> None:
        """`read(name, parameter)` gives this rank's part of a weight."""

        def fill() -> None:
            for name, parameter in self.engine.parameters.items():
                values = read(name, parameter)
                if parameter.dtype == torch.bfloat16:
                    values = rounded(name, values, parameter.dtype, shard_of(parameter))
                local(parameter).copy_(values)

        self.engine.allocate(self.recipe.offloads)
        self.world.each(fill)

    def arrange(self, documents: list[Document]) -> Step:
        """Unless a run has said what to expect, this also chooses the memory levels, so run the step next."""
        lengths, decoder = [len(document.ids) for document in documents], self.engine.decoder
        planner = self._planner(lengths)
        if not self._plan.demand:
            shares = [work for each in planner.arrange(documents, lengths, None).shares for work in each]
            decoder.use_levels(self._choose(Demand.of(shares, max(lengths, default=1), planner.max_tokens)))
        return fitted(planner, decoder.memory).arrange(documents, lengths, self.world.rank)

    def score(self, step: Step, states: bool = False) -> np.ndarray:
        """The log-probability of every target of `step.documents` in turn, or its last hidden state."""
        if list(map(id, step.documents)) != list(map(id, step.planned)):
            step = self.arrange(step.documents)
        with self._computing():
            return passes.score(self.engine, step, self.between, states)

    def losses(self, step: Step) -> np.ndarray:
        return -self.score(step).astype(np.float64)

    def shares(self, step: Step, objective: Objective) -> list[Tensor]:
        """Run a step, and backward too if gradients are on. Summed over all ranks, the result is its loss."""
        with self._computing():
            outcome = passes.run_step(self.engine, step, objective, self.between)
        self.metrics = outcome.metrics
        return outcome.shares

    def run(self, step: Step, objective: Objective) -> Tensor:
        """The same, as this rank's one share."""
        return sum(self.shares(step, objective), torch.zeros((), device=self.world.device))

    def sample(self, requests: list[Request], sampling: Sampling) -> list[Reply]:
        """All ranks decode the same replies, since each holds only a part of the weights."""
        gathered = self._shape.parameters * compute_dtype(self.recipe).itemsize
        with self._computing(), decoding(self.engine, gathered < self._room[0] / 4, self.recipe.fsdp) as agree:
            replies = Sampler(PrefixCache(self.model, self._plan.spec.marker), sampling, agree).all_replies(requests)
        return self.world.first(lambda: replies)

    @cached_property
    def talk(self) -> Talk:
        return Talk.of(self.exporter.product)

    @cached_property
    def exporter(self) -> Exporter:
        assert self._plan.product
        return Exporter(self.engine, self._plan.product)

    def _computing(self) -> contextlib.AbstractContextManager[None]:
        if self.recipe.bf16 and self._plan.rules == RULES:
            return dithered(self.engine, self.recipe.offloads)
        return contextlib.nullcontext()

    def _build(self) -> Engine:
        """The ranks agree on the kernels, and on how much to recompute. The stock model is then split and sharded."""
        plan, dtype, device = self._plan, compute_dtype(self.recipe), self.world.device
        if plan.mesh.layout.ring > 1:
            load_library()
        backend = checked_backend(plan.mesh, self._shape, self.recipe)
        on_host = host.memory() / self.world.launch.local_ranks
        if device.type == "cpu":
            room = on_host / 2, math.inf
        else:
            on_device = torch.get_device_module(device).get_device_properties(device).total_memory
            room = on_device * USABLE_SHARE, on_host - PROCESS_BYTES
        # Plans differ in their collectives, so all ranks must choose the same.
        self._room = [min(each) for each in zip(*self.world.gather(room), strict=True)]
        generation = min(self.world.gather(devices.generation(device)))
        sizes = self._shape, self.recipe, plan.mesh.layout, device.type == "cpu"
        self._memory = MemoryModel(
            *sizes, plan.demand or Demand(), backend.kernel_names, plan.second_head, plan.trains, generation
        )
        model = empty_model(plan.spec, dtype).train(plan.trains)
        if not plan.trains:
            for parameter in model.parameters():
                parameter.requires_grad_(False).data = parameter.data.to(dtype)
        if plan.product:  # whoever runs the model gets the one that would be served
            model.generation_config = GenerationConfig.from_dict(served_generation(plan.product))
        load_buffers(model, plan.stored)
        formats = formats_of(model, plan.spec, plan.stored)
        decoder = parallelize(model, self._shape, self.recipe, plan.mesh, self._choose(self._memory.demand), formats)
        if plan.spec.marker:
            act_from_marker(model, plan.spec.marker)
        return Engine(decoder, backend, plan.mesh)

    def _choose(self, demand: Demand) -> MemoryPlan:
        model = replace(self._memory, demand=demand)
        memory = choose(model, *self._room)
        self.expected_peak = model.footprint(memory).peak
        return memory

    def _planner(self, lengths: list[int]) -> Planner:
        plan, longest = self._plan, max(lengths, default=0)
        if plan.mesh.layout.ring > 1:
            check_ring_suits(self._shape, plan.spec, longest)
        budget = self.recipe.per_device_max_tokens or longest + ROOM_FOR_BRANCHES
        return plan.planner or make_planner(self.recipe, plan.mesh.layout, plan.spec, budget)

    def _read(self, examples: Examples) -> tuple[Step, list[int]]:
        read: list[tuple[list[Document], list[int]]] = []

        def content() -> str:
            read.append(read_examples(examples, self._shape.vocabulary, self._plan.spec.marker))
            hasher = xxhash.xxh3_64(repr(read[0][1]).encode())
            for document in read[0][0]:
                hasher.update(document.ids.tobytes() + document.targets.tobytes())
            return hasher.hexdigest()

        if len(set(self.world.each(content))) > 1:
            raise UserError("The ranks gave different examples. Give each all of them: the Learner divides the work.")
        return self.arrange(read[0][0]), read[0][1]

    @cached_property
    def _optimizer(self) -> torch.optim.AdamW:
        """Norm weights and biases get no weight decay."""
        recipe, own = self.recipe, self.engine.own_parameters.values()
        groups = [
            {"params": [parameter for parameter in own if parameter.ndim > 1], "weight_decay": recipe.weight_decay},
            {"params": [parameter for parameter in own if parameter.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, 0.0, (recipe.adam_beta1, recipe.adam_beta2), recipe.adam_epsilon, fused=True)

    @property
    def _state(self) -> TrainState:
        return TrainState(self.engine.own_parameters, self._optimizer)
