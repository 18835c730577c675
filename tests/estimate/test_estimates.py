"""The plan's figures against measurements: torch's FLOP counter, traced peaks, and the bytes of real collectives."""

import math

import pytest
import torch
from callbacks import During
from common import chats, claims, make_adapter, make_model, our_trainer, peak_bytes
from parity import ONE_CPU_STEP
from ranks import Ranks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from finetune.engine.flops import executed_flops
from finetune.estimate.timing import Clock, Speed
from finetune.support import pages

aten = torch.ops.aten


def _model(folder, kind, shape="small"):
    is_adapter = kind in ("lora", "alora", "qlora")
    model = make_model(folder / "model", shape, kind="llama" if is_adapter else kind)
    return model, {
        "init_from_adapter": make_adapter(model, kind == "alora"),
        "load_in_4bit": kind == "qlora",
    } if is_adapter else {}


class Flops(TorchDispatchMode):
    """By the formulas of torch's counter. It lacks the CPU's attention and grouped products, and the causal half."""

    def __init__(self):
        super().__init__()
        self.total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, operator, kwargs = function(*args, **(kwargs or {})), function._overloadpacket, kwargs or {}
        if "flash_attention_for_cpu" in function.__name__:
            backward = "backward" in function.__name__
            forward = flop_registry[aten._scaled_dot_product_flash_attention](*args[backward:][:3], out_val=None)
            self.total += forward * (2 if backward else 1) // (2 if any(x is True for x in args) else 1)
        elif operator is aten._grouped_mm:
            self.total += 2 * args[0].numel() * args[1].shape[-1]
        elif operator in flop_registry:
            self.total += flop_registry[operator](*args, **kwargs, out_val=result)
        return result


def _count_flops(folder):
    cases = [("llama", "none"), ("llama", "sparse"), ("experts", "lean"), ("alora", "light"), ("lora", "lean")]
    for kind, level in [*cases, ("window", "light"), ("hybrid", "light"), ("llama", "light")]:
        model, own = _model(here := folder / f"{kind}-{level}", kind)
        own |= {"chunk_tokens": 500} if (kind, level) == ("llama", "light") else {}
        counter, rows = Flops(), claims(1, 3, 1200)
        trainer = our_trainer(here, model, rows, [During(counter)], memory_level=level, **own, **ONE_CPU_STEP)
        trainer.train()
        work = trainer.get_train_dataloader().dataset.plan(0).work
        planned = executed_flops(trainer._run.shape, work, trainer._learner.memory.levels)
        # A window is computed in strips, and a recurrence in chunks, and both do more than they need.
        error = planned / counter.total - 1
        assert abs(error) < {"window": 0.12, "hybrid": 0.3}.get(kind, 0.03), (kind, level, error)


def test_flops_agree_with_torchs_counter(tmp_path):
    Ranks(1, _count_flops, tmp_path).wait()


def _trace_peaks(folder, cases):
    errors = {}
    for number, (shape, kind, level, book, *chunk) in enumerate(cases):
        (model, own), planned = _model(here := folder / str(number), kind, shape), []
        # Two micro-batches, so that the second runs with gradients already held, as in a real step.
        rows, budget = (claims(2, 1, book), book + 200) if book else (chats(2, 1, 900, 901), 900)
        own |= {"chunk_tokens": chunk[0]} if chunk else {}

        def train(
            stop,
            here=here,
            model=model,
            rows=rows,
            settings=own | {"memory_level": level, "per_device_max_tokens": budget},
            planned=planned,
        ):
            trainer = our_trainer(here, model, rows, [stop], **settings, **ONE_CPU_STEP)
            planned.append(trainer._learner.expected_peak)
            trainer.train()

        measured = peak_bytes(train).overall
        errors[str(cases[number])] = planned[0] / measured - 1
    assert max(map(abs, errors.values())) < 0.1, errors


_NEWER = ("hybrid_experts", "sinks", "gemma4", "latent")
PEAKS = {
    "levels": [("small", "llama", level, 2048) for level in ("none", "light", "lean", "sparse")],
    "frozen chunks": [("small", "alora", "lean", 4096)],
    "chunks": [("small", "llama", "lean", 2048, 512)],
    "logits": [("lexicon", "llama", "lean", 0)],
    "kinds": [("small", kind, "lean", 2048) for kind in ("experts", "hybrid", "window", "lora")],
    "all kept": [("small", kind, "none", 2048) for kind in ("experts", "hybrid", "window", "lora", "alora")],
    "newer kinds": [("small", kind, level, 2048) for kind in (*_NEWER, "qlora") for level in ("none", "lean")],
    "a window in chunks": [("small", "window", "lean", 3072, 1024)],
}


@pytest.mark.parametrize(
    "cases", [*list(PEAKS)[:4], *(pytest.param(x, marks=pytest.mark.slow) for x in list(PEAKS)[4:])]
)
def test_memory_is_within_a_tenth_of_the_traced_peak(tmp_path, cases):
    Ranks(1, _trace_peaks, tmp_path, PEAKS[cases], env={"CUDA_VISIBLE_DEVICES": ""}).wait()


class Traffic(TorchDispatchMode):
    """The bytes that this rank, one of two, hands to the other."""

    def __init__(self):
        super().__init__()
        self.exchanged = self.sharded = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "alltoall" in function.__name__:
            self.exchanged += args[1].nbytes / 2
        elif "allgather_base" in function.__name__:
            self.sharded += args[1].nbytes
        elif "reduce_scatter_base" in function.__name__:
            self.sharded += args[1].nbytes / 2
        return function(*args, **(kwargs or {}))


def _measure_traffic(folder, models):
    for number, ((model, own), level) in enumerate(models):
        traffic, layout = Traffic(), {"seq_parallel_size": 2, "fsdp": "full_shard", "memory_level": level}
        here = folder / f"{number}-{torch.distributed.get_rank()}"
        settings = own | layout | ONE_CPU_STEP | {"output_dir": folder / f"run-{number}"}
        trainer = our_trainer(here, model, claims(1, 2, 600), [During(traffic)], **settings)
        trainer.train()
        clock = Clock(trainer._run, trainer._learner.memory, 2, Speed(1.0))
        exchanged = torch.tensor(traffic.exchanged / 2)  # the mean of the ranks, of which one holds all the targets
        torch.distributed.all_reduce(exchanged)
        work = trainer.get_train_dataloader().dataset.plan(0).work
        assert clock.exchanged(work) == pytest.approx(float(exchanged), rel=0.05), (model, level)
        assert clock.sharded(work) == pytest.approx((traffic.sharded, 0), rel=0.05), (model, level)


def test_traffic_agrees_with_real_collectives(tmp_path):
    cases = ("llama", "light"), ("llama", "lean"), ("hybrid", "lean"), ("alora", "light")
    models = [(_model(tmp_path / f"{kind}-{level}", kind), level) for kind, level in cases]
    models[1][0][1]["chunk_tokens"] = 300
    Ranks(2, _measure_traffic, tmp_path, models, env={"CUDA_VISIBLE_DEVICES": ""}).wait()


def _offload_mixed_rows(folder):
    pages.PAGE_BYTES, taken, take = 2**16, set(), pages.HostPages.take
    pages.HostPages.take = lambda host: (page := take(host), taken.add(page))[0]
    rows = [row for book in (300, 1400, 700, 1000) for row in claims(1, 1, book)]
    rows = [[(ids + number % 2, mask)] for number, ((ids, mask),) in enumerate(rows)]
    settings = {"memory_level": "offload", "per_device_max_tokens": 1, "share_prefixes": False}
    trainer = our_trainer(folder, _model(folder, "llama")[0], rows, [], **settings | ONE_CPU_STEP | {"max_steps": 2})
    trainer.train()
    planned = trainer._run.memory_model(True).parked(("offload",) * 4, trainer._run.largest_micro_batch)
    assert len(taken) == math.ceil(planned / 2**16)


def test_host_memory_holds_for_rows_of_mixed_lengths(tmp_path):
    Ranks(1, _offload_mixed_rows, tmp_path).wait()
