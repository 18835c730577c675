"""Tokens that a model has not learnt: added tokens that its embedding lacks, and turn tokens that it never saw.

A row here is a weight row of the embedding, which belongs to one token.
"""

import math
from dataclasses import replace

import numpy as np
import torch

from finetune.models.build import outline_of
from finetune.models.model import Model
from finetune.support.errors import UserError

_SAMPLE = 256  # So many ordinary tokens show what a trained row looks like.
_STRETCH = 16  # They are read so many at a time, since each read opens a file.
_NEGLIGIBLE = 0.05  # A length or a distance counts as zero below this share of an ordinary row's length.
_RARE = 0.1  # A row's starting length is a sign only if less than this share of the ordinary rows still have it.


def with_tables_trained(model: Model) -> Model:
    """Make a new, plain LoRA also train the embedding and the head, whole. Any other model is returned as it is."""
    spec = model.spec
    if not spec.adapter or spec.adapter.folder or spec.marker:
        return model
    stock = outline_of(replace(spec, adapter=None))
    tables = stock.get_input_embeddings(), stock.get_output_embeddings()
    names = {name.rpartition(".")[2] for name, module in stock.named_modules() if module in tables}
    settings = spec.adapter.settings
    trained_whole = sorted(names.union(settings.get("modules_to_save", ())))
    adapter = replace(spec.adapter, settings=settings | {"modules_to_save": trained_whole})
    return replace(model, spec=replace(spec, adapter=adapter))


def with_room_for(model: Model, highest_id: int) -> Model:
    """Grow the model to the size of its tokenizer, if it has no row for the highest id that is used."""
    spec = model.spec
    if highest_id < spec.config().vocab_size or model.tokenizer is None:
        return model
    size = len(model.tokenizer)
    if highest_id >= size:
        return model  # The data is another tokenizer's, which the dataset's own check reports.
    if spec.adapter and (spec.adapter.folder or spec.marker):
        raise UserError(
            "The data has tokens that the model lacks, and this adapter cannot train their embeddings. "
            "Start a new, plain LoRA with lora_r, or pack the data without the added tokens."
        )
    return with_tables_trained(replace(model, spec=spec.with_vocabulary(size)))


def special_tokens_in(model: Model, ids: np.ndarray) -> list[int]:
    """Return the tokenizer's added tokens that are among `ids`, and that can be trained."""
    added = [] if model.tokenizer is None else sorted(model.tokenizer.added_tokens_decoder)
    padding = getattr(model.spec.config(), "pad_token_id", None)  # Its row of the embedding gets no gradient.
    return [token for token in np.intersect1d(added, ids).astype(int).tolist() if token != padding]


def untrained_tokens(model: Model, ids: np.ndarray) -> list[str]:
    """Return the special tokens among `ids` that never occurred in pretraining, by the base model's embedding.

    Such a token's row is near zero, or is the same as another special token's, or still has the length that it was
    drawn with, which the ordinary tokens have left.
    """
    used = special_tokens_in(model, ids)
    base = model.weights.base if used else None
    if not base:
        return []
    vocabulary, width = base.stored_table
    used = [token for token in used if token < vocabulary]
    if not used:
        return []
    special = special_tokens_in(model, np.arange(vocabulary))

    def rows_of(tokens: list[int]) -> torch.Tensor:
        return torch.cat([base.read(base.embedding, slice(token, token + 1)).float() for token in tokens])

    def is_as_drawn(lengths: torch.Tensor) -> torch.Tensor:
        drawn = (getattr(model.spec.config(), "initializer_range", None) or 0.02) * math.sqrt(width)
        return (lengths / drawn - 1).abs() < 4 / math.sqrt(2 * width)  # Four deviations of a normal vector's length.

    # Special tokens and padding lie at the two ends of a vocabulary, so the stretches lie between those.
    starts = np.linspace(0, max(0, vocabulary - _STRETCH), _SAMPLE // _STRETCH + 2).astype(int)[1:-1].tolist()
    ordinary = [base.read(base.embedding, slice(start, start + _STRETCH)) for start in starts]
    ordinary_lengths = torch.cat(ordinary).float().norm(dim=1)
    negligible = _NEGLIGIBLE * ordinary_lengths.median()
    rows = rows_of(used)
    others = rows_of([*{*special[:_SAMPLE], *used, vocabulary - 1}])  # The last row is often padding.
    distances = torch.cdist(rows, others, compute_mode="donot_use_mm_for_euclid_dist")
    has_a_twin = (distances < negligible).sum(1) > 1  # Every row is near itself, which is among `others`.
    is_untrained = has_a_twin | (rows.norm(dim=1) < negligible)
    if is_as_drawn(ordinary_lengths).float().mean() < _RARE:
        is_untrained |= is_as_drawn(rows.norm(dim=1))
    added = model.tokenizer.added_tokens_decoder
    return [added[token].content for token, untrained in zip(used, is_untrained, strict=True) if untrained]
