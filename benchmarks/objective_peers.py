"""TRL's DPO and GKD trainers, and DAPO's loss on the stock Trainer, over documents that are already tokens."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from common import Document
from compare import load_model, peer_settings, quietened, stand_in_tokenizer


def dpo_trainer(
    folder: Path, model: Path, reference: Path, documents: list[Document], callback: Any, at_once: int, **own: Any
) -> Any:
    """Each chosen document is followed by its rejected one. The reference is scored before the first step."""
    import datasets
    import trl

    class Tokenized(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

    pairs = [
        {"prompt_ids": ids[~mask].tolist(), "chosen_ids": ids[mask].tolist(), "rejected_ids": other[its].tolist()}
        for (ids, mask), (other, its) in zip(documents[::2], documents[1::2], strict=True)
    ]
    settings = peer_settings(folder, len(pairs), at_once // 2) | {"max_length": None, "precompute_ref_log_probs": True}
    trainer = Tokenized(
        load_model(model),
        load_model(reference),
        trl.DPOConfig(**settings | own),
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=stand_in_tokenizer(),
    )
    return quietened(trainer, callback)


def _labelled(documents: list[Document]) -> list[dict[str, Any]]:
    return [{"input_ids": ids.tolist(), "labels": np.where(mask, ids, -100).tolist()} for ids, mask in documents]


def gkd_trainer(
    folder: Path, model: Path, teacher: Path, documents: list[Document], callback: Any, at_once: int, **own: Any
) -> Any:
    """Off-policy: it trains on the given answers, and generates none."""
    import datasets
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    settings = peer_settings(folder, len(documents), at_once) | {"max_length": None, "lmbda": 0.0, "beta": 1.0}
    trainer = GKDTrainer(
        load_model(model),
        load_model(teacher),
        GKDConfig(**settings | own),
        transformers.DataCollatorForSeq2Seq(stand_in_tokenizer()),
        datasets.Dataset.from_list(_labelled(documents)),
        processing_class=stand_in_tokenizer(),
    )
    return quietened(trainer, callback)


def dapo_trainer(
    folder: Path, model: Path, documents: list[Document], columns: list[dict[str, Any]], callback: Any, **own: Any
) -> Any:
    """A rollout at a time, with logits only where there are targets."""
    targets = sum(int(mask.sum()) for _, mask in documents)

    class Dapo(transformers.Trainer):
        def compute_loss(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> torch.Tensor:
            ids, sampler, advantage = inputs["input_ids"], inputs["sampler"][0], inputs["advantage"][0]
            logits = model(input_ids=ids, logits_to_keep=len(sampler) + 1).logits[0, :-1].float()
            ratio = (
                -torch.nn.functional.cross_entropy(logits, ids[0, -len(sampler) :], reduction="none") - sampler
            ).exp()
            gains = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            return -gains.sum() / targets * len(documents)  # the Trainer takes the mean over micro-batches

    examples = [{"input_ids": ids.tolist(), **each} for (ids, _), each in zip(documents, columns, strict=True)]
    arguments = transformers.TrainingArguments(
        **peer_settings(folder, len(documents), 1) | own, remove_unused_columns=False
    )
    return quietened(Dapo(load_model(model), arguments, transformers.default_data_collator, examples), callback)
