"""Ulysses divides a sequence among the ranks of a group, and lets them trade tokens for heads around attention.

In most of a layer, a rank holds a slice of the tokens with all heads. Attention needs all tokens, but it treats each
head apart. So one all-to-all gives each rank all tokens with a slice of the heads, and another takes the result back.
Each cell below shows the rank that holds it, for 2 ranks, 6 tokens and 4 heads:

    token    0 1 2 3 4 5                   0 1 2 3 4 5
    head 0   0 0 0 1 1 1                   0 0 0 0 0 0
    head 1   0 0 0 1 1 1  -- to_heads ->   0 0 0 0 0 0
    head 2   0 0 0 1 1 1  <- to_tokens --  1 1 1 1 1 1
    head 3   0 0 0 1 1 1                   1 1 1 1 1 1

    a rank has (3, 4, dim)                 a rank has (6, 2, dim)

The ranks need not divide the heads. Query heads are padded with zeros, and a key head is repeated wherever it is
needed. Here 4 ranks share 6 query heads, of which 0 to 2 read key head 0, and 3 to 5 read key head 1:

    rank           0      1      2      3
    query heads    0 1    2 3    4 5    - -      where - is padding
    key heads      0 0    0 1    1 1    1 1      which is `Heads.kv_sources`

On the way back, the padding is dropped, and the gradients of a key head's copies are summed.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from finetune.config.layout import local_heads
from finetune.support.devices import to_device

# A parcel is what one all-to-all carries: some tensors, each with whether it is laid out like the queries, and the
# number of their tokens on each rank.
_Parcel = tuple[list[tuple[Tensor, bool]], list[int]]


def swapped(x: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
    """Send the next `sent[r]` entries of `x` to each rank r, and return the `received[r]` entries from each rank r."""
    result = x.new_empty(sum(received), *x.shape[1:])
    dist.all_to_all_single(result, x.contiguous(), received, sent, group=group)
    return result


class Heads:
    """This class says which heads each rank of a group works on.

    Attributes:
        local: The number of query heads on each rank, with any padding.
        local_kv: The number of key heads on each rank, with any repeats.
        kv_sources: For each key head of each rank, the model's key head that it copies. None means no repeats.
    """

    def __init__(self, group: dist.ProcessGroup, heads: int, kv_heads: int, device: torch.device) -> None:
        self.group = group
        self.size = group.size()
        self.rank = group.rank()
        self.heads = heads
        self.kv_heads = kv_heads
        self.local, self.local_kv = local_heads(heads, kv_heads, self.size)

        # Each local key head copies the key head that the first of its query heads reads. Padding heads have zero
        # queries and zero gradients, so whichever keys they read, they add nothing.
        queries_per_key = heads // kv_heads
        queries_per_local_key = self.local // self.local_kv
        first_query_heads = range(0, self.local * self.size, queries_per_local_key)
        sources = [min(head, heads - 1) // queries_per_key for head in first_query_heads]
        self.kv_sources = None if sources == list(range(kv_heads)) else to_device(sources, device)

    def per_rank(self, is_query: bool) -> int:
        """Return how many query heads, or else key heads, each rank has."""
        return self.local if is_query else self.local_kv

    def deal(self, x: Tensor, is_query: bool) -> Tensor:
        """Turn (tokens, heads, dim) into (ranks, tokens, local heads, dim), by padding or repeating heads as needed."""
        padding_heads = self.local * self.size - self.heads
        if is_query and padding_heads > 0:
            x = torch.nn.functional.pad(x, (0, 0, 0, padding_heads))
        elif not is_query and self.kv_sources is not None:
            x = x.index_select(1, self.kv_sources)
        return x.unflatten(1, (self.size, self.per_rank(is_query))).transpose(0, 1)

    def collect(self, x: Tensor, is_query: bool) -> Tensor:
        """Apply the transpose of `deal`: drop the padding, and sum the gradients of a repeated head."""
        x = x.transpose(0, 1).flatten(1, 2)
        if is_query:
            return x[:, : self.heads].contiguous()
        if self.kv_sources is None:
            return x
        total = x.new_zeros(len(x), self.kv_heads, x.shape[2], dtype=torch.float32)
        return total.index_add_(1, self.kv_sources, x.float()).to(x.dtype)


class Ulysses:
    """This is the `Exchange` of a Ulysses group. Tensors over the same tokens travel in one all-to-all.

    Args:
        query_counts: The number of queries on each rank. Only the last layer has fewer queries than keys.
        key_count: The number of keys on a rank, which is the same on all ranks.
    """

    def __init__(self, heads: Heads, query_counts: Sequence[int], key_count: int) -> None:
        self.heads = heads
        self.query_counts = list(query_counts)
        self.key_counts = [key_count] * heads.size

    def _parcels(self, like_queries: Sequence[Tensor], like_keys: Sequence[Tensor]) -> list[_Parcel]:
        queries = [(x, True) for x in like_queries]
        keys = [(x, False) for x in like_keys]
        if self.query_counts == self.key_counts:
            return [(queries + keys, self.key_counts)]
        parcels = [(queries, self.query_counts), (keys, self.key_counts)]
        return [(tensors, counts) for tensors, counts in parcels if tensors]

    def to_heads(self, like_queries: Sequence[Tensor], like_keys: Sequence[Tensor]) -> list[Tensor]:
        heads = self.heads
        results = []
        for tensors, counts in self._parcels(like_queries, like_keys):
            local_tokens = counts[heads.rank]
            # The tensors lie side by side along the heads, as (ranks x local tokens, local heads of all, dim).
            data = torch.cat([heads.deal(x, is_query) for x, is_query in tensors], dim=2).flatten(0, 1)
            data = swapped(data, [local_tokens] * heads.size, counts, heads.group)  # (all tokens, local heads, dim)
            head_counts = [heads.per_rank(is_query) for _, is_query in tensors]
            results += [x.contiguous() for x in data.split(head_counts, dim=1)]
        return results

    def to_tokens(self, like_queries: Sequence[Tensor], like_keys: Sequence[Tensor]) -> list[Tensor]:
        heads = self.heads
        results = []
        for tensors, counts in self._parcels(like_queries, like_keys):
            local_tokens = counts[heads.rank]
            side_by_side = [x for x, _ in tensors]
            data = torch.cat(side_by_side, dim=1) if len(side_by_side) > 1 else side_by_side[0]
            data = swapped(data, counts, [local_tokens] * heads.size, heads.group)
            data = data.unflatten(0, (heads.size, local_tokens))  # (ranks, local tokens, local heads of all, dim)
            parts = data.split([x.shape[1] for x in side_by_side], dim=2)
            results += [heads.collect(part, is_query) for part, (_, is_query) in zip(parts, tensors, strict=True)]
        return results
