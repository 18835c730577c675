"""Samples from a model while it trains, with its weights where they lie.

Ranks that can each hold the whole model share out the episodes. Otherwise all ranks decode each episode together.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from finetune.config.recipe import Recipe
from finetune.data.groups import prompts_of_rank
from finetune.engine.decoding.continuation import Continuation
from finetune.engine.decoding.prefix_cache import PrefixCache
from finetune.engine.decoding.sampler import Request, Sampler, Sampling
from finetune.engine.engine import Engine
from finetune.engine.parallel.apply import compute_dtype
from finetune.engine.parallel.fsdp import gather_all, keep_gathered
from finetune.engine.shape import shape_of
from finetune.models.config import ModelSpec
from finetune.sampling.episodes import Episode, Player

_GATHERED_SHARE = 1 / 4  # The weights stay gathered between tokens if they take less than this share of the room.


class ShardedSampler:
    """Plays episodes on an engine's model. `room` is the bytes that every rank has on its device."""

    def __init__(self, engine: Engine, spec: ModelSpec, recipe: Recipe, room: float) -> None:
        layout = engine.mesh.layout
        whole_bytes = shape_of(spec).parameters * compute_dtype(recipe).itemsize
        self._engine = engine
        self._world = engine.mesh.world
        self._marker = spec.marker
        self._is_always_gathered = "shard_grad_op" in recipe.fsdp
        self._has_room = whole_bytes < _GATHERED_SHARE * room
        self._decodes_alone = layout.tensor == layout.experts == 1 and (self._has_room or layout.shards == 1)
        self._kept_replies: list[Continuation] = []  # The next call may go on from these without reading them.

    def forget_replies(self) -> None:
        """Free the keys of the last call's replies. They are wrong once the weights have changed."""
        self._kept_replies = []

    def play(self, episodes: list[Episode], player: Player, sampling: Sampling) -> list[Episode]:
        """Sample episodes to their end, and return all of them on every rank."""
        world = self._world
        mine = list(range(len(episodes)))
        if self._decodes_alone:
            mine = prompts_of_rank([episode.prompt.ids for episode in episodes], mine, world.rank, world.size)
        else:
            player = replace(player, on_one_rank=world.first)

        def play_mine() -> dict[int, dict[str, Any]]:
            cache = PrefixCache(self._engine.model, self._marker)
            cache.kept_replies = self._kept_replies
            self.forget_replies()
            agree = list if self._decodes_alone else self._tokens_of_rank_0
            sampler = Sampler(cache, sampling, player.encoder.backend, agree)
            if not mine:  # FSDP's next backward prefetches what ran last, so that must be the same on every rank.
                replace(sampler, sampling=Sampling(1)).all_replies([Request(np.zeros(1, np.int32))])
            batches = player.play_in_batches([episodes[number] for number in mine], sampler)
            progress = {mine[place]: episode.progress() for batch in batches for place, episode in batch.items()}
            self._kept_replies = cache.kept_replies
            return progress

        with self._weights_for_decoding():
            by_rank = world.each(play_mine)
        # Where all ranks have decoded an episode, its log-probabilities are those of rank 0.
        done = {number: progress for of_rank in reversed(by_rank) for number, progress in of_rank.items()}
        return [replace(episode, **done[number]) for number, episode in enumerate(episodes)]

    def _tokens_of_rank_0(self, tokens: list[int]) -> list[int]:
        offered = tokens if self._world.rank == 0 else [0] * len(tokens)
        return [int(token) for token in self._world.all_max(offered)]

    def _keep_weights(self, keep: bool) -> None:
        decoder = self._engine.decoder
        keep_gathered(decoder, keep or self._is_always_gathered)
        for layer in decoder.layers:
            layer.packed.stays_filled = keep

    @contextlib.contextmanager
    def _weights_for_decoding(self) -> Iterator[None]:
        """With room for the weights, gather and dequantize them once, and not for each token."""
        self._keep_weights(self._has_room)
        self._engine.model.unshard()
        if self._has_room:  # A rank that decodes alone must never meet a collective.
            gather_all(self._engine.decoder)
        try:
            yield
        finally:
            self._keep_weights(False)
            self._engine.drop_gathered_weights()
