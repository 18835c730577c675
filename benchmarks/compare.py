"""long-finetune, TRL's SFTTrainer and the stock Trainer, side by side in one run.

All get the same weights, data, threads, precision and fused AdamW, and all recompute every layer. Each peer tries every
attention that runs here and several micro-batch sizes, and keeps its fastest. The losses must agree before a ratio is
printed.
"""

import argparse
import contextlib
import gc
import importlib.metadata
import importlib.util
import itertools
import statistics
import tempfile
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
from tokenizers import Tokenizer, models
from torch.nn.attention import SDPBackend, sdpa_kernel

from finetune import host
from finetune.batching.step import Planner, Work
from finetune.config.layout import Layout
from finetune.model.adapters import read_adapter
from finetune.model.config import read_spec
from finetune.model.shape import Shape, shape_of
from finetune.planning.flops import needed_flops, recognise, stock_flops

OURS = {"ours": "light", "ours, lean": "lean", "ours, sparse": "sparse", "ours, auto": "auto"}
HAS_TRL = bool(importlib.util.find_spec("trl"))
PEERS = ("TRL", "Trainer") if HAS_TRL else ("Trainer",)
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


def _tokenizer() -> Any:
    backend = Tokenizer(models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, "<pad>"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def adapter_of(model: Path) -> Path | None:
    return model / "adapter" if (model / "adapter").exists() else None


def _shape(model: Path) -> Shape:
    adapter = adapter_of(model)
    return shape_of(replace(read_spec(model), adapter=adapter and read_adapter(adapter)))


def _peer(setup: Setup, folder: Path, model: Path, rows: list[list[Document]], steps: int, callback: Any) -> Any:
    # Sorted by length and read in order, so that a padded micro-batch wastes as little as it can.
    documents = sorted((document for row in rows for document in row), key=lambda document: len(document[0]))
    examples = [{"input_ids": ids.tolist(), "labels": np.where(mask, ids, -100).tolist()} for ids, mask in documents]
    settings = {
        "output_dir": str(folder), "per_device_train_batch_size": setup.micro_batch,
        "gradient_accumulation_steps": len(documents) // setup.micro_batch,
        "max_steps": steps, "learning_rate": 1e-4, "lr_scheduler_type": "constant", "optim": "adamw_torch_fused",
        "bf16": ON_GPU, "use_cpu": not ON_GPU, CHECKPOINTING: True, "logging_steps": 1, "save_strategy": "no",
        f"{CHECKPOINTING}_kwargs": {"use_reentrant": False}, "report_to": [], "disable_tqdm": True,
        "train_sampling_strategy": "sequential", "log_level": "error", "torch_compile": setup.compiled,
    }  # fmt: skip
    attention = setup.attention.partition(",")[0]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation=attention
    )
    if adapter := adapter_of(model):
        from peft import PeftModel

        # Frozen weights in the compute type, as users load them for LoRA.
        loaded = PeftModel.from_pretrained(loaded.bfloat16() if ON_GPU else loaded, adapter, is_trainable=True)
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
            loaded, trl.SFTConfig(**settings, **own), train_dataset=data, processing_class=_tokenizer()
        )
    else:
        collator = transformers.DataCollatorForSeq2Seq(_tokenizer())
        trainer = transformers.Trainer(loaded, transformers.TrainingArguments(**settings), collator, examples)
    trainer.args._n_gpu = min(1, trainer.args._n_gpu)  # one device, as ours has
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(callback)
    return trainer


def train(setup: Setup, model: Path, rows: list[list[Document]], steps: int, callback: Any) -> Any:
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        if setup.name in OURS:
            settings = {"max_steps": steps, "memory_level": OURS[setup.name], "torch_compile": setup.compiled}
            settings["init_from_adapter"] = adapter_of(model)
            trainer = our_trainer(Path(scratch), model, rows, [callback], **settings)
        else:
            trainer = _peer(setup, Path(scratch), model, rows, steps, callback)
        if backend := _FIRST_CHOICE.get(setup.attention):
            stack.enter_context(sdpa_kernel([backend, SDPBackend.EFFICIENT_ATTENTION], set_priority=True))
        torch.set_num_threads(host.cores())
        trainer.train()
    del trainer
    gc.collect()
    return callback


def fastest(peer: Setup, model: Path, rows: list[list[Document]], sizes: tuple[int, ...]) -> Setup:
    """Try each attention and micro-batch size that makes a difference, on no more rows than it takes to tell."""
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


def speed(
    model: Path, rows: list[list[Document]], sizes: tuple[int, ...], steps: int, arguments: Any
) -> dict[str, Any]:
    ours = [name for name, level in OURS.items() if level in arguments.levels]
    setups = [Setup(name, arguments.compile) for name in ours]
    setups += [fastest(Setup(peer, arguments.compile), model, rows, sizes) for peer in arguments.peers]
    steps = max(steps, 2) if ON_GPU or arguments.compile else steps  # the first builds plans and kernels
    rounds = [{s.name: train(s, model, rows, steps, Meter()) for s in setups} for _ in range(arguments.repeats)]
    for meters in rounds:
        for name, meter in meters.items():
            wanted, tolerance = meters[arguments.peers[-1]].losses, 1e-2 if ON_GPU else 1e-4
            np.testing.assert_allclose(meter.losses, wanted, rtol=tolerance, err_msg=f"{name} has other losses")
    seconds = {s.name: statistics.median(meters[s.name].seconds for meters in rounds) for s in setups}
    shape, work = _shape(model), count_work(model, rows)
    gpu, trainers = recognise(torch.cuda.get_device_name()) if ON_GPU else None, {}
    for setup in setups:
        # Each is credited with the FLOPs that its own way needs, recomputation aside.
        time, flops = seconds[setup.name], (needed_flops if setup.name in OURS else stock_flops)(shape, work)
        figures = {"seconds": time, "tokens per second": work.tokens / time, "mfu": gpu and flops / time / gpu.flops}
        how = {} if setup.name in OURS else {"attention": setup.attention, "micro-batch": setup.micro_batch}
        trainers[setup.name] = figures | how
        print(
            f"  {setup.name}: {time:.2f} s a step, {work.tokens / time:,.0f} tokens/s"
            + (f", MFU {figures['mfu']:.0%}" if gpu else "")
        )
    faster = min(arguments.peers, key=seconds.__getitem__)
    ratios = {name: sorted(meters[faster].seconds / meters[name].seconds for meters in rounds) for name in ours}
    for name, values in ratios.items():
        print(
            f"  {name}: {seconds[faster] / seconds[name]:.2f}x {faster} ({values[0]:.2f} to {values[-1]:.2f})",
            flush=True,
        )
    flop_ratio = stock_flops(shape, work) / needed_flops(shape, work)
    print(f"  The peers need {flop_ratio:.2f}x the FLOPs", flush=True)
    return {"trainers": trainers, "faster peer": faster, "ratios": ratios, "ratio of FLOPs": flop_ratio}


def memory(model: Path, book: int) -> dict[str, Any]:
    """A fixed cost in the loss can set a short row's peak. On long rows the layers set it, so both slopes are given."""

    def peak(name: str, length: int) -> np.ndarray:
        return np.array(peak_bytes(lambda stop: train(Setup(name), model, claims(1, 1, length), 1, stop)))

    shape, results = _shape(model), {}
    stored = 2 * len(shape.layers) * shape.kv_heads * shape.head_dim * (2 if ON_GPU else 4)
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
    parser.add_argument("--shape", choices=SHAPES, default="1b" if ON_GPU else "cpu")
    parser.add_argument("--kind", choices=KINDS, default="llama")
    parser.add_argument("--adapter", choices=["lora", "alora"], help="all trainers start from the same one")
    parser.add_argument("--book", type=int, default=32768 if ON_GPU else 4096, help="tokens in a book")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=["one", "sixteen", "chats", "trace", "rollouts", "memory"])
    parser.add_argument("--levels", nargs="+", choices=OURS.values(), default=[*OURS.values()], help="ours, to time")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, help="the others, to time")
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
        short = (16, 64) if ON_GPU else (1, 4, 16)  # the peers' micro-batch sizes to try
        cases = {
            "one": ("One claim per book", lambda: speed(model, claims(1, 1, book), (1,), 3, arguments)),
            "sixteen": ("16 claims of one book", lambda: speed(model, claims(1, 16, book), (1,), 1, arguments)),
            "chats": ("Rows of short chats", lambda: speed(model, chats(2, book // 256), short, 4, arguments)),
            "trace": ("A trace of 30 turns", lambda: speed(model, trace(book // 2), (1,), 1, arguments)),
            "rollouts": ("8 rollouts of one task", lambda: speed(model, rollouts(book // 2), (1,), 1, arguments)),
            "memory": ("Activation memory", lambda: memory(model, book)),
        }
        for title, measure in (cases[name] for name in arguments.only):
            print(title, flush=True)
            results.add(**{title: measure()})


if __name__ == "__main__":
    main()
