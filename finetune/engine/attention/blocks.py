"""The passes that `batching.blocks` plans, as a kernel takes them."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from finetune.batching.blocks import AttentionPass, Ranges
from finetune.support.devices import to_device


class Bounds:
    """Where each block starts among adjacent tokens, and where the last one ends."""

    def __init__(self, bounds: Sequence[int], device: torch.device) -> None:
        self.bounds = bounds  # Python integers, so that reading them never waits for the device
        self.offsets = to_device(bounds, device, torch.int32)
        self.longest = max(end - start for start, end in itertools.pairwise(bounds))


class Blocks:
    """Adjacent blocks of queries, each attending to its own block of keys: the work of one kernel call."""

    def __init__(
        self, queries: Sequence[int], keys: Sequence[int], causal: bool, device: torch.device, window: int | None = None
    ) -> None:
        self.queries, self.keys = Bounds(queries, device), Bounds(keys, device)
        self.causal, self.device, self.window = causal, device, window
        # Every layer asks for the same parts, so each part's offsets go to the device only once.
        self._parts: dict[tuple[tuple[int, ...], tuple[int, ...]], Blocks] = {}

    def __len__(self) -> int:
        return len(self.queries.bounds) - 1

    def __iter__(self) -> Iterator[tuple[slice, slice]]:
        """Each block's queries and keys."""
        sides = (itertools.starmap(slice, itertools.pairwise(side.bounds)) for side in (self.queries, self.keys))
        return zip(next(sides), next(sides), strict=True)

    def strips(self, height: int) -> Iterator[tuple[slice, slice]]:
        """At most `height` queries at a time, with the keys that any of them sees. If causal, both end at one token."""
        for queries, keys in self:
            shift = keys.stop - queries.stop  # from a query to its own key
            for top in range(queries.start, queries.stop, height):
                bottom = min(top + height, queries.stop)
                first = max(keys.start, top + shift - self.window + 1) if self.window else keys.start
                yield slice(top, bottom), slice(first, bottom + shift if self.causal else keys.stop)

    def hidden(self, height: int, width: int) -> torch.Tensor:
        """For a causal strip, the (query, key) pairs that may not attend."""
        ones = torch.ones(height, width, dtype=torch.bool, device=self.device)
        future = ones.triu(width - height + 1)
        return future | ones.tril(width - height - self.window) if self.window else future

    def _part(self, queries: Sequence[int], keys: Sequence[int]) -> "Blocks":
        """Return blocks with these bounds, counted from their own first query and first key."""
        bounds = tuple(bound - queries[0] for bound in queries), tuple(bound - keys[0] for bound in keys)
        if bounds not in self._parts:
            self._parts[bounds] = Blocks(*bounds, self.causal, self.device, self.window)
        return self._parts[bounds]

    def with_keys(self, count: int) -> "Blocks":
        """For a single block, return one with the same queries and `count` keys."""
        return self._part(self.queries.bounds, (0, count))

    def split(self, cuts: Sequence[int]) -> Iterator[tuple[slice, slice, "Blocks"]]:
        """Divide into several calls, before each block numbered in `cuts`. Yields their queries, keys and blocks."""
        for first, stop in itertools.pairwise(sorted({0, *cuts, len(self)})):
            queries = self.queries.bounds[first : stop + 1]
            keys = self.keys.bounds[first : stop + 1]
            part = self if stop - first == len(self) else self._part(queries, keys)
            yield slice(queries[0], queries[-1]), slice(keys[0], keys[-1]), part


class DevicePass:
    """Which tokens of the stream a pass takes as queries and as keys, and the blocks that they form, on a device."""

    def __init__(self, plan: AttentionPass, device: torch.device) -> None:
        self.queries, self.keys = taken(plan.queries, device), taken(plan.keys, device)
        self.blocks = Blocks(plan.queries.offsets, plan.keys.offsets, plan.causal, device, plan.window)


def taken(ranges: Ranges, device: torch.device) -> slice | torch.Tensor:
    return ranges.take if isinstance(ranges.take, slice) else to_device(ranges.take, device)
