"""Lay a recipe out on a number of ranks, which gives the sizes of the parallel groups and the true batch."""

import math
from dataclasses import dataclass

from finetune.config.recipe import Recipe
from finetune.support.errors import UserError
from finetune.support.limits import RANKS


@dataclass(frozen=True)
class Layout:
    """The sizes of a job's parallel groups.

    Ranks are numbered as a (data, ring, ulysses, tensor) grid, so that the groups that talk most are neighbours.
    """

    ranks: int
    sequence: int  # The sequence-parallel size, which is the ring size times the Ulysses size.
    ring: int
    shards: int  # How many ranks split one copy of the weights.
    batch: int  # The rows in a step.
    tensor: int = 1
    experts: int = 1  # The expert-parallel size. It reuses adjacent ranks, so it does not multiply the world size.

    @property
    def group(self) -> int:
        """How many ranks share a micro-batch."""
        return self.sequence * self.tensor

    @property
    def data(self) -> int:
        """The data-parallel size, which is the number of micro-batches that run at once."""
        return self.ranks // self.group

    @property
    def holders(self) -> int:
        """How many adjacent ranks have one copy of every weight between them."""
        return math.lcm(self.shards, self.tensor, self.experts)

    def shards_beside(self, parts: int) -> int:
        """Return over how many ranks FSDP shards a weight that is already split into so many parts."""
        return 1 if self.shards % parts else self.shards // parts

    @property
    def ulysses(self) -> int:
        """How many ranks divide the attention heads among them, at each place of the ring."""
        return self.sequence // self.ring

    def __str__(self) -> str:
        ring = f" ({self.ulysses} Ulysses x {self.ring} ring)" if self.ring > 1 else ""
        weights = f"sharded over {self.shards}" if self.shards > 1 else "whole on each"
        ranks = "1 rank" if self.ranks == 1 else f"{self.ranks} ranks"
        tensor = f" x {self.tensor} tensor" if self.tensor > 1 else ""
        experts = f"; experts spread over {self.experts}" if self.experts > 1 else ""
        return f"{ranks} = {self.data} data x {self.sequence} sequence{ring}{tensor}; weights {weights}{experts}"


def batch_flags(recipe: Recipe) -> int:
    """Return the rows per data-parallel group that the per-device flags ask for, gradient accumulation included."""
    return recipe.per_device_train_batch_size or 1


def _divisors(count: int) -> str:
    return ", ".join(str(size) for size in range(1, count + 1) if count % size == 0)


def _check_tensor_and_experts(recipe: Recipe, ranks: int, ranks_per_node: int) -> None:
    tensor = recipe.tensor_parallel_size
    largest_tensor = math.gcd(ranks, ranks_per_node)
    if largest_tensor % tensor:
        raise UserError(
            f"tensor_parallel_size {tensor} does not divide the {ranks_per_node} rank(s) of a node, and a tensor group "
            f"must lie within one. Sizes that do: {_divisors(largest_tensor)}."
        )
    experts = recipe.expert_parallel_size
    if ranks % experts:
        raise UserError(
            f"expert_parallel_size {experts} does not divide the {ranks} rank(s) of this job, over which it spreads "
            f"the experts. Sizes that do: {_divisors(ranks)}."
        )


def _sequence_size(recipe: Recipe, ranks: int, batch_is_fixed: bool) -> int:
    """Return the sequence-parallel size. It may shrink to the ranks there are, if that cannot change the batch."""
    tensor = recipe.tensor_parallel_size
    available = ranks // tensor
    sequence = recipe.seq_parallel_size
    if batch_is_fixed:
        sequence = min(sequence, available)
    if available % sequence:
        hint = ", or set global_batch_size to use the ranks there are" if available < sequence else ""
        beside = f", beside tensor_parallel_size {tensor}" if tensor > 1 else ""
        raise UserError(
            f"seq_parallel_size {sequence} does not divide the {ranks} rank(s) of this job{beside}. Sizes that do: "
            f"{_divisors(available)}. Choose one, or start more ranks with `torchrun --nproc-per-node N`{hint}."
        )
    return sequence


def _shard_count(recipe: Recipe, ranks: int, ranks_per_node: int) -> int:
    shards = ranks_per_node if "hybrid_shard" in recipe.fsdp else ranks
    if ranks % shards:
        raise UserError(f"hybrid_shard needs equal nodes, but this one has {shards} of {ranks} ranks. Use full_shard.")
    return 1 if not recipe.fsdp or "no_shard" in recipe.fsdp else shards


def resolve_layout(recipe: Recipe, ranks: int, ranks_per_node: int, resumed_batch: int | None = None) -> Layout:
    """Divide the ranks as the recipe asks.

    `resumed_batch` is the batch of a run that is being resumed. It outranks what the per-device flags give here.
    """
    if ranks > RANKS:
        raise UserError(f"The job would have {ranks:,} ranks, and the limit is {RANKS:,}. Check --nodes and --gpus.")
    _check_tensor_and_experts(recipe, ranks, ranks_per_node)
    batch = recipe.global_batch_size or resumed_batch
    sequence = _sequence_size(recipe, ranks, batch_is_fixed=bool(batch))
    from_flags = batch_flags(recipe) * ranks // (sequence * recipe.tensor_parallel_size)
    if recipe.global_batch_size and recipe.per_device_train_batch_size and batch not in (from_flags, resumed_batch):
        raise UserError(
            f"global_batch_size is {batch}, but per_device_train_batch_size x gradient_accumulation_steps x ranks / "
            f"seq_parallel_size is {from_flags}. Set the batch with global_batch_size alone, "
            "and limit memory with per_device_max_tokens."
        )
    return Layout(
        ranks=ranks,
        sequence=sequence,
        ring=math.gcd(sequence, recipe.ring_size),
        shards=_shard_count(recipe, ranks, ranks_per_node),
        batch=batch or from_flags,
        tensor=recipe.tensor_parallel_size,
        experts=recipe.expert_parallel_size,
    )


def local_heads(heads: int, kv_heads: int, ranks: int) -> tuple[int, int]:
    """Return how many query heads and key heads each rank of a Ulysses group has.

    Query heads are padded to divide evenly. Key heads are repeated until each serves the same number of local queries.
    """
    query_heads = math.ceil(heads / ranks)
    queries_per_key = math.gcd(query_heads, heads // kv_heads)
    return query_heads, query_heads // queries_per_key
