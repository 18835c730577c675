"""Ulysses: for attention, each rank trades its slice of the tokens for all tokens of a slice of the heads."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from finetune.config.layout import local_heads
from finetune.support.devices import to_device


class Heads:
    """Which heads each rank of a group works on."""

    def __init__(self, group: Any, heads: int, kv_heads: int, device: torch.device) -> None:
        self.group, self.size, self.place = group, group.size(), group.rank()
        self.heads, self.kv_heads = heads, kv_heads
        self.local, self.local_kv = local_heads(heads, kv_heads, self.size)
        # Padding heads have zero queries and zero gradients, so whichever keys they read, they add nothing.
        firsts = range(0, self.local * self.size, self.local // self.local_kv)
        sources = [min(head, heads - 1) // (heads // kv_heads) for head in firsts]
        self.kv_sources = None if sources == list(range(kv_heads)) else to_device(sources, device)

    def deal(self, x: Tensor, is_query: bool) -> Tensor:
        """(tokens, heads, dim) -> (ranks, tokens, local heads, dim)"""
        if is_query and self.local * self.size > self.heads:
            x = torch.nn.functional.pad(x, (0, 0, 0, self.local * self.size - self.heads))
        elif not is_query and self.kv_sources is not None:
            x = x.index_select(1, self.kv_sources)
        return x.unflatten(1, (self.size, self.local if is_query else self.local_kv)).transpose(0, 1)

    def collect(self, x: Tensor, is_query: bool) -> Tensor:
        """The transpose of `deal`: padding is dropped, and the gradients of a repeated head are summed."""
        x = x.transpose(0, 1).flatten(1, 2)
        if is_query:
            return x[:, : self.heads].contiguous()
        if self.kv_sources is None:
            return x
        total = x.new_zeros(len(x), self.kv_heads, x.shape[2], dtype=torch.float32)
        return total.index_add_(1, self.kv_sources, x.float()).to(x.dtype)


class Ulysses:
    """Tensors over the same tokens travel in one all-to-all. Only the last layer has fewer queries than keys."""

    def __init__(self, heads: Heads, query_counts: Sequence[int], key_count: int) -> None:
        self.heads, self.query_counts, self.key_counts = heads, list(query_counts), [key_count] * heads.size

    def _parcels(self, queries: Sequence[Tensor], keys: Sequence[Tensor]) -> list[tuple[list[Any], list[int]]]:
        marked = [(x, True) for x in queries], [(x, False) for x in keys]
        if self.query_counts == self.key_counts:
            return [(marked[0] + marked[1], self.key_counts)]
        return [parcel for parcel in zip(marked, (self.query_counts, self.key_counts), strict=True) if parcel[0]]

    def _swap(self, data: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = data.new_empty(sum(received), *data.shape[1:])
        dist.all_to_all_single(result, data.contiguous(), received, sent, group=self.heads.group)
        return result

    def to_heads(self, like_queries: Sequence[Tensor], like_keys: Sequence[Tensor]) -> list[Tensor]:
        heads, results = self.heads, []
        for parcel, counts in self._parcels(like_queries, like_keys):
            data = torch.cat([heads.deal(x, is_query) for x, is_query in parcel], dim=2).flatten(0, 1)
            data = self._swap(data, [counts[heads.place]] * heads.size, counts)  # (all tokens, local heads, dim)
            widths = [heads.local if is_query else heads.local_kv for _, is_query in parcel]
            results += [x.contiguous() for x in data.split(widths, dim=1)]
        return results

    def to_tokens(self, like_queries: Sequence[Tensor], like_keys: Sequence[Tensor]) -> list[Tensor]:
        heads, results = self.heads, []
        for parcel, counts in self._parcels(like_queries, like_keys):
            mine = counts[heads.place]
            data = torch.cat([x for x, _ in parcel], dim=1) if len(parcel) > 1 else parcel[0][0]
            data = self._swap(data, counts, [mine] * heads.size).unflatten(0, (heads.size, mine))
            parts = data.split([x.shape[1] for x, _ in parcel], dim=2)
            results += [heads.collect(x, is_query) for x, (_, is_query) in zip(parts, parcel, strict=True)]
        return results
