"""A warning for turn markers that the model has never seen, as in many base models."""

from typing import Any

import numpy as np
import torch

from finetune.model.weights import SourceWeights
from finetune.planning.job import Job

_SAMPLE = 256


def untrained_markers(job: Job, tokenizer: Any, weights: SourceWeights) -> list[str]:
    """The special tokens in the data whose embeddings are near zero, or are the same as another special token's.

    Tokens that never occurred in pretraining end up in one of those two states. One that still has its random starting
    value cannot be told from a trained one.
    """
    vocabulary = weights.shape(weights.embedding)[0]
    special = [token for token in sorted(tokenizer.added_tokens_decoder) if token < vocabulary]
    rows = [
        (dataset.shards, row) for dataset in job.train for row in {0, len(dataset.shards) // 2, len(dataset.shards) - 1}
    ]
    used = np.intersect1d(special, np.concatenate([shards[row].ids for shards, row in rows])).tolist()
    if not used:
        return []

    def read(tokens: list[int]) -> torch.Tensor:
        return torch.cat([weights.read(weights.embedding, slice(token, token + 1)).float() for token in tokens])

    others = [*{*special[:_SAMPLE], *used, vocabulary - 1}]  # the last row is often padding that no token uses
    ordinary = read(np.linspace(0, vocabulary - 1, _SAMPLE).astype(int).tolist()).norm(dim=1).median()
    markers = read(used)
    distances = torch.cdist(markers, read(others), compute_mode="donot_use_mm_for_euclid_dist")
    twins = (distances < 0.05 * ordinary).sum(1) > 1
    untrained = twins | (markers.norm(dim=1) < 0.05 * ordinary)
    return [tokenizer.added_tokens_decoder[token].content for token, bad in zip(used, untrained, strict=True) if bad]
