"""The check before a family with no tests is judged: through our cache, a shrunken copy must get the stock losses."""

import numpy as np
import torch

from finetune.data.records.tokens import Example
from finetune.evaluation.prefix_cache import PrefixCache
from finetune.model.config import ModelSpec
from finetune.model.shrunken import branching_documents, refusal, shrunken_pair, stock_losses

TOLERANCE = 1e-4  # of any one token's loss


def compare_cache_with_stock(spec: ModelSpec) -> None:
    errors = []
    with shrunken_pair(spec, training=False) as (stock, ours), torch.no_grad():
        cache = PrefixCache(ours)
        for ids in branching_documents(stock.config.vocab_size):
            for targets in (15, 1):  # the second cuts the cache back and reads one token, as decoding does
                mask = np.arange(len(ids)) >= len(ids) - targets
                errors.append(cache.losses(Example(ids, mask)) - stock_losses(stock, ids, mask).numpy())
    if not (error := np.abs(np.concatenate(errors)).max()) < TOLERANCE:
        raise refusal(
            spec, f"read through a cache, a shrunken copy's losses are up to {error:.1e} off the stock model's"
        )
