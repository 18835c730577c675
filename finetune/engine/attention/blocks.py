"""This module puts the attention passes that `batching.blocks` plans on a device, in the form that a kernel takes.

A pass selects some tokens of the stream as queries, and some as keys. Both selections are divided into adjacent blocks,
and the n-th block of queries attends to the n-th block of keys.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch

from finetune.batching.blocks import AttentionPass, Ranges
from finetune.support.devices import to_device


class Bounds:
    """Bounds say where each block starts among adjacent tokens, and where the last one ends."""

    def __init__(self, bounds: Sequence[int], device: torch.device) -> None:
        self.bounds = bounds  # These are Python integers, so that reading them never waits for the device.
        self.offsets = to_device(bounds, device, torch.int32)
        self.longest = max(end - start for start, end in itertools.pairwise(bounds))


class Blocks:
    """This is the work of one kernel call: adjacent blocks of queries, each of which attends to one block of keys."""

    def __init__(
        self, queries: Sequence[int], keys: Sequence[int], causal: bool, device: torch.device, window: int | None = None
    ) -> None:
        self.queries = Bounds(queries, device)
        self.keys = Bounds(keys, device)
        self.causal = causal
        self.device = device
        self.window = window
        # Every layer asks for the same parts, so each part's offsets go to the device only once.
        self._parts: dict[tuple[tuple[int, ...], tuple[int, ...]], Blocks] = {}

    def __len__(self) -> int:
        return len(self.queries.bounds) - 1

    def __iter__(self) -> Iterator[tuple[slice, slice]]:
        """Iterate over each block's queries and keys."""
        queries = itertools.starmap(slice, itertools.pairwise(self.queries.bounds))
        keys = itertools.starmap(slice, itertools.pairwise(self.keys.bounds))
        return zip(queries, keys, strict=True)

    def strips(self, height: int) -> Iterator[tuple[slice, slice]]:
        """Yield at most `height` queries at a time, with the keys that any of those queries sees.

        In a causal strip, the queries and the keys end at the same token.
        """
        for queries, keys in self:
            shift = keys.stop - queries.stop  # This leads from a token's index as a query to its index as a key.
            for top in range(queries.start, queries.stop, height):
                bottom = min(top + height, queries.stop)
                first_key = max(keys.start, top + shift - self.window + 1) if self.window else keys.start
                key_stop = bottom + shift if self.causal else keys.stop
                yield slice(top, bottom), slice(first_key, key_stop)

    def hidden(self, height: int, width: int) -> torch.Tensor:
        """Return the (queries, keys) mask of a causal strip, which is True where a query may not see a key."""
        ones = torch.ones(height, width, dtype=torch.bool, device=self.device)
        future = ones.triu(width - height + 1)
        if not self.window:
            return future
        beyond_window = ones.tril(width - height - self.window)
        return future | beyond_window

    def _part(self, queries: Sequence[int], keys: Sequence[int]) -> "Blocks":
        """Return blocks with these bounds, shifted so that the first query and the first key are at zero."""
        query_bounds = tuple(bound - queries[0] for bound in queries)
        key_bounds = tuple(bound - keys[0] for bound in keys)
        if (query_bounds, key_bounds) not in self._parts:
            part = Blocks(query_bounds, key_bounds, self.causal, self.device, self.window)
            self._parts[query_bounds, key_bounds] = part
        return self._parts[query_bounds, key_bounds]

    def with_keys(self, count: int) -> "Blocks":
        """For a single block, return one with the same queries and `count` keys."""
        return self._part(self.queries.bounds, (0, count))

    def split(self, cuts: Sequence[int]) -> Iterator[tuple[slice, slice, "Blocks"]]:
        """Start a new kernel call at each block numbered in `cuts`. Yield each call's queries, keys and blocks."""
        for first, stop in itertools.pairwise(sorted({0, *cuts, len(self)})):
            queries = self.queries.bounds[first : stop + 1]
            keys = self.keys.bounds[first : stop + 1]
            part = self if stop - first == len(self) else self._part(queries, keys)
            yield slice(queries[0], queries[-1]), slice(keys[0], keys[-1]), part


class DevicePass:
    """This is an `AttentionPass` on a device. `queries` and `keys` select tokens of the stream, which form `blocks`."""

    def __init__(self, plan: AttentionPass, device: torch.device) -> None:
        self.queries = taken(plan.queries, device)
        self.keys = taken(plan.keys, device)
        self.blocks = Blocks(plan.queries.offsets, plan.keys.offsets, plan.causal, device, plan.window)


def taken(ranges: Ranges, device: torch.device) -> slice | torch.Tensor:
    """Return an index that selects the tokens of `ranges`: a slice if they are adjacent, or else a device tensor."""
    return ranges.take if isinstance(ranges.take, slice) else to_device(ranges.take, device)
