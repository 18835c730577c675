"""long-finetune, TRL's SFTTrainer, its tree packer and the stock Trainer, side by side in one run.

All get the same weights, data, threads, precision and fused AdamW, and all recompute every layer. Each peer tries every
attention that runs here and several micro-batch sizes, and keeps its fastest. The losses must agree before a ratio is
printed. A peer that runs out of memory is recorded as that.
"""

import argparse
import contextlib
import gc
import importlib.metadata
import importlib.util
import itertools
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from common import (
    KINDS,
    ON_GPU,
    SHAPES,
    Document,
    Meter,
    Results,
    chats,
    claims,
    make_adapter,
    make_model,
    our_trainer,
    peak_bytes,
    rollouts,
    trace,
)
from packaging.version import Version
from tokenizers import Tokenizer, models
from torch.nn.attention import SDPBackend, sdpa_kernel

from finetune.batching.step import Planner, Work
from finetune.config.layout import Layout
from finetune.engine.flops import needed_flops, stock_flops
from finetune.engine.shape import Shape, shape_of
from finetune.models.adapter import read_adapter
from finetune.models.config import read_spec
from finetune.support import host
from finetune.support.gpus import recognise

OURS = {"ours": "light", "ours, lean": "lean", "ours, sparse": "sparse", "ours, auto": "auto"}
HAS_TRL = bool(importlib.util.find_spec("trl"))
HAS_TREE = HAS_TRL and Version(importlib.metadata.version("trl")) >= Version("1.20")
PEERS = ("TRL", "Trainer") if HAS_TRL else ("Trainer",)
IN_4BIT = "in-4bit"  # a file in the folder of a model that every trainer quantizes
TREE = "TreeRow"  # it is timed on the dense kind, where documents share prefixes
_RENAMED = hasattr(transformers.TrainingArguments, "activation_checkpointing")
CHECKPOINTING = "activation_checkpointing" if _RENAMED else "gradient_checkpointing"
_PACKAGES = {"flash_attention_2": "flash_attn", "flash_attention_3": "flash_attn_interface"}
ATTENTIONS = ["sdpa"]
if ON_GPU:
    ATTENTIONS += [
        "sdpa, cuDNN",
        "sdpa, flash",
        *(k for k, name in _PACKAGES.items() if importlib.util.find_spec(name)),
    ]
_FIRST_CHOICE = {"sdpa, cuDNN": SDPBackend.CUDNN_ATTENTION, "sdpa, flash": SDPBackend.FLASH_ATTENTION}


@dataclass(frozen=True)
class Setup:
    name: str
    compiled: bool = False
    attention: str = "sdpa"  # this and the next are for the peers
    micro_batch: int = 1


def stand_in_tokenizer() -> Any:
    backend = Tokenizer(models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, "<pad>"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def adapter_of(model: Path) -> Path | None:
    return model / "adapter" if (model / "adapter").exists() else None


def _shape(model: Path) -> Shape:
    adapter = adapter_of(model)
    return shape_of(replace(read_spec(model), adapter=adapter and read_adapter(adapter)))


def load_model(model: Path, attention: str = "sdpa") -> Any:
    own: dict[str, Any] = {"dtype": torch.float32, "attn_implementation": attention}
    if attention == "sdpa" and read_spec(model).text["model_type"] == "gpt_oss":  # which knows no sinks
        own["attn_implementation"] = "eager"
    if (model / IN_4BIT).exists():
        own["dtype"] = torch.bfloat16 if ON_GPU else torch.float32
        own["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=own["dtype"]
        )
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, **own)
    if adapter := adapter_of(model):
        from peft import PeftModel

        # Frozen weights in the compute type, as users load them for LoRA.
        base = loaded.bfloat16() if ON_GPU and not (model / IN_4BIT).exists() else loaded
        return PeftModel.from_pretrained(base, adapter, is_trainable=True)
    return loaded


def peer_settings(folder: Path, examples: int, micro_batch: int) -> dict[str, Any]:
    """Every step holds all the examples."""
    return {
        "output_dir": str(folder), "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": examples // micro_batch,
        "max_steps": 1, "learning_rate": 1e-4, "lr_scheduler_type": "constant", "optim": "adamw_torch_fused",
        "bf16": ON_GPU, "use_cpu": not ON_GPU, CHECKPOINTING: True, "logging_steps": 1, "save_strategy": "no",
        f"{CHECKPOINTING}_kwargs": {"use_reentrant": False}, "report_to": [], "disable_tqdm": True,
        "train_sampling_strategy": "sequential", "log_level": "error",
    }  # fmt: skip


def quietened(trainer: Any, callback: Any) -> Any:
    trainer.args._n_gpu = min(1, trainer.args._n_gpu)  # one device, as ours has
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(callback)
    return trainer


def _peer(setup: Setup, folder: Path, model: Path, rows: list[list[Document]], steps: int, callback: Any) -> Any:
    # Sorted by length and read in order, so that a padded micro-batch wastes as little as it can.
    documents = sorted((document for row in rows for document in row), key=lambda document: len(document[0]))
    examples = [{"input_ids": ids.tolist(), "labels": np.where(mask, ids, -100).tolist()} for ids, mask in documents]
    settings = peer_settings(folder, len(documents), setup.micro_batch) | {
        "max_steps": steps,
        "torch_compile": setup.compiled,
    }
    attention = setup.attention.partition(",")[0]
    loaded = load_model(model, attention)
    if setup.name == "TRL":
        import datasets
        import trl

        own = {
            "max_length": None,
            "dataset_kwargs": {"skip_prepare_dataset": True},
            "padding_free": attention != "sdpa",
        }
        data = datasets.Dataset.from_list(examples)
        trainer = trl.SFTTrainer(
            loaded, trl.SFTConfig(**settings, **own), train_dataset=data, processing_class=stand_in_tokenizer()
        )
    else:
        collator = transformers.DataCollatorForSeq2Seq(stand_in_tokenizer())
        trainer = transformers.Trainer(loaded, transformers.TrainingArguments(**settings), collator, examples)
    return quietened(trainer, callback)


def train(setup: Setup, model: Path, rows: list[list[Document]], steps: int, callback: Any) -> Any:
    gc.collect()  # an earlier trainer, or what its failure left
    torch.cuda.empty_cache()
    torch.set_num_threads(host.cores())
    if setup.name == TREE:
        from tree_peer import train_on_tree

        train_on_tree(load_model(model), [document for row in rows for document in row], steps, callback)
        return callback
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        if setup.name in OURS:
            settings = {"max_steps": steps, "memory_level": OURS[setup.name], "torch_compile": setup.compiled}
            settings |= {"init_from_adapter": adapter_of(model), "load_in_4bit": (model / IN_4BIT).exists()}
            trainer = our_trainer(Path(scratch), model, rows, [callback], **settings)
        else:
            trainer = _peer(setup, Path(scratch), model, rows, steps, callback)
        if backend := _FIRST_CHOICE.get(setup.attention):
            stack.enter_context(sdpa_kernel([backend, SDPBackend.EFFICIENT_ATTENTION], set_priority=True))
        torch.set_num_threads(host.cores())
        trainer.train()
    return callback


def fastest(peer: Setup, model: Path, rows: list[list[Document]], sizes: tuple[int, ...]) -> Setup:
    """Try each attention and micro-batch size that makes a difference, on no more rows than it takes to tell."""
    if peer.name == TREE:
        return peer
    count = sum(map(len, rows))
    tried = itertools.product(ATTENTIONS, (size for size in sizes if count % size == 0))
    setups = [replace(peer, attention=attention, micro_batch=size) for attention, size in tried]
    sample, steps = rows if len(sizes) > 1 else rows[:1], 2 if ON_GPU or peer.compiled else 1

    def seconds(setup: Setup) -> float:
        try:
            return float(train(setup, model, sample, steps, Meter()).seconds)
        except (RuntimeError, ValueError, ImportError) as error:
            print(f"  {setup} does not run: {str(error)[:200]}")
            return np.inf

    return min(setups, key=seconds) if len(setups) > 1 else setups[0]


def count_work(model: Path, rows: list[list[Document]]) -> Work:
    marker = read_adapter(adapter).marker if (adapter := adapter_of(model)) else ()
    as_read = [[(ids.astype(np.int32), mask) for ids, mask in row] for row in rows]
    return (
        Planner(Layout(1, 1, 1, 1, len(rows)), 2**30, True, 0, _shape(model).window, marker).plan(as_read, True, 0).work
    )


def _figures(setup: Setup, meters: list[Meter], shape: Shape, work: Work) -> dict[str, Any]:
    # Each is credited with the FLOPs that its own way needs, recomputation aside.
    flops = (needed_flops if setup.name in (*OURS, TREE) else stock_flops)(shape, work)
    seconds, gpu = (
        statistics.median(meter.seconds for meter in meters),
        ON_GPU and recognise(torch.cuda.get_device_name()),
    )
    figures = {"seconds": seconds, "tokens per second": work.tokens / seconds}
    figures |= {"mfu": flops / seconds / gpu.flops} if gpu else {}
    return figures | ({"attention": setup.attention, "micro-batch": setup.micro_batch} if setup.name in PEERS else {})


def speed(
    model: Path, rows: list[list[Document]], sizes: tuple[int, ...], steps: int, arguments: Any
) -> Iterator[dict[str, Any]]:
    """Yields the figures so far after each run, so that a later failure loses none."""
    shape, work, ours = _shape(model), count_work(model, rows), [x for x in OURS if OURS[x] in arguments.levels]
    suits_tree = work.computed_tokens < work.tokens and arguments.kind == "llama" and not arguments.adapter
    peers = [peer for peer in arguments.peers if peer != TREE or suits_tree]
    steps = max(steps, 2) if ON_GPU or arguments.compile else steps  # the first builds plans and kernels
    setups = {name: Setup(name, arguments.compile) for name in ours}
    meters: dict[str, list[Meter]] = {name: [] for name in (*ours, *peers)}
    trainers: dict[str, Any] = {}
    for name in [*meters] * arguments.repeats:
        if name not in meters:
            continue
        setups[name] = setups.get(name) or fastest(Setup(name, arguments.compile), model, rows, sizes)
        try:
            meters[name].append(meter := train(setups[name], model, rows, steps, Meter()))
        except torch.OutOfMemoryError:
            if name in ours:
                raise
            trainers[name] = "out of memory"
            del meters[name]
        else:
            wanted, tolerance = meters[ours[0]][0].losses, 1e-2 if ON_GPU else 1e-4
            np.testing.assert_allclose(meter.losses, wanted, rtol=tolerance, err_msg=f"{name} has other losses")
            trainers[name] = _figures(setups[name], meters[name], shape, work)
        yield {"trainers": trainers}

    for name, figures in trainers.items():
        found = (
            "{seconds:.2f} s a step, {tokens per second:,.0f} tokens/s".format(**figures) if name in meters else figures
        )
        print(f"  {name}: {found}" + (f", MFU {figures['mfu']:.0%}" if "mfu" in figures else ""))
    ratios = {}
    for name, peer in itertools.product(ours, [peer for peer in peers if peer in meters]):
        each = sorted(a.seconds / b.seconds for a, b in zip(meters[peer], meters[name], strict=True))
        ratios[f"{name} against {peer}"], of_medians = each, trainers[peer]["seconds"] / trainers[name]["seconds"]
        print(f"  {name}: {of_medians:.2f}x {peer} ({each[0]:.2f} to {each[-1]:.2f})")
    flop_ratio = stock_flops(shape, work) / needed_flops(shape, work)
    print(f"  Whole documents need {flop_ratio:.2f}x the FLOPs", flush=True)
    yield {"trainers": trainers, "ratios": ratios, "ratio of FLOPs": flop_ratio}


def memory(model: Path, book: int) -> dict[str, Any]:
    """A fixed cost in the loss can set a short row's peak. On long rows the layers set it, so both slopes are given."""

    def peak(name: str, length: int) -> np.ndarray:
        return np.array(peak_bytes(lambda stop: train(Setup(name), model, claims(1, 1, length), 1, stop)))

    shape, results = _shape(model), {}
    stored = 2 * len(shape.layers) * shape.layers[0].mixes.kv_heads * shape.layers[0].mixes.dim * (2 if ON_GPU else 4)
    print(f"  A token's keys and values take {stored:,} bytes")
    for name in ("ours, lean", "ours, sparse", *PEERS):
        short, long = peak(name, book), peak(name, 2 * book)
        overall, in_layers = (long - short) / book
        results[name] = {"peak": int(long[0]), "per token": overall, "per token in layers": in_layers}
        print(
            f"  {name}: {long[0] / 2**20:,.0f} MiB at {2 * book} tokens; {overall:,.0f} bytes per added token, "
            f"{in_layers:,.0f} in the layers",
            flush=True,
        )
    return results | {"keys and values per token": stored}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="gpu" if ON_GPU else "cpu")
    parser.add_argument("--kind", choices=KINDS, default="llama")
    parser.add_argument("--adapter", choices=["lora", "alora", "qlora"], help="all trainers start from the same one")
    parser.add_argument("--book", type=int, default=32768 if ON_GPU else 4096, help="tokens in a book")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=["one", "sixteen", "chats", "trace", "rollouts", "memory"])
    parser.add_argument("--levels", nargs="+", choices=OURS.values(), default=[*OURS.values()], help="ours, to time")
    others = (*PEERS, TREE) if HAS_TREE else PEERS
    parser.add_argument("--peers", nargs="+", choices=others, default=others, help="the others, to time")
    parser.add_argument("--compile", action="store_true", help="give every trainer its torch_compile")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    book, trl = arguments.book, importlib.metadata.version("trl") if HAS_TRL else "not installed, so left out"
    results = Results(arguments.json, trl=trl, **{key: x for key, x in vars(arguments).items() if key != "json"})
    print(f"TRL: {trl}")
    with tempfile.TemporaryDirectory() as scratch:
        model = make_model(Path(scratch), arguments.shape, kind=arguments.kind)
        if arguments.adapter:
            make_adapter(model, activated=arguments.adapter == "alora")
        if arguments.adapter == "qlora":
            (model / IN_4BIT).touch()
        short = (16, 64) if ON_GPU else (1, 4, 16)  # the peers' micro-batch sizes to try
        cases = {
            "one": ("One claim per book", lambda: speed(model, claims(1, 1, book), (1,), 3, arguments)),
            "sixteen": ("16 claims of one book", lambda: speed(model, claims(1, 16, book), (1,), 1, arguments)),
            "chats": ("Rows of short chats", lambda: speed(model, chats(2, book // 256), short, 4, arguments)),
            "trace": ("A trace of 30 turns", lambda: speed(model, trace(book // 2), (1,), 1, arguments)),
            "rollouts": ("8 rollouts of one task", lambda: speed(model, rollouts(book // 2), (1,), 1, arguments)),
            "memory": ("Activation memory", lambda: [memory(model, book)]),
        }
        for title, measure in (cases[name] for name in arguments.only):
            print(title, flush=True)
            for figures in measure():
                results.add(**{title: figures})


if __name__ == "__main__":
    main()
