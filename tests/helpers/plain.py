"""The plain loop that every step must equal: each document alone, through the stock model, on one device."""

import math
import re
from dataclasses import dataclass

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from finetune.batching.microbatch import token_hashes
from finetune.models.dropout import KeyedDropout

_WRAPPERS = r"^base_model\.model\.|language_model\."


@dataclass
class Result:
    losses: list
    norms: list
    rates: list
    gradients: list  # after clipping, of the steps that have a target
    weights: dict


def rate(recipe, step, steps):
    warmup, floor = recipe.warmup_steps or math.ceil(recipe.warmup_ratio * steps), recipe.min_lr_ratio
    warmup *= steps > 1
    if step < warmup:
        return recipe.learning_rate * step / warmup
    return recipe.learning_rate * (
        floor + (1 - floor) * (1 + math.cos(math.pi * (step - warmup) / max(1, steps - warmup))) / 2
    )


def token_keys(ids):
    """Each token's key, from one document alone."""
    return np.cumsum(token_hashes(np.asarray(ids), np.arange(len(ids))))


class _OnTheLastTokens(KeyedDropout):
    """PEFT gives an activated adapter's dropout only the tokens from the marker on."""

    def forward(self, x):
        if self.keys is not None:
            self.keys = self.keys[len(self.keys) - x.shape[-2] :]
        return super().forward(x)


def with_our_masks(model, draw):
    """Put our masks in place of the dropout of PEFT's LoRA. Each document gets them as if it were alone.

    A `draw` of None turns dropout off.
    """
    for name, module in list(model.named_modules()):
        dropout = module.lora_dropout["default"] if "lora_dropout" in module._modules else None
        if isinstance(dropout, torch.nn.Dropout):
            own_name = re.sub(_WRAPPERS, "", name)
            dropout = module.lora_dropout["default"] = _OnTheLastTokens(own_name, dropout.p, module.in_features)
        if isinstance(dropout, KeyedDropout):
            dropout.draw = draw


def logits_of_targets(model, ids, mask, drops=True):
    """Return the fp32 logits that predict one document's targets."""
    for dropout in (module for module in model.modules() if isinstance(module, KeyedDropout)):
        dropout.keys = torch.from_numpy(token_keys(ids)) if drops and dropout.draw else None
    logits = model(input_ids=torch.tensor(ids, dtype=torch.long)[None]).logits[0, :-1]
    return logits[torch.tensor(mask, dtype=torch.bool)[1:]].float()


def log_probabilities(model, ids, mask, temperature=1, drops=True):
    """Of one document's targets."""
    labels = torch.tensor(ids, dtype=torch.long)[1:][torch.tensor(mask, dtype=torch.bool)[1:]]
    logits = logits_of_targets(model, ids, mask, drops) / temperature
    return -torch.nn.functional.cross_entropy(logits, labels, reduction="none")


def row_loss(model, row, use_masks=True):
    """The summed cross-entropy of a row's targets, and their number."""
    scores = torch.cat([log_probabilities(model, ids, mask if use_masks else [1] * len(ids)) for ids, mask in row])
    return -scores.sum(), len(scores)


def selected_loss(model, teacher, rows, recipe):
    """The mean loss over the targets, or the documents, whose loss most exceeds the teacher's."""
    documents = [(ids, mask) for row in rows for ids, mask in row if any(mask[1:])]
    own = [-log_probabilities(model, *document) for document in documents]
    with torch.no_grad():
        excess = [log_probabilities(teacher, *x) - log_probabilities(model, *x, drops=False) for x in documents]
    if recipe.selection_scheme == "token":
        own, excess = torch.cat(own).split(1), torch.cat(excess).split(1)
    scores, count = [float(x.mean()) for x in excess], math.ceil(round(recipe.selection_ratio * len(own), 9))
    cut = sorted(scores)[-count]  # within 2e-5 of it is a tie, which the earliest wins
    order = sorted(range(len(own)), key=lambda n: -cut if abs(scores[n] - cut) <= 2e-5 else -scores[n])
    return torch.cat([own[n] for n in order[:count]]).mean()


def stock_model(folder):
    has_no_class_for_text = AutoConfig.from_pretrained(folder).model_type in ("qwen3_vl", "mistral3")
    kind = AutoModelForImageTextToText if has_no_class_for_text else AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def with_adapter(base, adapter, on_own_class=False, **options):
    """Our adapters of a model with a vision tower are for its own class, which is the one that servers build."""
    from peft import PeftModel

    if on_own_class and hasattr(AutoConfig.from_pretrained(base), "vision_config"):
        model = AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    else:
        model = stock_model(base)
    return PeftModel.from_pretrained(model, adapter, torch_device="cpu", **options)


def text_parameters(model):
    """Return the text model's parameters, by their names in a model with no wrapper and no vision tower."""
    named = {re.sub(_WRAPPERS, "", name): p for name, p in model.named_parameters()}
    return {name: p for name, p in named.items() if not re.search("vision|visual|multi_modal", name)}


def trained(model):
    return {name: p for name, p in text_parameters(model).items() if p.requires_grad}


def train(recipe, steps, model=None, follow=()):
    """`steps` lists the rows of each step. With `follow`, another run's gradients, AdamW steps on those instead."""
    model = model or stock_model(recipe.model_name_or_path)
    parameters = trained(model)
    exempt = {name for name, parameter in parameters.items() if parameter.ndim == 1}
    groups = [
        {"params": [p for name, p in parameters.items() if name not in exempt], "weight_decay": recipe.weight_decay},
        {"params": [parameters[name] for name in exempt], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(recipe.adam_beta1, recipe.adam_beta2), eps=recipe.adam_epsilon)
    result = Result([], [], [], [], parameters)
    for step, rows in enumerate(steps):
        result.rates.append(rate(recipe, step, len(steps)))
        if recipe.lora_dropout:
            with_our_masks(model, f"{recipe.seed} {step}")
        scored = [
            pair for pair in (row_loss(model, row, recipe.apply_instruct_masks is not False) for row in rows) if pair[1]
        ]
        if not scored:
            result.losses.append(0.0)
            result.norms.append(0.0)
            continue
        if recipe.teacher_name_or_path:
            loss = selected_loss(model, stock_model(recipe.teacher_name_or_path), rows, recipe)
        elif recipe.token_scaled_loss:
            loss = sum(total for total, _ in scored) / sum(count for _, count in scored)
        else:
            loss = sum(total / count for total, count in scored) / len(scored)
        loss.backward()
        for name, parameter in parameters.items():
            if parameter.grad is None and ".experts." in name:  # idle. Under transformers 5 it has zeros already
                parameter.grad = torch.zeros_like(parameter)
        result.losses.append(loss.item())
        result.norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.max_grad_norm or math.inf).item())
        result.gradients.append({name: p.grad.clone() for name, p in parameters.items()})
        for name, gradient in follow[len(result.gradients) - 1].items() if follow else ():
            parameters[name].grad = gradient.clone()
        for group in optimizer.param_groups:
            group["lr"] = result.rates[-1]
        optimizer.step()
        optimizer.zero_grad()
    return result
