"""The kernels, how one is chosen, and the traps that fp32 parity on a CPU does not show."""

import dataclasses
import inspect
import os
import sys
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import Ranks, train
from stand_ins import stand_in, use_flash_attn
from strict_operators import StrictCudnn, StrictEfficient, StrictFlash, StrictFlash3, StrictFlash4
from tiny import flags, metadata_of
from torch._subclasses.fake_tensor import FakeTensorMode

from finetune.batching.blocks import attention_passes
from finetune.batching.trees import lay_out
from finetune.engine.attention import choice, isolated_check
from finetune.engine.attention.blocks import Blocks
from finetune.engine.attention.choice import KERNELS, alone, choose_kernel, kernel_need
from finetune.engine.attention.isolated_check import Verdict
from finetune.engine.attention.kernels.base import DETERMINISTIC, KernelNeed
from finetune.engine.attention.kernels.cpu import CpuFlash
from finetune.engine.attention.kernels.cudnn import Cudnn, cudnn_key_spans, padded_length
from finetune.engine.attention.kernels.delta import TorchDelta
from finetune.engine.attention.kernels.efficient import Efficient, efficient_call_starts
from finetune.engine.attention.kernels.flash import Flash2, Flash3, Flash4, flash_call_starts
from finetune.engine.attention.kernels.portable import Portable
from finetune.engine.attention.selfcheck import delta_error, dense_attention, kernel_error, relative_error
from finetune.engine.attention.softmax import BlockAttention
from finetune.engine.head import Head
from finetune.engine.parallel.ring import check_ring
from finetune.engine.recompute import TokenWise, last_linear
from finetune.support import host
from finetune.support.devices import pick_device
from finetune.support.errors import RunError, UserError

CPU = torch.device("cpu")
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
SMALL = KernelNeed(CPU, torch.bfloat16, 4, 2, 16)


@pytest.mark.parity
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("heads", [(4, 1), (5, 5), (6, 2), (1, 1)])
def test_kernels_equal_dense_attention(dtype, heads):
    limit, need = 1e-5 if dtype == torch.float32 else 1e-2, kernel_need(DEVICE, dtype, *heads, 64)
    for kind in (kind for kind in KERNELS.values() if not kind.objection(need)):
        assert kernel_error(kind.for_self_check(), need) < limit, kind.name
    for name in ("flash2", "flash3", "flash4", "cudnn", "efficient"):
        assert kernel_error(stand_in(name, dtype == torch.float32), dataclasses.replace(need, device=CPU)) < limit, name


class WrongForOneQuery(CpuFlash):
    def forward(self, q, k, v, blocks, scale):
        out, lse = super().forward(q, k, v, blocks, scale)
        return out, lse.flip(0) if blocks.queries.longest == 1 else lse


class WrongBackward(CpuFlash):
    def backward(self, *arguments):
        dq, dk, dv = super().backward(*arguments)
        return dq, 1.05 * dk, dv


class NotANumber(CpuFlash):
    def backward(self, *arguments):
        return [x * torch.nan for x in super().backward(*arguments)]


class Raises(CpuFlash):
    def forward(self, *arguments):
        return Flash2().forward(*arguments)


class Crashes(CpuFlash):
    def forward(self, *arguments):
        os.abort()


@pytest.mark.parametrize("kind", [WrongForOneQuery, WrongBackward, NotANumber, Raises])
def test_a_bad_kernel_is_passed_over_loudly_or_refused_when_named(kind, monkeypatch, capsys):
    monkeypatch.setitem(KERNELS, "cpu", kind)
    assert isinstance(choose_kernel("auto", SMALL, alone).kernel, Portable)
    assert "self-check failed for the kernel cpu" in capsys.readouterr().err
    with pytest.raises(RunError, match="self-check failed"):
        choose_kernel("cpu", SMALL, alone)


@pytest.mark.slow
def test_a_check_in_a_child_process_survives_a_crash():
    assert "died with status -6" in isolated_check.check_in_child(Crashes, SMALL).problem
    assert isolated_check.check_in_child(CpuFlash, SMALL) == isolated_check.check_kernel(CpuFlash, SMALL) != Verdict()


def test_a_kernel_that_fails_on_one_rank_is_used_on_none():
    def with_a_sick_rank(verdict):
        sick = verdict.error and not failures
        failures.extend([1] if sick else [])
        return [verdict, Verdict(problem="it is sick") if sick else verdict]

    failures = []
    assert isinstance(choose_kernel("auto", SMALL, with_a_sick_rank).kernel, Portable)


@pytest.mark.parametrize(
    ("generation", "installed", "changes", "wanted"),
    [
        (9, True, {}, "flash3"),
        (10, True, {}, "flash4"),
        (10, True, {"head_dim": 192}, "flash2"),
        (10, False, {}, "cudnn"),
        (12, True, {}, "flash2"),
        (9, False, {}, "cudnn"),
        (9, False, {"head_dim": 256}, "cudnn"),
        (10, False, {"head_dim": 256}, "flash2"),
        (9, False, {"features": frozenset({DETERMINISTIC})}, "flash2"),
        (8, True, {}, "flash2"),
        (7, True, {}, "portable"),
        (9, True, {"dtype": torch.float32}, "efficient"),
        (9, True, {"head_dim": 512}, "efficient"),
        (9, True, {"head_dim": 100}, "portable"),
    ],
)
def test_the_rule_of_auto(monkeypatch, generation, installed, changes, wanted):
    monkeypatch.setattr(choice, "check_kernel", lambda kind, need: Verdict())
    for kind in (Flash2, Cudnn):
        monkeypatch.setattr(kind, "missing", classmethod(lambda cls: None))
    monkeypatch.setattr(Flash4, "missing", classmethod(lambda cls: None if installed else "absent"))
    monkeypatch.setattr(Flash4.__init__, "__defaults__", (StrictFlash4(), 2**31))
    module = types.ModuleType("flash_attn_interface")
    module.__spec__ = pytest.__spec__
    monkeypatch.setitem(sys.modules, "flash_attn_interface", module if installed else None)
    need = dataclasses.replace(
        KernelNeed(torch.device("cuda"), torch.bfloat16, 4, 1, 128, generation=generation), **changes
    )
    assert choose_kernel("auto", need, alone).kernel.name == wanted


def test_a_named_kernel_runs_and_is_recorded_or_is_refused(cli, settings):
    on_cpu = settings | {"trainer_args": {"use_cpu": True}}
    assert "flash2 cannot be used: it runs on cuda" in cli(
        "train", *flags(on_cpu | {"attention_kernel": "flash2"}), status=2
    )
    assert "Kernel    portable: " in train(on_cpu | {"attention_kernel": "portable"}).output()
    assert metadata_of(settings["output_dir"])["kernel"].startswith("portable: ")


def test_the_stand_ins_refuse_what_the_real_kernels_do():
    with pytest.raises(AssertionError, match="only bf16"):
        kernel_error(Flash2(StrictFlash()), dataclasses.replace(SMALL, dtype=torch.float32))
    with pytest.raises(AssertionError, match="overflows"):
        kernel_error(Flash2(StrictFlash(index_limit=30_000)), SMALL)
    assert kernel_error(Flash2(StrictFlash(index_limit=30_000), index_limit=30_000), SMALL) < 1e-2


def test_the_longest_rows_make_no_call_that_overflows():
    """A book of 575,000 tokens with its claims, on one GPU with 32 heads of 128."""
    bounds = [0, 575_000, 575_150, 575_300, 1_099_000, 1_099_400]
    assert flash_call_starts(Blocks(bounds, bounds, True, CPU), 32, 128) == [1, 4]
    assert flash_call_starts(Blocks(bounds, bounds, True, CPU), 4, 128) == []


def _ring_in_several_calls():
    torch.use_deterministic_algorithms(True)  # the stand-in checks that the library is told
    use_flash_attn(index_limit=20_000)  # in one call, the last of the check's three documents would start at 35,328
    assert check_ring(dist.group.WORLD, SMALL, index_limit=20_000) < 2e-2


def test_nor_does_the_ring():
    Ranks(2, _ring_in_several_calls, env={"CUDA_VISIBLE_DEVICES": ""}).wait()


@pytest.mark.parametrize("lse_tail", [(), (1,)])
def test_cudnn_builds_plans_only_for_large_blocks(lse_tail):
    operators = StrictCudnn(lse_tail=lse_tail)
    assert kernel_error(Cudnn(operators, large=0), SMALL) < 1e-2 and operators.plans and operators.calls
    operators.plans.clear()
    passes = attention_passes(lay_out([90, 400, 410, 420, 70], [0, 0, 300, 300, 0]))[1]
    q, k, v = torch.randn(3, 790, 1, 8).bfloat16()
    BlockAttention(Cudnn(operators, large=300 * 300 * 4), CPU, passes).forward(q, k, v, 0.1)
    assert operators.plans == {(384, 384, True)}, "the book"


@pytest.mark.parametrize("keys", [[0, 128], [0, 913], [0, 50, 60, 444, 450, 1090]])
def test_cudnn_takes_unmasked_blocks_in_pieces_that_need_no_padding(keys):
    operators = StrictCudnn(wide=True)
    queries = [70 * number for number in range(len(keys))]
    blocks = Blocks(queries, keys, False, CPU)
    q, grad = torch.randn(2, queries[-1], 4, 8)
    k, v = torch.randn(2, keys[-1], 2, 8)
    kernel = Cudnn(operators, large=0)
    out, lse = kernel.forward(q, k, v, blocks, 8**-0.5)
    found = [out, *kernel.backward(grad, q, k, v, out, lse, blocks, 8**-0.5)]
    mask = torch.block_diag(*(torch.ones(70, own.stop - own.start, dtype=torch.bool) for _, own in blocks))
    assert relative_error(found, dense_attention(q, k, v, grad, mask)) < 1e-5
    wanted = {128} if keys[-1] == 128 else {512, 256, 128}
    assert operators.plans == {(128, length, False) for length in wanted}


def test_cudnn_meets_few_unmasked_shapes():
    assert cudnn_key_spans(32768, 91_000, False, 4096) == [65536, 16384, 8192]
    assert cudnn_key_spans(64, 91_000, False, 4096) == [], "a few queries do not repay a plan"
    assert cudnn_key_spans(32768, 2**20, False, 4096) == [2**18] * 4, "no piece overflows a 32-bit offset"
    lengths = range(1, 131_072, 53)
    assert all(length <= padded_length(length, False) <= length + max(127, length / 8) for length in lengths)
    shapes = {
        (padded_length(queries, False), piece)
        for queries in lengths
        for keys in (1024, 70_000, 131_071, 131_072)
        for piece in cudnn_key_spans(queries, keys, False, 4096)
    }
    assert 100 < len(shapes) < 500


def test_the_efficient_kernel_gives_a_long_block_a_call_of_its_own():
    def cuts(sizes, keys=None):
        return efficient_call_starts(Blocks([0, *np.cumsum(sizes)], [0, *np.cumsum(keys or sizes)], not keys, CPU))

    assert cuts([131_072, 150, 150, 150]) == [1]
    assert cuts([150, 150, 5000, 150]) == [2, 3]
    assert cuts([150, 150], keys=[131_072, 131_072]) == [1]
    assert cuts([1024] * 128) == [32, 64, 96]


def test_the_efficient_kernel_runs_head_by_head_where_an_offset_would_overflow():
    with pytest.raises(AssertionError, match="overflows"):
        kernel_error(Efficient(StrictEfficient(index_limit=4000)), SMALL)
    assert kernel_error(Efficient(StrictEfficient(index_limit=4000), index_limit=4000), SMALL) < 1e-2
    with pytest.raises(UserError, match="Set chunk_tokens"):
        kernel_error(Efficient(StrictEfficient(), index_limit=1000), SMALL)


def test_cudnn_meets_few_lengths_and_pads_them_little():
    lengths = range(16_384, 2**22, 97)
    assert all(n <= padded_length(n) <= n + max(1023, n / 64) for n in lengths)
    assert (
        len({padded_length(n) for n in lengths if n <= 131_072}) == 113 and len(set(map(padded_length, lengths))) < 450
    )


@pytest.mark.parametrize(
    ("version", "wanted"), [(91002, "flash2"), (91500, "flash2"), (91900, "cudnn"), (None, "flash2")]
)
def test_a_cudnn_that_is_old_or_does_not_load_is_passed_over(monkeypatch, version, wanted):
    def loaded():
        if version is None:
            raise RuntimeError("cuDNN version incompatibility")
        return version

    monkeypatch.setattr(choice, "check_kernel", lambda kind, need: Verdict())
    monkeypatch.setattr(Flash2, "missing", classmethod(lambda cls: None))
    for kind in (Flash3, Flash4):
        monkeypatch.setattr(kind, "missing", classmethod(lambda cls: "absent"))
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    monkeypatch.setattr(torch.backends.cudnn, "version", loaded)
    need = KernelNeed(torch.device("cuda"), torch.bfloat16, 4, 1, 128, generation=9)
    assert choose_kernel("auto", need, alone).kernel.name == wanted


@pytest.mark.parametrize("heads", [(6, 2, 16), (2, 2, 64)])
def test_the_delta_rule_in_chunks_equals_its_definition(heads):
    assert delta_error(TorchDelta(), KernelNeed(CPU, torch.float32, *heads)) < 1e-5


@pytest.mark.parametrize("kernel", [Flash2(), Cudnn(large=0)], ids=type)
def test_the_wrappers_match_the_real_operators(kernel):
    for queries, keys, causal in (
        ([0, 150], [0, 150], True),
        ([0, 64], [0, 99], False),
        ([0, 64], [0, 399], False),
        ([0, 7, 9], [0, 7, 20], False),
    ):
        blocks = Blocks(queries, keys, causal, CPU)
        rest = blocks.with_keys(399 - 256 - 128)
        with FakeTensorMode():
            for side in (blocks.queries, blocks.keys, rest.queries, rest.keys):
                side.offsets = torch.empty(len(side.bounds), dtype=torch.int32, device="meta")
            shapes = (queries[-1], 8, 64), *[(keys[-1], 2, 64)] * 2
            q, k, v = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
            out, lse = kernel.forward(q, k, v, blocks, 0.1)
            grads = kernel.backward(out, q, k, v, out, lse, blocks, 0.1)
        assert (out.shape, lse.dtype) == (q.shape, torch.float32)
        assert [grad.shape for grad in grads] == [q.shape, k.shape, v.shape]


def test_the_flash3_stand_in_takes_the_calls_that_torch_makes(monkeypatch):
    """torch has its own wrapper for these operators, which is a second witness to their arguments."""
    from torch.nn.attention import _fa3

    operators, blocks = StrictFlash3(), Blocks([0, 5, 12], [0, 5, 12], True, CPU)
    monkeypatch.setattr(_fa3, "_FA3_CUDA_FWD", operators.fwd)
    monkeypatch.setattr(_fa3, "_FA3_CUDA_BWD", operators.bwd)
    (q, k, v), sizes = torch.randn(3, 12, 2, 8).bfloat16(), (blocks.queries.offsets, blocks.keys.offsets, 7, 7)
    out, lse = _fa3._fa3_run_forward(q, k, v, *sizes, 0.1, True, None, None, None)
    grads = _fa3._fa3_run_backward(out, q, k, v, out, lse, *sizes, 0.1, True, -1, -1)
    torch.testing.assert_close(Flash3(operators).forward(q, k, v, blocks, 0.1), (out, lse))
    torch.testing.assert_close(Flash3(operators).backward(out, q, k, v, out, lse, blocks, 0.1), grads)


def test_the_flash4_stand_in_takes_the_calls_that_torch_makes(monkeypatch):
    from torch.nn.attention import _fa4

    interface = StrictFlash4()
    monkeypatch.setattr(_fa4, "_fa4_import_module", lambda _: interface)
    monkeypatch.setattr(_fa4, "_FA4_MODULE_PATH", "stand-in")
    offsets = torch.tensor([0, 5, 12], dtype=torch.int32)
    given = dict.fromkeys(inspect.signature(_fa4._fa4_run_backward).parameters)
    q, k, v = torch.randn(3, 12, 2, 8).bfloat16()
    seen = []
    monkeypatch.setattr(interface, "_flash_attn_bwd", lambda *tensors, **named: seen.append(tensors) or (q, k, v))
    tensors = {"query": q, "key": k, "value": v, "out": q + 1, "grad_out": q + 2, "logsumexp": torch.zeros(2, 12)}
    _fa4._fa4_run_backward(**given | tensors | {"cu_seq_q": offsets, "cu_seq_k": offsets, "is_causal": True})
    ours = [tensors[name] for name in ("grad_out", "query", "key", "value", "out", "logsumexp")]
    Flash4(interface).backward(*ours, Blocks([0, 5, 12], [0, 5, 12], True, CPU), 0.1)
    torch.testing.assert_close(*seen)


def test_cards_that_torch_cannot_use_stop_the_run(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(host, "gpus", lambda: {"gpu": "A100", "gpu_count": 8, "driver": "550.54", "cuda": "12.4"})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(UserError, match=r"(?s)driver 550\.54.*built for CUDA 13\.0.*pip install torch==.*/cu126"):
        pick_device(0, 1, False)
    assert pick_device(0, 1, False, use_cpu=True) == CPU
    for hidden in ("", "-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert pick_device(0, 1, False) == CPU


def _bf16_error(found, wanted):
    return float((found.float() - wanted).norm() / wanted.norm())


def test_blocks_merge_in_fp32():
    """Against the same kernel's results, merged exactly: only one rounding may lie between them."""

    class Wide(Portable):
        def forward(self, q, k, v, blocks, scale):
            out, lse = super().forward(q.bfloat16(), k.bfloat16(), v.bfloat16(), blocks, scale)
            return out.to(q.dtype), lse

    passes = attention_passes(lay_out([400, 400, 400, 400, 400], [0, 320, 240, 160, 80]))[1]
    q, k, v = torch.randn(3, 1200, 2, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    attention = BlockAttention(Wide(), CPU, passes)
    assert torch.equal(
        attention.forward(q, k, v, 0.25)[0], attention.forward(q.float(), k.float(), v.float(), 0.25)[0].bfloat16()
    )


def test_loss_chunks_and_tiles_sum_in_fp32():
    torch.manual_seed(0)
    hidden, labels, weights = (
        (1 + torch.randn(4096, 16)).bfloat16(),
        torch.zeros(4096).long(),
        torch.full((4096,), 1 / 4096),
    )
    linear = torch.nn.Linear(16, 50, bias=False).bfloat16()
    exact = linear.weight.detach().float().requires_grad_()
    wanted = torch.nn.functional.cross_entropy(hidden.float() @ exact.T, labels)
    wanted.backward()
    loss = Head(linear.weight, chunk=8).cross_entropy(hidden, labels, weights)
    loss.backward()
    assert loss.dtype == torch.float32 and loss.item() == pytest.approx(wanted.item(), rel=1e-3)
    assert _bf16_error(linear.weight.grad, exact.grad) < 4e-3

    stage = TokenWise(lambda needed, x: (last_linear(linear, x, needed),), [linear.weight], tile=8)
    _, tiled = stage.gradients([hidden], [torch.ones(4096, 50).bfloat16()])
    assert _bf16_error(tiled, hidden.float().sum(0).expand(50, -1)) < 4e-3
