"""Random models and data of a given shape, our Trainer on them, and the two meters."""

import gc
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, TrainerCallback

from finetune import Trainer, load_recipe
from finetune.data.shards.mds import write_shards
from finetune.support import host
from finetune.support.files import write_json

Document = tuple[np.ndarray, np.ndarray]  # ids, and which are targets
_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "cpu": (16, 128, 448, 4, 1, 4096),
    "tiny": (2, 64, 128, 2, 1, 4096),
    "small": (4, 128, 448, 4, 2, 4096),
    "lexicon": (2, 32, 64, 2, 1, 65536),
    "narrow": (2, 32, 64, 1, 1, 4096),
    "grouped": (8, 128, 448, 8, 1, 4096),
    "wide": (4, 512, 1024, 8, 8, 8192),
    "wordy": (6, 192, 768, 6, 2, 32768),
    # Half of the next, with a smaller vocabulary. By arithmetic, the stock Trainer then needs under 60 GiB for any kind
    # at 32,768 tokens: 27 for the state of 1.8B parameters with experts, 14 for logits, and 15 for one layer's work.
    "gpu": (8, 2048, 8192, 32, 8, 32768),
    "slice": (2, 2048, 8192, 32, 8, 32768),  # by estimate, a million tokens take an H100 three minutes
    "1b": (16, 2048, 8192, 32, 8, 128256),
    "8b": (32, 4096, 14336, 32, 8, 128256),
    "70b": (80, 8192, 28672, 64, 8, 128256),
}
MARKER = [1, 2]  # of an activated adapter. Each claim begins with it
ON_GPU = torch.cuda.is_available()


KINDS = ("llama", "window", "experts", "hybrid", "hybrid_experts", "next", "sinks", "gemma4", "latent", "ministral3")


def make_config(shape: str, kind: str = "llama") -> Any:
    """The other kinds have the published models' patterns of layers, and about the Llama's work for a token."""
    sizes = dict(zip(_KEYS, SHAPES[shape], strict=True))
    heads, count, half = sizes["num_attention_heads"], sizes["num_hidden_layers"], sizes["intermediate_size"] // 2
    dim = sizes["hidden_size"] // heads

    def pattern(other: str, every: int) -> dict[str, Any]:
        kinds = [f"{other}_attention" if n % min(every, count) else "full_attention" for n in range(1, count + 1)]
        return {"layer_types": kinds} | ({"sliding_window": 1024 if ON_GPU else 512} if other == "sliding" else {})

    recurrent = {"num_key_heads": heads // 2, "num_value_heads": heads, "key_head_dim": dim, "value_head_dim": dim}
    hybrid = pattern("linear", 4) | {f"linear_{key}": x for key, x in recurrent.items()}
    # TRL alone would add a balancing loss.
    routed = {"num_experts_per_tok": 2, "moe_intermediate_size": half, "router_aux_loss_coef": 0.0}
    both = hybrid | routed | {"num_experts": 8, "shared_expert_intermediate_size": half}
    latent = {"q_lora_rank": 2 * dim, "kv_lora_rank": 2 * dim, "qk_nope_head_dim": dim, "qk_rope_head_dim": dim // 2}
    latent |= {"v_head_dim": dim, "head_dim": dim // 2, "num_key_value_heads": heads, "first_k_dense_replace": 1}
    gemma4 = {"global_head_dim": 512 if ON_GPU else 2 * dim, "hidden_size_per_layer_input": dim}
    family, own = {
        "llama": ("llama", {}),
        "window": ("gemma3_text", pattern("sliding", 6)),
        "experts": ("qwen3_moe", routed | {"num_experts": 8}),
        "hybrid": ("qwen3_5_text", hybrid),
        "hybrid_experts": ("qwen3_5_moe_text", both),
        "next": ("qwen3_next", both),
        "sinks": ("gpt_oss", pattern("sliding", 2) | routed | {"num_local_experts": 8, "intermediate_size": half}),
        "gemma4": ("gemma4_text", pattern("sliding", 6) | gemma4 | {"vocab_size_per_layer_input": sizes["vocab_size"]}),
        "latent": ("deepseek_v3", latent | routed | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1}),
        "ministral3": ("ministral3", {}),
    }[kind]
    common = {"head_dim": dim, "max_position_embeddings": 2**23, "tie_word_embeddings": False}
    return AutoConfig.for_model(family, **sizes | common | own)


def make_model(folder: Path, shape: str, seed: int = 0, kind: str = "llama") -> Path:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(make_config(shape, kind), dtype=torch.float32).save_pretrained(folder)
    return folder


def make_adapter(model: Path, activated: bool) -> Path:
    """A new adapter of rank 16 on all linear layers, by stock PEFT."""
    from peft import LoraConfig, get_peft_model

    marker = MARKER if activated else None
    config = LoraConfig(
        task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear", alora_invocation_tokens=marker
    )
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(model / "adapter")
    return model / "adapter"


def claims(books: int, each: int, length: int) -> list[list[Document]]:
    """A row per claim: the book, about 50 tokens of claim, and about 100 of answer."""
    random, rows = np.random.default_rng(0), []
    for _ in range(books):
        book = random.integers(3, 4096, length)
        for _ in range(each):
            claim, answer = random.integers(40, 61), random.integers(80, 121)
            ids = np.r_[book, MARKER, random.integers(3, 4096, claim + answer - len(MARKER))]
            rows.append([(ids, np.arange(len(ids)) >= length + claim)])
    return rows


def chats(rows: int, each: int, shortest: int = 60, longest: int = 450) -> list[list[Document]]:
    """Unrelated documents whose second half is the answer."""
    random = np.random.default_rng(0)
    lengths = random.integers(shortest, longest, (rows, each))
    return [[(random.integers(3, 4096, n), np.arange(n) >= n // 2) for n in row] for row in lengths]


def _answered(history: np.ndarray, *parts: np.ndarray) -> list[Document]:
    ids = np.concatenate([history, *parts])
    return [(ids, np.arange(len(ids)) >= len(history))]


def trace(length: int, turns: int = 30) -> list[list[Document]]:
    """A reasoning trace split by turn, whose last example has about `length` tokens.

    An eighth is the system prompt and task. A turn is a tool's result, reasoning that later turns drop, and a call, in
    the proportions 4 : 2 : 1.
    """
    random, rows, unit = np.random.default_rng(0), [], max(1, length * 7 // 8 // turns // 5)
    history = random.integers(3, 4096, length // 8)
    for _ in range(turns):
        result, thought, call = (random.integers(3, 4096, share * unit) for share in (4, 2, 1))
        history = np.r_[history, result]
        rows.append(_answered(history, thought, call))
        history = np.r_[history, call]
    return rows


def rollouts(length: int) -> list[list[Document]]:
    """Eight rollouts of one task. The task is half of each, and they then branch in two, three times over."""
    random = np.random.default_rng(0)
    task, paths = random.integers(3, 4096, length // 2), [np.zeros(0, int)]
    for _ in range(3):
        paths = [np.r_[path, random.integers(3, 4096, length // 6)] for path in paths for _ in range(2)]
    return [_answered(task, path) for path in paths]


def write_rows(folder: Path, rows: list[list[Document]]) -> Path:
    def columns(row: list[Document]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        bounds = np.cumsum([0] + [len(ids) for ids, _ in row])
        ids, mask = (np.concatenate(parts) for parts in zip(*row, strict=True))
        return ids, np.c_[bounds[:-1], bounds[1:]], mask

    write_shards(folder, map(columns, rows))
    return folder


def our_trainer(
    folder: Path, model: Path, rows: list[list[Document]], callbacks: list[Any], **settings: Any
) -> Trainer:
    """Every step holds all the rows."""
    recipe = {
        "model_name_or_path": model, "tokenized_mds_train": write_rows(folder / "data", rows),
        "output_dir": folder / "run",
        "cache_dir": folder / "cache", "global_batch_size": len(rows), "bf16": ON_GPU, "learning_rate": 1e-4,
        "lr_scheduler_type": "constant", "save_steps": 0, "log_level": "error", "disable_tqdm": True,
    }  # fmt: skip
    return Trainer(load_recipe(**recipe | settings), callbacks)


class Meter(TrainerCallback):
    """Each step's loss and wall time. Of several steps, the first only warms up."""

    def __init__(self) -> None:
        self.ends: list[float] = []
        self.losses: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())

    on_train_begin = on_step_end

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" in logs:
            self.losses.append(float(logs["loss"]))

    @property
    def seconds(self) -> float:
        return float(np.median(np.diff(self.ends)[1 if len(self.ends) > 2 else 0 :]))


class Peak(NamedTuple):
    overall: int
    in_layers: int  # from the first attention backward on, which leaves out the loss. On a GPU, the same as `overall`


def peak_bytes(train: Callable[[TrainerCallback], object]) -> Peak:
    """The most tensor memory alive up to the end of one step, counted at torch's allocator."""
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)

    class Stop(TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            # While weights load, the profiler counts each mapping of their file as memory, though all share its pages.
            with torch.profiler.record_function("loaded"):
                pass

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            self.peak = torch.cuda.max_memory_allocated() if ON_GPU else profile.stop()

    stop = Stop()
    gc.collect()  # an earlier run's tensors, freed during this one, would count against it
    torch.cuda.reset_peak_memory_stats() if ON_GPU else profile.start()
    train(stop)
    if ON_GPU:
        return Peak(stop.peak, stop.peak)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    alive = np.cumsum([event.nbytes() if event.name() == "[memory]" else 0 for event in events])
    first = next((n for n, event in enumerate(events) if event.name().endswith("attention_for_cpu_backward")), 0)
    loaded = next(n for n, event in enumerate(events) if event.name() == "loaded")
    return Peak(int(alive[loaded:].max()), int(alive[first:].max()))


class Results:
    """Figures that are written to a JSON file, if there is one, each time that one is added."""

    def __init__(self, path: Path | None, **about: Any) -> None:
        self.path, self.values = path, {"hardware": hardware(), **about}
        print(self.values["hardware"], flush=True)
        self.add()

    def add(self, **figures: Any) -> None:
        self.values |= figures
        if self.path:
            write_json(self.path, self.values)


def hardware() -> str:
    cpu = next((line.split(":")[1].strip() for line in _cpuinfo() if line.startswith("model name")), platform.machine())
    device = torch.cuda.get_device_name() if ON_GPU else f"{host.cores()} cores of {cpu}"
    return f"{device}; torch {torch.__version__}, transformers {transformers.__version__}"


def _cpuinfo() -> list[str]:
    return Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
