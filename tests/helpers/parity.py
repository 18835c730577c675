"""Train for real, on every rank, and compare each step with the plain loop."""

import dataclasses
import itertools
from pathlib import Path

import plain
import pytest
import torch
import torch.distributed as dist
from ranks import Ranks, check_each
from tiny import make_tokenizer, write_rows
from transformers import TrainerCallback

from finetune import Trainer, load_recipe
from finetune.batching import chunks
from finetune.engine.attention.kernels.delta import TorchDelta
from finetune.engine.decoding.sampler import Request, Sampler, Sampling
from finetune.engine.memory import MemoryModel
from finetune.models.shards import local, shard_of

FP32, BF16 = 1e-5, 5e-2
LEVELS = ["none", "light", "lean", "sparse", "offload"]
_numbers = itertools.count()


def whole(sharded):
    """Named tensors, in one collective. Many `full_tensor()` in a row can make gloo's threads free one string twice."""
    if not sharded:
        return {}
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, {name: (shard_of(x).spans, local(x).cpu().numpy()) for name, x in sharded.items()})
    tensors = {name: torch.full(x.shape, torch.nan, dtype=x.dtype) for name, x in sharded.items()}
    for name, (spans, values) in (item for pieces in ranks for item in pieces.items()):
        tensors[name][spans] = torch.from_numpy(values)
    return tensors


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.start = whole({name: p for name, p in model.named_parameters() if ".lora_" in name})

    def save(self, folder):
        torch.save((self.start, self.steps), folder / "gradients.pt")

    def after(self, folder):
        """Put what an earlier attempt saved before this one's."""
        self.start, earlier = torch.load(folder / "gradients.pt")
        self.steps[:0] = earlier
        return self

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        assert {p.grad.dtype for p in trained.values()} == {p.dtype for p in trained.values()} == {torch.float32}
        self.steps.append(whole({name: p.grad for name, p in trained.items()}))


def distance(found, wanted):
    """The relative error over all tensors, and the worst of any one that is not itself mere rounding."""
    assert found.keys() == wanted.keys()
    errors, sizes = (
        torch.stack([x.norm() for x in each]) for each in ([found[k] - wanted[k] for k in wanted], wanted.values())
    )
    return float(errors.norm() / sizes.norm()), float((errors / sizes.clamp(min=1e-3 * sizes.norm())).max())


def starting_model(recipe, new_adapter):
    """The stock model, with stock PEFT's adapter if there is one. A new one takes our random starting values."""
    if recipe.init_from_adapter:
        return plain.with_adapter(recipe.model_name_or_path, recipe.init_from_adapter, is_trainable=True)
    model = plain.stock_model(recipe.model_name_or_path)
    if not recipe.lora_r:
        return model
    from peft import LoraConfig, get_peft_model

    adapted = {name.removeprefix("model.").partition(".lora_")[0] for name in new_adapter if ".experts" not in name}
    targets = recipe.lora_target_modules or sorted(adapted)
    marker = make_tokenizer().encode(recipe.alora_invocation_string or "", add_special_tokens=False)
    config = LoraConfig(
        task_type="CAUSAL_LM", r=recipe.lora_r, lora_alpha=recipe.lora_alpha or 2 * recipe.lora_r,
        target_modules=targets, use_rslora=recipe.use_rslora, modules_to_save=recipe.lora_modules_to_save or None,
        exclude_modules=".*vision.*", target_parameters=recipe.lora_target_parameters or None,
        alora_invocation_tokens=marker or None, lora_dropout=recipe.lora_dropout,
        layers_to_transform=recipe.layers_to_transform or None,
    )  # fmt: skip
    model = get_peft_model(model, config)
    for name, value in new_adapter.items():
        plain.trained(model)[name].data = value
    return model


def exported(folder, base):
    """Load an export with transformers, or with PEFT if it is an adapter of a `base`."""
    return plain.with_adapter(base, folder, True, is_trainable=True) if base else plain.stock_model(folder)


def check(rows, settings, in_step=False):
    recipe, seen = load_recipe(**settings), Gradients()
    trainer = Trainer(recipe, [seen])
    trainer.train()
    if trainer.is_world_process_zero():
        compare(trainer, rows, seen, in_step)


def compare(trainer, rows, seen, in_step=False):
    """`in_step` compares each gradient at the same weights. Otherwise the two runs drift apart by their rounding."""
    recipe = trainer.recipe
    steps = [[rows[row] for _, row in trainer._run.order.rows(step)] for step in range(trainer.state.max_steps)]
    model = starting_model(recipe, seen.start)
    start = {name: p.detach().clone() for name, p in plain.trained(model).items()}
    wanted, lines, tolerance = (
        plain.train(recipe, steps, model, seen.steps if in_step else ()),
        trainer.state.log_history,
        BF16 if recipe.bf16 else FP32,
    )
    if recipe.bf16 and trainer._run.shape.recurrence:
        tolerance *= 2  # in bf16, the stock model's own gradient is 9% off on these
    assert [line["loss"] for line in lines] == pytest.approx(wanted.losses, rel=tolerance / (10 if recipe.bf16 else 1))
    assert (norms := [line["grad_norm"] for line in lines]) == pytest.approx(wanted.norms, rel=tolerance), (
        norms,
        wanted.norms,
    )
    assert [line["learning_rate"] for line in lines] == pytest.approx(wanted.rates)
    assert [line["tokens"] for line in lines] == [sum(len(ids) for row in step for ids, _ in row) for step in steps]
    for found, gradient in zip(seen.steps, wanted.gradients, strict=True):
        overall, worst = distance(found, gradient)
        assert overall < tolerance and worst < 5 * tolerance, (overall, worst)
        assert not recipe.bf16 or overall > 1e-4, "bf16 did nothing"
    # The update is compared, since the weights themselves would agree even if nothing had been trained.
    has_adapter = recipe.lora_r or recipe.init_from_adapter
    served = exported(recipe.output_dir, recipe.model_name_or_path if has_adapter else None)
    updates = [{k: w[k].detach() - start[k] for k in wanted.weights} for w in (plain.trained(served), wanted.weights)]
    assert distance(*updates)[0] < (0.3 if recipe.bf16 else 2e-4)


def small_tiles():
    """So that tiny rows span several tiles, loss chunks, runs of a recurrence and frozen chunks."""
    plan = MemoryModel.plan
    MemoryModel.plan = lambda self, levels: dataclasses.replace(plan(self, levels), tile=70, loss_tile=37)
    TorchDelta.tokens_on_cpu = TorchDelta.tokens_on_gpu = 100
    chunks.SMALLEST_FROZEN_CHUNK = 45


def _check_all(cases, prepare, in_step=False):
    if prepare:
        prepare()
    check_each(cases, lambda each: check(*each, in_step), describe=lambda each: each[1])


def case(folder, model, rows, **changes):
    folder = Path(folder) / f"case-{next(_numbers)}"
    settings = {
        "model_name_or_path": str(model), "tokenized_mds_train": str(write_rows(folder / "data", rows)),
        "output_dir": str(folder / "run"), "global_batch_size": 4, "max_steps": 3, "learning_rate": 3e-3,
        "adam_epsilon": 1e-4, "weight_decay": 0.1, "min_lr_ratio": 0.1, "save_steps": 0, "dataloader_num_workers": 0,
        "log_level": "warning",
    }  # fmt: skip
    return rows, settings | changes


def assert_parity(ranks, cases, prepare=None, in_step=False, **options):
    """`prepare` runs first on each rank."""
    Ranks(ranks, _check_all, cases, prepare, in_step, **options).wait()


ONE_CPU_STEP = {"max_steps": 1, "bf16": False, "trainer_args": {"use_cpu": True}}


def assert_decodes_as(stock, cache, prompts):
    """Greedy replies, of which some end early, have the stock model's tokens and log-probabilities."""
    requests = [Request(ids, frozenset(range(0, 331, 3) if n % 2 else ())) for n, ids in enumerate(prompts)]
    for ids, reply in zip(prompts, Sampler(cache, Sampling(6)).all_replies(requests), strict=True):
        with torch.no_grad():
            logits = stock(input_ids=torch.tensor([[*ids, *reply.ids[:-1]]])).logits[0, len(ids) - 1 :]
        best = logits.log_softmax(-1).max(-1)
        assert reply.ids == best.indices.tolist() and (len(reply.ids) == 6 or not reply.cut_off)
        assert reply.logprobs == pytest.approx(best.values.tolist(), abs=1e-4)
