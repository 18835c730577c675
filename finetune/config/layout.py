"""How a recipe falls on a number of ranks: the sizes of the groups, and the true batch."""

import math
from dataclasses import dataclass

from finetune.basics.errors import UserError
from finetune.basics.limits import RANKS
from finetune.config.recipe import Recipe


@dataclass(frozen=True)
class Layout:
    """Ranks are numbered as a (data, ring, ulysses) grid, so that a Ulysses group is neighbours on one node."""

    ranks: int
    sequence: int
    ring: int
    shards: int  # ranks that split one copy of the weights
    batch: int  # rows per step

    @property
    def data(self) -> int:
        return self.ranks // self.sequence

    @property
    def ulysses(self) -> int:
        return self.sequence // self.ring

    def __str__(self) -> str:
        ring = f" ({self.ulysses} Ulysses x {self.ring} ring)" if self.ring > 1 else ""
        weights = f"sharded over {self.shards}" if self.shards > 1 else "whole on each"
        ranks = "1 rank" if self.ranks == 1 else f"{self.ranks} ranks"
        return f"{ranks} = {self.data} data x {self.sequence} sequence{ring}; weights {weights}"


def batch_flags(recipe: Recipe) -> int:
    return recipe.per_device_train_batch_size or 1


def resolve_layout(recipe: Recipe, ranks: int, ranks_per_node: int, resumed_batch: int | None = None) -> Layout:
    """Divide the ranks as the recipe asks. The batch of a run being resumed outranks what the flags give here."""
    if ranks > RANKS:
        raise UserError(f"The job would have {ranks:,} ranks, and the limit is {RANKS:,}. Check --nodes and --gpus.")
    sequence, batch = recipe.seq_parallel_size, recipe.global_batch_size or resumed_batch
    if batch and ranks < sequence:
        sequence = ranks
    if ranks % sequence:
        sizes = ", ".join(str(size) for size in range(1, ranks + 1) if ranks % size == 0)
        hint = ", or set global_batch_size to use the ranks there are" if ranks < sequence else ""
        raise UserError(
            f"seq_parallel_size {sequence} does not divide the {ranks} rank(s) of this job. Sizes that do: {sizes}. "
            f"Choose one, or start more ranks with `torchrun --nproc-per-node N`{hint}."
        )
    from_flags = batch_flags(recipe) * ranks // sequence
    if recipe.global_batch_size and recipe.per_device_train_batch_size and batch not in (from_flags, resumed_batch):
        raise UserError(
            f"global_batch_size is {batch}, but per_device_train_batch_size x gradient_accumulation_steps x ranks / "
            f"seq_parallel_size is {from_flags}. Set the batch with global_batch_size alone, "
            "and limit memory with per_device_max_tokens."
        )
    shards = ranks_per_node if "hybrid_shard" in recipe.fsdp else ranks
    if ranks % shards:
        raise UserError(f"hybrid_shard needs equal nodes, but this one has {shards} of {ranks} ranks. Use full_shard.")
    if not recipe.fsdp or "no_shard" in recipe.fsdp:
        shards = 1
    return Layout(ranks, sequence, math.gcd(sequence, recipe.ring_size), shards, batch or from_flags)


def local_heads(heads: int, kv_heads: int, ranks: int) -> tuple[int, int]:
    """Query and key heads on each rank of a Ulysses group.

    Query heads are padded to divide evenly. Key heads are repeated until each serves the same number of local queries.
    """
    local = -(-heads // ranks)
    return local, local // math.gcd(local, heads // kv_heads)
