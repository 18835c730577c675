"""Large models through the real training step, on fake tensors and a fake process group. No GPU is involved.

It counts live tensor bytes on the rank that holds the targets, with the CUDA kernel wrapper, a GPU's tile sizes and the
work space that FlashAttention's backward allocates. It cannot see the allocator's fragments, the driver's context,
NCCL's buffers, or buffers that a second stream keeps alive a little longer. Experts get equal shares of the tokens, and
`Rule` stands in for flash-linear-attention.

A row in chunks peaks early on its way back, when the store is full. So its chunks run ahead without looking back, which
holds less than the way back does, and the trace ends after two chunks' backward.
"""

import argparse
import dataclasses
import json
import math
import tempfile
import weakref
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import transformers
from common import MARKER, make_config
from configs import QWEN_35B
from tokenizers import Tokenizer, models, pre_tokenizers
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from finetune import load_recipe
from finetune.batching.microbatch import MicroBatch
from finetune.data.synthetic import ANSWER, TAIL
from finetune.engine.attention.choice import Choice
from finetune.engine.attention.kernels.delta import FlaDelta
from finetune.engine.attention.kernels.flash import Flash2
from finetune.engine.engine import Engine
from finetune.engine.fitting import choose, fitted
from finetune.engine.memory import USABLE_SHARE
from finetune.engine.parallel import apply, experts
from finetune.engine.parallel.mesh import Mesh
from finetune.estimate.forecast import forecast
from finetune.estimate.host_memory import host_room
from finetune.learner.objectives.base import Objective
from finetune.models.build import empty_model
from finetune.models.quantized import packed
from finetune.models.shards import local
from finetune.run.resolve import resolve
from finetune.run.run import Run
from finetune.support import world
from finetune.support.gpus import find_gpu
from finetune.support.launch import Launch
from finetune.support.pages import HostPages

PARTS = ("reference", "adapters", "chunks", "quantized", "mesh")


class Meter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.on_host: weakref.WeakSet[Any] = weakref.WeakSet()
        self.now = self.peak = 0

    def count(self, storage: Any) -> None:
        key, size = id(storage), 0 if storage in self.on_host else storage.nbytes()
        if key not in self.sizes:
            weakref.finalize(storage, self._forget, key)
        self.now += size - self.sizes.get(key, 0)
        self.sizes[key], self.peak = size, max(self.peak, self.now)

    def _forget(self, key: int) -> None:
        self.now -= self.sizes.pop(key)

    def move_to_host(self, tensor: torch.Tensor) -> None:
        self.on_host.add(local(tensor).untyped_storage())
        self.count(local(tensor).untyped_storage())

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.count(tensor.untyped_storage())
        return result


class Operators:
    """The real operators' shapes, and backward's work space: fp32 query gradients, and key gradients per query head."""

    _flash_attention_forward = torch.ops.aten._flash_attention_forward

    @staticmethod
    def _flash_attention_backward(
        grad: torch.Tensor, q: torch.Tensor, k: torch.Tensor, *rest: Any, scale: float
    ) -> Any:
        work_space = q.float(), k.new_empty(2, len(k), *q.shape[1:])
        result = torch.ops.aten._flash_attention_backward(grad, q, k, *rest, scale=scale)
        del work_space
        return result


class Rule(torch.autograd.Function):
    """The tensors that the library's chunked delta rule keeps, and those that it makes on the way."""

    @staticmethod
    def _work_space(k: torch.Tensor, v: torch.Tensor, copies: int) -> list[torch.Tensor]:
        states = v.new_empty(copies, -(-v.shape[1] // 64), v.shape[2], k.shape[3], v.shape[3])
        return [states, v.new_empty(3 * copies, *v.shape)]

    @staticmethod
    def forward(ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: torch.Tensor) -> Any:
        ctx.save_for_backward(q.clone(), k.clone(), v, *rest, v.new_empty(*v.shape[:3], 64))
        return (Rule._work_space(k, v, 1), v.clone(), rest[-1].clone())[1:]

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> Any:
        *inputs, _solved = ctx.saved_tensors
        return (Rule._work_space(*inputs[1:3], 2), *map(torch.empty_like, inputs))[1:]


def _kernel(_name: str, _need: Any, _gather: Any, among: Any) -> Choice:
    rule = FlaDelta(lambda *inputs, initial_state, **_: Rule.apply(*inputs, initial_state))
    return Choice(rule if rule.name in among else Flash2(Operators()), 0.0)


def _even_counts(leaving: torch.Tensor, _arriving: torch.Tensor, copies: int) -> np.ndarray:
    counts = [len(part) for part in np.array_split(np.empty(copies, bool), leaving.numel())]
    return np.array([counts, counts]).reshape(2, *leaving.shape)


def make_run(model: str, ranks: int, tokens: int, name: str = "bookclaim.yaml", **settings: Any) -> Run:
    """Resolve a recipe on synthetic books, for a model of which there is only a config."""
    config = QWEN_35B if model == "35b" else make_config(model).to_dict()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
        recipe = load_recipe(name, model_name_or_path=folder, **settings)
        if recipe.alora_invocation_string:  # A tokenizer of two words spells the marker.
            words = Tokenizer(models.WordLevel({"<unknown>": 0, "a": MARKER[0], "b": MARKER[1]}, "<unknown>"))
            words.pre_tokenizer = pre_tokenizers.Whitespace()
            transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
            recipe = recipe.model_copy(update={"alora_invocation_string": "a b"})
        books = [(tokens - TAIL, 1)] * recipe.global_batch_size
        return resolve(recipe, ranks, min(ranks, 8), books=books, download=False)


def _shortened(batch: MicroBatch) -> MicroBatch:
    if len(batch.chunks) == batch.frozen + 1:
        return batch
    ahead = {number: dataclasses.replace(x, passes=x.passes[:1]) for number, x in batch.ahead.items()}
    return dataclasses.replace(batch, ahead=ahead, training=batch.training[: len(ahead) + 2])


def trace(
    name_of_model: str, ranks: int, tokens: int, gpu: str = "A100-80GB", host: float = math.inf, **settings: Any
) -> None:
    run, meter, capacity = (
        make_run(name_of_model, ranks, tokens, **settings),
        Meter(),
        find_gpu(gpu).memory * USABLE_SHARE,
    )
    model, plan = run.memory_model(on_cpu=False), forecast(run, min(ranks, 8), find_gpu(gpu), host=host)
    memory = choose(model, capacity, host_room(run, min(ranks, 8), host))
    dist.init_process_group("fake", store=FakeStore(), rank=ranks - 1, world_size=ranks)
    fake = world.World(Launch("torchrun", ranks - 1, ranks, ranks - 1, ranks), torch.device("cpu"), 60, 60)
    resize, take = torch.UntypedStorage.resize_, HostPages.take
    random = np.random.default_rng(0)
    rows = [
        [(random.integers(3, 1000, tokens, np.int32), np.arange(tokens) >= tokens - ANSWER)]
        for _ in range(2 * run.layout.data)  # a second micro-batch peaks with the gradients of the first
    ]
    for ((ids, _),) in rows:
        ids[-TAIL:][: len(MARKER)] = MARKER
    step = fitted(run.planner, memory).plan(rows, True, ranks - 1)
    mesh = Mesh(fake, run.layout)
    empty = empty_model(run.spec, torch.bfloat16)
    _ = mesh.weights, mesh.ulysses, mesh.tensor, mesh.experts  # their tables of ranks must be real tensors
    with (
        mock.patch.object(apply, "choose_kernel", _kernel),
        mock.patch.object(experts, "_on_host", _even_counts),
        mock.patch.object(world.World, "all_max", lambda _, values: values),
        mock.patch.object(torch.UntypedStorage, "resize_", lambda s, n: (resize(s, n), meter.count(s))[0]),
        mock.patch.object(HostPages, "take", lambda s: (page := take(s), meter.move_to_host(page))[0]),
        mock.patch.dict(packed._BLOCKS_AT_ONCE, cpu=packed._BLOCKS_AT_ONCE["gpu"]),
        mock.patch.object(DeviceMesh, "__init__", unset_fake_temporarily()(DeviceMesh.__init__)),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        backend = apply.checked_backend(mesh, run.shape, run.recipe)
        formats = packed.likely_formats(_faked(empty), run.spec)
        engine = Engine(apply.parallelize(empty, run.shape, run.recipe, mesh, memory, formats), backend, mesh)
        parameters = list(engine.model.parameters())
        for parameter in parameters if run.recipe.offloads else ():
            meter.move_to_host(parameter)
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(lambda p: meter.move_to_host(p.grad))
        with meter:
            state = [] if run.recipe.offloads else [(local(p), _moments(p)) for p in parameters]
            for batch in step.micro_batches:
                engine.run(_shortened(batch), Objective(), lambda: None)
    del state
    world.leave()
    planned = dataclasses.replace(model, demand=dataclasses.replace(model.demand, targets=ANSWER)).footprint(memory)
    print(
        f"{name_of_model}, {ranks} x {gpu}, {tokens:,} tokens, {settings}, "
        f"{memory}, chunks of {memory.chunk_tokens}, {memory.stores_on_host} stores on the host: "
        f"traced {meter.peak / 2**30:.1f} GiB, planned {planned.peak / 2**30:.1f} of {capacity / 2**30:.1f}; planned "
        f"for the host {plan['host_memory']['total'] / 1e9:,.0f} GB; longest row {plan['longest_row']:,}",
        flush=True,
    )


def _moments(parameter: torch.Tensor) -> torch.Tensor:
    return torch.empty(2 if parameter.requires_grad else 0, *local(parameter).shape)


def _faked(model: Any) -> Any:
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(
                module,
                name,
                torch.nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype), parameter.requires_grad),
            )
    model.model.rotary_emb = type(model.model.rotary_emb)(config=model.config)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    if "reference" in arguments.only:
        for settings in ({}, {"memory_level": "lean"}, {"fsdp": "full_shard"}):
            trace("8b", 8, 131072, **settings)
    if "adapters" in arguments.only:
        for name in ("bookclaim-lora.yaml", "bookclaim-alora.yaml"):
            trace("8b", 1, 131072, name=name, per_device_max_tokens=131072)
    if "chunks" in arguments.only:
        trace("8b", 1, 131072, "RTX-4090", 96e9, name="bookclaim-lora.yaml")
        trace("8b", 1, 2**20, host=512e9, name="bookclaim-lora.yaml")
        trace("8b", 8, 5_250_000, host=2e12)
    if "quantized" in arguments.only:
        trace("8b", 1, 131072, "RTX-4090", 96e9, name="bookclaim-qlora.yaml", per_device_max_tokens=131072)
        trace("35b", 1, 262144, name="bookclaim-qlora.yaml", per_device_max_tokens=262144)
    if "mesh" in arguments.only:
        trace("70b", 32, 131072, fsdp="full_shard", seq_parallel_size=8, tensor_parallel_size=2)
        trace("35b", 16, 131072, fsdp="full_shard", expert_parallel_size=8)


if __name__ == "__main__":
    main()
