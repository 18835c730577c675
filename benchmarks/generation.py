"""Replies to several prompts on one book: ours, and transformers' batched `generate`, in one run.

Both have the same model, and write the same number of tokens. Their greedy replies must be equal.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import ON_GPU, SHAPES, Results, claims, make_model
from transformers import AutoModelForCausalLM

from finetune.engine.decoding.prefix_cache import PrefixCache
from finetune.engine.decoding.sampler import Request, Sampler, Sampling


def ours(model: Any, prompts: list[np.ndarray], samples: int, tokens: int, temperature: float) -> list[list[int]]:
    requests = [Request(ids, seed=(n, sample)) for n, ids in enumerate(prompts) for sample in range(samples)]
    return [reply.ids for reply in Sampler(PrefixCache(model), Sampling(tokens, temperature)).all_replies(requests)]


def stock(model: Any, prompts: list[np.ndarray], samples: int, tokens: int, temperature: float) -> list[list[int]]:
    """The prompts are equally long, so it needs no padding, and gets its fastest kernel."""
    ids = torch.tensor(np.stack(prompts), device=model.device).repeat_interleave(samples, 0)
    how = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
    options = {"max_new_tokens": tokens, "eos_token_id": -1, "pad_token_id": 0, "attention_mask": torch.ones_like(ids)}
    return list(model.generate(ids, **how, **options)[:, -tokens:].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="slice" if ON_GPU else "small")
    parser.add_argument("--book", type=int, default=4096, help="tokens in the book")
    parser.add_argument("--tokens", type=int, default=128, help="in a reply")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    results, prompts = (
        Results(arguments.json),
        [ids[: arguments.book + 30] for ((ids, _),) in claims(1, 8, arguments.book)],
    )
    with tempfile.TemporaryDirectory() as scratch:
        model = AutoModelForCausalLM.from_pretrained(make_model(Path(scratch), arguments.shape))
    model.to("cuda" if ON_GPU else "cpu")
    assert ours(model, prompts, 1, arguments.tokens, 0) == stock(model, prompts, 1, arguments.tokens, 0)
    model.to(torch.bfloat16 if ON_GPU else torch.float32)  # in bf16, rounding would tip some of those replies

    def timed(decode: Any) -> float:
        started = time.perf_counter()
        decode(model, prompts, 8, arguments.tokens, 1.0)
        return time.perf_counter() - started

    runs = [(timed(ours), timed(stock)) for _ in range(arguments.repeats)]
    seconds = dict(zip(("ours", "transformers"), map(statistics.median, zip(*runs, strict=True)), strict=True))
    results.add(seconds=seconds, ratios=sorted(round(theirs / own, 1) for own, theirs in runs))
    print(results.values)


if __name__ == "__main__":
    main()
