"""long-finetune, TRL's SFTTrainer and the stock Trainer, side by side in one run.

All get the same weights, data, threads, precision and fused AdamW, and all recompute every layer. Each peer tries
several micro-batch sizes and keeps its fastest. The losses must agree before a ratio is printed.
"""

import argparse
import gc
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
import transformers
import trl
from common import ON_GPU, SHAPES, Document, Meter, chats, claims, hardware, make_model, our_trainer, peak_bytes
from tokenizers import Tokenizer, models

from finetune import host

OURS = {"ours": "light", "ours, lean": "lean", "ours, sparse": "sparse", "ours, auto": "auto"}
PEERS = ("TRL", "Trainer")
_RENAMED = hasattr(transformers.TrainingArguments, "activation_checkpointing")
CHECKPOINTING = "activation_checkpointing" if _RENAMED else "gradient_checkpointing"


def _tokenizer() -> Any:
    backend = Tokenizer(models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, "<pad>"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def _peer(
    name: str, folder: Path, model: Path, rows: list[list[Document]], steps: int, micro: int, callback: Any
) -> Any:
    # Sorted by length and read in order, so that a padded micro-batch wastes as little as it can.
    documents = sorted((document for row in rows for document in row), key=lambda document: len(document[0]))
    columns = {
        "input_ids": [ids for ids, _ in documents],
        "labels": [np.where(mask, ids, -100) for ids, mask in documents],
    }
    settings = {
        "output_dir": str(folder), "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": len(documents) // micro,
        "max_steps": steps, "learning_rate": 1e-4, "lr_scheduler_type": "constant", "optim": "adamw_torch_fused",
        "bf16": ON_GPU, "use_cpu": not ON_GPU, CHECKPOINTING: True, "logging_steps": 1,
        "save_strategy": "no",
        f"{CHECKPOINTING}_kwargs": {"use_reentrant": False}, "report_to": [], "disable_tqdm": True,
        "train_sampling_strategy": "sequential", "log_level": "error",
    }  # fmt: skip
    parts = {
        "model": transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float32, attn_implementation="sdpa"
        ),
        "train_dataset": datasets.Dataset.from_dict(columns),
        "callbacks": [callback],
    }
    if name == "TRL":
        config = trl.SFTConfig(**settings, max_length=None, dataset_kwargs={"skip_prepare_dataset": True})
        trainer = trl.SFTTrainer(args=config, processing_class=_tokenizer(), **parts)
    else:
        collator = transformers.DataCollatorForSeq2Seq(_tokenizer())
        trainer = transformers.Trainer(args=transformers.TrainingArguments(**settings), data_collator=collator, **parts)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def train(name: str, model: Path, rows: list[list[Document]], steps: int, callback: Any, micro: int = 1) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        if name in OURS:
            trainer = our_trainer(Path(scratch), model, rows, [callback], max_steps=steps, memory_level=OURS[name])
        else:
            trainer = _peer(name, Path(scratch), model, rows, steps, micro, callback)
        torch.set_num_threads(host.cores())
        trainer.train()
    del trainer
    gc.collect()
    return callback


def speed(
    model: Path, rows: list[list[Document]], sizes: tuple[int, ...], steps: int, repeats: int, ours: list[str]
) -> dict[str, Any]:
    micro = dict.fromkeys((*ours, *PEERS), sizes[0])
    for peer in PEERS if len(sizes) > 1 else ():
        micro[peer] = min(sizes, key=lambda size: train(peer, model, rows, 1, Meter(), size).seconds)
    rounds = [
        {name: train(name, model, rows, steps, Meter(), size) for name, size in micro.items()} for _ in range(repeats)
    ]
    for meters in rounds:
        for name, meter in meters.items():
            wanted, tolerance = meters["Trainer"].losses, 1e-2 if ON_GPU else 1e-4
            np.testing.assert_allclose(meter.losses, wanted, rtol=tolerance, err_msg=f"{name} has other losses")
    seconds = {name: statistics.median(meters[name].seconds for meters in rounds) for name in micro}
    faster = min(PEERS, key=seconds.__getitem__)
    ratios = {name: sorted(meters[faster].seconds / meters[name].seconds for meters in rounds) for name in ours}
    print("  seconds per step: " + ", ".join(f"{name} {value:.2f}" for name, value in seconds.items()))
    for name, values in ratios.items():
        spread = f"{values[0]:.2f} to {values[-1]:.2f}"
        print(f"  {name}: {seconds[faster] / seconds[name]:.2f}x {faster} ({spread})", flush=True)
    return {"seconds": seconds, "faster peer": faster, "peers' micro-batch": micro[faster], "ratios": ratios}


def memory(model: Path, book: int) -> dict[str, Any]:
    """A fixed cost in the loss can set a short row's peak. On long rows the layers set it, so both slopes are given."""

    def peak(name: str, length: int) -> np.ndarray:
        return np.array(peak_bytes(lambda stop: train(name, model, claims(1, 1, length), 1, stop)))

    results = {}
    for name in ("ours, lean", "ours, sparse", *PEERS):
        short, long = peak(name, book), peak(name, 2 * book)
        overall, in_layers = (long - short) / book
        results[name] = {"peak": int(long[0]), "per token": overall, "per token in layers": in_layers}
        print(
            f"  {name}: {long[0] / 2**20:,.0f} MiB at {2 * book} tokens; {overall:,.0f} bytes per added token, "
            f"{in_layers:,.0f} in the layers",
            flush=True,
        )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="1b" if ON_GPU else "cpu")
    parser.add_argument("--book", type=int, default=32768 if ON_GPU else 4096, help="tokens in a book")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=["one", "sixteen", "chats", "memory"])
    parser.add_argument("--levels", nargs="+", choices=OURS.values(), default=OURS.values(), help="ours, to time")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    book, repeats = arguments.book, arguments.repeats
    ours = [name for name, level in OURS.items() if level in arguments.levels]
    results: dict[str, Any] = {
        "hardware": f"{hardware()}, TRL {trl.__version__}",
        "shape": arguments.shape,
        "book": book,
    }
    print(results["hardware"])
    with tempfile.TemporaryDirectory() as scratch:
        model = make_model(Path(scratch), arguments.shape)
        cases = {
            "one": ("One claim per book", lambda: speed(model, claims(1, 1, book), (1,), 3, repeats, ours)),
            "sixteen": ("16 claims of one book", lambda: speed(model, claims(1, 16, book), (1,), 1, repeats, ours)),
            "chats": ("Rows of short chats", lambda: speed(model, chats(2, book // 256), (1, 4, 16), 4, repeats, ours)),
            "memory": ("Activation memory", lambda: memory(model, book)),
        }
        for title, measure in (cases[name] for name in arguments.only):
            print(title, flush=True)
            results[title] = measure()
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
