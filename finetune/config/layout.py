"""How a recipe falls on a number of ranks: the sizes of the groups, and the true batch."""

import math
from dataclasses import dataclass

from finetune.config.recipe import Recipe
from finetune.support.errors import UserError
from finetune.support.limits import RANKS


@dataclass(frozen=True)
class Layout:
    """Ranks are numbered as a (data, ring, ulysses, tensor) grid, so that the groups that talk most are neighbours."""

    ranks: int
    sequence: int
    ring: int
    shards: int  # ranks that split one copy of the weights
    batch: int  # rows per step
    tensor: int = 1
    experts: int = 1  # neighbours among which the experts are spread. They are no further ranks

    @property
    def group(self) -> int:
        """The ranks that share a micro-batch."""
        return self.sequence * self.tensor

    @property
    def data(self) -> int:
        return self.ranks // self.group

    @property
    def holders(self) -> int:
        """The neighbours that have one copy of every weight between them."""
        return math.lcm(self.shards, self.tensor, self.experts)

    def shards_beside(self, parts: int) -> int:
        """Over how many ranks FSDP shards a weight that is already split into so many parts."""
        return 1 if self.shards % parts else self.shards // parts

    @property
    def ulysses(self) -> int:
        return self.sequence // self.ring

    def __str__(self) -> str:
        ring = f" ({self.ulysses} Ulysses x {self.ring} ring)" if self.ring > 1 else ""
        weights = f"sharded over {self.shards}" if self.shards > 1 else "whole on each"
        ranks = "1 rank" if self.ranks == 1 else f"{self.ranks} ranks"
        tensor = f" x {self.tensor} tensor" if self.tensor > 1 else ""
        experts = f"; experts spread over {self.experts}" if self.experts > 1 else ""
        return f"{ranks} = {self.data} data x {self.sequence} sequence{ring}{tensor}; weights {weights}{experts}"


def batch_flags(recipe: Recipe) -> int:
    return recipe.per_device_train_batch_size or 1


def _divisors(count: int) -> str:
    return ", ".join(str(size) for size in range(1, count + 1) if count % size == 0)


def resolve_layout(recipe: Recipe, ranks: int, ranks_per_node: int, resumed_batch: int | None = None) -> Layout:
    """Divide the ranks as the recipe asks. The batch of a run being resumed outranks what the flags give here."""
    if ranks > RANKS:
        raise UserError(f"The job would have {ranks:,} ranks, and the limit is {RANKS:,}. Check --nodes and --gpus.")
    sequence, batch = recipe.seq_parallel_size, recipe.global_batch_size or resumed_batch
    tensor, experts = recipe.tensor_parallel_size, recipe.expert_parallel_size
    if math.gcd(ranks, ranks_per_node) % tensor:
        raise UserError(
            f"tensor_parallel_size {tensor} does not divide the {ranks_per_node} rank(s) of a node, and a tensor group "
            f"must lie within one. Sizes that do: {_divisors(math.gcd(ranks, ranks_per_node))}."
        )
    if ranks % experts:
        raise UserError(
            f"expert_parallel_size {experts} does not divide the {ranks} rank(s) of this job, over which it spreads "
            f"the experts. Sizes that do: {_divisors(ranks)}."
        )
    if batch and ranks // tensor < sequence:
        sequence = ranks // tensor
    if ranks // tensor % sequence:
        hint = ", or set global_batch_size to use the ranks there are" if ranks // tensor < sequence else ""
        beside = f", beside tensor_parallel_size {tensor}" if tensor > 1 else ""
        raise UserError(
            f"seq_parallel_size {sequence} does not divide the {ranks} rank(s) of this job{beside}. Sizes that do: "
            f"{_divisors(ranks // tensor)}. Choose one, or start more ranks with `torchrun --nproc-per-node N`{hint}."
        )
    from_flags = batch_flags(recipe) * ranks // (sequence * tensor)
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
    return Layout(ranks, sequence, math.gcd(sequence, recipe.ring_size), shards, batch or from_flags, tensor, experts)


def local_heads(heads: int, kv_heads: int, ranks: int) -> tuple[int, int]:
    """Query and key heads on each rank of a Ulysses group.

    Query heads are padded to divide evenly. Key heads are repeated until each serves the same number of local queries.
    """
    local = -(-heads // ranks)
    return local, local // math.gcd(local, heads // kv_heads)
