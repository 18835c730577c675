"""What a step does on each rank: its collectives, its kernel calls, its dtypes and its memory."""

import os
from collections import Counter

import psutil
import pytest
import torch
from ranks import Ranks, train_with
from stand_ins import StrictFlash
from tiny import book_rows, make_model, write_rows
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TrainerCallback

from finetune import Trainer, load_recipe
from finetune.engine.attention.choice import Choice
from finetune.engine.attention.kernels.flash import Flash2
from finetune.engine.engine import squared_norm
from finetune.engine.parallel import apply
from finetune.models.shards import local


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        self.seen.append((function.__name__.partition(".")[0], [(x.dtype, x.shape) for x in tensors]))
        return function(*args, **(kwargs or {}))

    def named(self, part):
        return [tensors for name, tensors in self.seen if part in name]


class Watched(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.step = inputs
        with Operations() as self.operations:
            return super().training_step(model, inputs)


def _watch(settings, **changes):
    flash = StrictFlash(wide=True)
    if changes.pop("count_calls", False):
        apply.choose_kernel = lambda *_: Choice(Flash2(flash), 0.0)
    changes |= {
        "max_steps": 1,
        "output_dir": settings["output_dir"] + str(sorted(changes.items())),
        "trainer_args": {"use_cpu": True},
    }
    trainer = Watched(load_recipe(**settings | changes))
    flash.calls = 0
    trainer.train()
    return trainer, flash


def _collectives(settings):
    layout = {"seq_parallel_size": 2, "fsdp": "full_shard", "bf16": True, "per_device_max_tokens": 200}
    for level in ("none", "light", "lean", "sparse"):
        trainer, _ = _watch(settings, memory_level=level, **layout)
        operations, batches = trainer.operations, len(trainer.step.micro_batches)
        assert batches > 1
        # Rank 0 holds no target. It still reduces every group, in fp32, in every micro-batch.
        assert (sum(len(batch.chunks[0].labels) for batch in trainer.step.micro_batches) == 0) == (
            os.environ["RANK"] == "0"
        )
        assert [tensors[0][0] for tensors in operations.named("reduce_scatter")] == [torch.float32] * 4 * batches
        assert [tensors[0][0] for tensors in operations.named("alltoall")] == [torch.bfloat16] * (4 + 4 + 6) * batches
        assert {tensors[0][0] for tensors in operations.named("cos")} == {torch.float32}
        # These would wait for a GPU. Only weights on a CPU have their zeros counted, before they are dithered.
        counted = len(operations.named("count_nonzero"))
        assert len(operations.named("_local_scalar_dense")) == len(operations.named("nonzero")) == counted
        assert all(group["fused"] for group in trainer.optimizer.param_groups)


def test_collectives_and_dtypes(settings):
    Ranks(2, _collectives, settings).wait()


def _kernel_calls(settings):
    for level in ("none", "light", "lean", "sparse", "offload"):
        trainer, flash = _watch(settings, memory_level=level, count_calls=True, prefix_group_size=4)
        assert flash.calls == 2 + 2 + 3, "two passes in each inner layer, three in the last, and none again in backward"
        (batch,) = trainer.step.micro_batches[0].chunks
        rows = Counter(tensors[0][1][0] for tensors in trainer.operations.named("silu") if len(tensors) == 1)
        runs = 1 if level == "none" else 2
        assert rows == {len(batch.ids): 2 * runs + (level == "sparse"), len(batch.predicting): runs}, (
            "the last MLP sees targets only"
        )


def test_attention_never_reruns_and_the_last_layer_sees_only_targets(settings):
    Ranks(1, _kernel_calls, settings).wait()


def _loading(settings):
    trainer = Trainer(load_recipe(**settings))
    assert all(parameter.is_meta for parameter in trainer.model.parameters())
    with Operations() as operations:
        trainer._ensure_weights(newest=False)
    assert max(shape.numel() for tensors in operations.named("copy_") for _, shape in tensors) <= 166 * 32
    held, total = (sum(view(p).numel() for p in trainer.model.parameters()) for view in (local, lambda p: p))
    assert held < 0.51 * total and {p.dtype for p in trainer.model.parameters()} == {torch.float32}
    assert trainer.model.lm_head.weight is trainer.model.model.embed_tokens.weight


def test_no_rank_loads_the_whole_model(settings, tmp_path):
    model = make_model(tmp_path / "model", dtype=torch.bfloat16, tie_word_embeddings=True)
    Ranks(2, _loading, settings | {"model_name_or_path": str(model), "fsdp": "full_shard"}).wait()


def test_the_norm_of_a_large_offloaded_gradient_is_exact():
    gradient = torch.randn(2**25, generator=torch.Generator().manual_seed(0))
    assert squared_norm([gradient]) == pytest.approx(gradient.double().square().sum().item(), rel=1e-5)


def _workers_first(settings):
    class Checked(Trainer):
        def _load(self, resumed):
            assert psutil.Process().children(), "a worker forked later would keep a copy of the optimizer's state"
            super()._load(resumed)

    def rows(step):
        if step == 2 and torch.utils.data.get_worker_info():
            raise OSError("in a worker")
        return [(0, step)]

    trainer = Checked(load_recipe(**settings))
    trainer._run.order.rows = rows
    with pytest.raises(OSError, match="in a worker"):
        trainer.train()
    assert trainer.state.global_step == 2 and not psutil.Process().children()


def test_workers_start_before_the_weights_load_and_end_after_any_error(settings):
    Ranks(1, _workers_first, settings).wait()


def _threads(settings, wanted):
    from finetune.support import host

    host.cores = lambda: 6
    Trainer(load_recipe(**settings))
    assert torch.get_num_threads() == wanted


@pytest.mark.parametrize(("given", "wanted"), [("1", 3), ("2", 2)])
def test_ranks_share_the_cores_unless_told(settings, given, wanted):
    Ranks(2, _threads, settings, wanted, env={"OMP_NUM_THREADS": given}).wait()


def _neighbours(settings, folder):
    losses = []
    for first in (book_rows(1, 1, seed=1), book_rows(1, 1, seed=2)):
        (ids, _), (neighbour,) = first[0][0], book_rows(1, 1)[0]
        barely = (ids, [0, 1] + [0] * (len(ids) - 2))
        sums = []
        for name, row in (("both", [barely, neighbour]), ("alone", [barely])):
            data = write_rows(folder / f"{name}-{len(losses)}", [row])
            found = Trainer(load_recipe(**settings, tokenized_mds_validation=[str(data)])).evaluate()
            sums.append(found["eval_loss"] * found["eval_target_tokens"])
        losses.append(sums[0] - sums[1])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_changing_a_document_leaves_its_neighbour_alone(settings, tmp_path):
    Ranks(1, _neighbours, settings, tmp_path).wait()


class Moved(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        self.before = local(model.lm_head.weight).clone()

    def on_step_end(self, args, state, control, model, **kwargs):
        assert (local(model.lm_head.weight) != self.before).float().mean() > 0.95


def test_a_small_learning_rate_moves_a_bf16_model(settings, tmp_path):
    model = make_model(tmp_path / "model", dtype=torch.bfloat16)
    changes = {"model_name_or_path": str(model), "bf16": True, "learning_rate": 1e-6, "warmup_ratio": 0, "max_steps": 1}
    output = train_with(settings | changes | {"export_rounding": "nearest"}, Moved()).output()
    assert "Rounding to bfloat16 kept" in output
