"""The plain loop follows a draw through its stages. Its AdamW steps on our gradients, so both have the same weights."""

import copy
import math
import statistics
from collections import Counter

import plain
import torch
from parity import FP32, distance, exported, starting_model
from plain_objectives import KINDS
from tiny import weights_of

from finetune import load_recipe

BF16_GAP = 2**-7  # Two neighbouring bf16 values differ by at most this share.
ROUNDINGS = 64  # The first is usually enough. A router that tips is the rare case.


def _loss(recipe, model, other, rows):
    if recipe.objective in KINDS:
        documents = []
        seen = Counter()
        for ids, mask, columns in (document for _, row in rows for document in row):
            seen[ids.tobytes()] += 1  # A pair that comes twice counts twice.
            documents.append((ids, mask, None, columns | {"pair": (columns.get("pair"), seen[ids.tobytes()])}))
        return KINDS[recipe.objective][1](recipe, model, other, documents)[0]
    bare = [[document[:2] for document in row] for _, row in rows]
    if recipe.objective == "selective":
        return plain.selected_loss(model, other, bare, recipe)
    sums = [(dataset, *plain.row_loss(model, row)) for (dataset, _), row in zip(rows, bare, strict=True)]
    if not recipe.token_scaled_loss:
        return sum(total / count for _, total, count in sums) / len(sums)
    shares = [0.7, 0.3] if recipe.mixture_unit == "targets" else None
    parts = [[x for x in sums if x[0] == n] for n in (0, 1)] if shares else [sums]
    means = [sum(total for _, total, _ in part) / sum(count for *_, count in part) for part in parts]
    return sum(share * mean for share, mean in zip(shares or [1], means, strict=True))


def _step(recipe, model, other, rows):
    """Return a step's loss and gradient."""
    model.zero_grad()
    loss = _loss(recipe, model, other, rows)
    loss.backward()
    parameters = plain.trained(model)
    return loss.item(), {name: (p * 0 if p.grad is None else p.grad).detach().float() for name, p in parameters.items()}


def _in_bf16(model, dice):
    """Return a copy in bf16, with each weight moved at random by up to half a gap before it is rounded."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        shift = (torch.rand(parameter.shape, generator=dice) - 0.5) * BF16_GAP
        parameter.data = (parameter.data * (1 + shift)).bfloat16()
    return model


def _assert_as_near_as_plain_bf16(recipe, model, other, rows, exact, found):
    """Our step may be twice as far from the fp32 step as the plain loop is in bf16.

    One rounding can tip a router, a selection or a clipped ratio. So the plain loop's distance is the largest among
    several roundings.
    """

    def errors(step):
        return torch.tensor([abs(step[0] - exact[0]), distance(step[1], exact[1])[0]])

    ours = errors(found)
    assert ours[1] > 10 * FP32, "bf16 did nothing"
    dice = torch.Generator().manual_seed(0)
    of_plain = torch.zeros(2)
    for _ in range(ROUNDINGS):
        of_plain = of_plain.maximum(errors(_step(recipe, _in_bf16(model, dice), _in_bf16(other, dice), rows)))
        if (ours <= 2 * of_plain + FP32).all():
            return
    raise AssertionError(f"the errors of the loss and the gradient are {ours}, and the plain loop's {of_plain}")


def _assert_first_ratios_are_one(stage, observed):
    """In any precision, the starting model is its own reference or sampler. So the first loss needs no model."""
    documents = [document for _, row in observed.steps[0] for document in row]
    if stage.objective == "dpo":
        wanted = math.log(2)
    elif stage.objective == "policy_gradient":
        advantages = [columns["advantage"] for _, mask, columns in documents for _ in range(mask.sum())]
        wanted = -statistics.mean(advantages)
    else:
        return
    # In bf16 the bits depend on which documents share their prefixes, and a second model scores a dataset at once.
    is_whole_dataset = sorted(ids.tobytes() for ids, *_ in documents) == sorted(stage.documents)
    is_planned_alike = stage.entry == "learner" or (is_whole_dataset and len(stage.packs) <= 1)
    if is_planned_alike or not observed.recipe.bf16:
        assert abs(observed.losses[0] - wanted) < 1e-5, ("the first loss", observed.losses[0], wanted)


class Oracle:
    def __init__(self, draw):
        self.draw = draw
        self.model = None
        self.exported_weights = None

    def _begin(self, stage, observed):
        if stage.start == "model":
            recipe = load_recipe(model_name_or_path=self.draw.plain_base, **self.draw.adapter)
            self.model = starting_model(recipe, observed.gradients.start).eval()
        elif stage.start == "export":
            self._take_exported(plain.trained(self.model))

    def _take_exported(self, parameters):
        for name, parameter in parameters.items():
            parameter.data = self.exported_weights[name].detach().clone()

    def follow(self, stage, observed):
        """Assert that each step, and then the export, is the plain loop's."""
        self._begin(stage, observed)
        recipe = observed.recipe
        model = self.model
        named = list(recipe.other_models.values())
        other = plain.stock_model(*named) if named else copy.deepcopy(model)
        drops = stage.objective not in ("dpo", "policy_gradient")
        if stage.entry == "learner" and stage.objective != "sft":  # A loss of one's own must ask for dropout.
            drops = "lora_dropout" in stage.settings
        has_noise = drops and "lora_dropout" in self.draw.adapter
        if not (named or has_noise or recipe.loss_type):
            _assert_first_ratios_are_one(stage, observed)

        parameters = plain.trained(model)
        optimizer = torch.optim.AdamW(
            parameters.values(), recipe.learning_rate, eps=recipe.adam_epsilon, weight_decay=0
        )
        gradients = iter(observed.gradients.steps)
        for step, (rows, loss) in enumerate(zip(observed.steps, observed.losses, strict=True)):
            plain.with_our_masks(model, f"{recipe.seed} {step}" if drops else None)
            wanted_loss, wanted = _step(recipe, model, other, rows)
            if not any(gradient.any() for gradient in wanted.values()):
                assert loss == wanted_loss, ("the loss", step, loss, wanted_loss)
                continue
            found = next(gradients)
            if recipe.bf16:
                _assert_as_near_as_plain_bf16(recipe, model, other, rows, (wanted_loss, wanted), (loss, found))
            else:
                assert math.isclose(loss, wanted_loss, rel_tol=1e-4, abs_tol=1e-5), (step, loss, wanted_loss)
                error = distance(found, wanted)[0]
                assert error < FP32 * (2 if stage.objective in KINDS else 1), ("the gradient", step, error)
            for name, gradient in found.items():
                parameters[name].grad = gradient
            optimizer.step()
        plain.with_our_masks(model, None)
        self._check_export(stage, observed)

    def _check_export(self, stage, observed):
        is_4bit = self.draw.storage == "nf4"  # Such a run leaves the base that it saw, in the type that it computed in.
        base = stage.output / "base" if is_4bit else self.draw.plain_base
        served = exported(stage.output, base if self.draw.adapter else None).eval()
        self.exported_weights = plain.text_parameters(served)
        has_bf16_files = any(tensor.dtype == torch.bfloat16 for tensor in weights_of(stage.output).values())
        for name, own in plain.text_parameters(self.model).items():
            is_rounded = has_bf16_files if own.requires_grad else is_4bit and observed.recipe.bf16
            torch.testing.assert_close(
                self.exported_weights[name], own, rtol=BF16_GAP * is_rounded, atol=1e-6, msg=name
            )
        twin = copy.deepcopy(self.model)
        self._take_exported(plain.text_parameters(twin))
        ids, mask, _ = observed.steps[0][0][1][0]
        with torch.no_grad():
            found, wanted = (plain.log_probabilities(each, ids, mask) for each in (served, twin))
            torch.testing.assert_close(found, wanted, rtol=0, atol=2e-4)
            # The tiles of our tiny FP8 model do not divide its rows, and transformers misreads such a base.
            if observed.left_to_the_script and not (self.draw.storage == "fp8" and self.draw.adapter):
                found = plain.log_probabilities(observed.left_to_the_script.eval(), ids, mask)
                torch.testing.assert_close(found, wanted, rtol=0, atol=2e-4)
