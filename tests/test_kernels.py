"""The traps that fp32 parity on a CPU does not show."""

import numpy as np
import pytest
import torch
from stand_ins import StrictFlash
from torch._subclasses.fake_tensor import FakeTensorMode

from finetune.batching.blocks import attention_passes
from finetune.batching.trees import lay_out
from finetune.errors import RunError
from finetune.model.attention import BlockAttention
from finetune.model.kernels import Blocks, CpuFlash, CudaFlash, Portable, choose_kernel
from finetune.model.loss import target_loss
from finetune.model.recompute import Stage
from finetune.model.selfcheck import check_kernel

CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU


@pytest.mark.parity
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("heads", [(4, 1), (5, 5), (6, 2), (1, 1)])
def test_kernels_equal_dense_attention(dtype, heads):
    limit = 1e-5 if dtype == torch.float32 else 1e-2
    assert check_kernel(choose_kernel(DEVICE, dtype, 64), DEVICE, dtype, *heads, 64) < limit
    assert check_kernel(Portable(strip_scores=4000), DEVICE, dtype, *heads, 64) < limit
    assert check_kernel(CudaFlash(StrictFlash(wide=dtype == torch.float32)), CPU, dtype, *heads, 64) < limit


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


@pytest.mark.parametrize("kernel", [WrongForOneQuery(), WrongBackward(), NotANumber(), CudaFlash()], ids=type)
def test_the_self_check_stops_a_bad_kernel(kernel):
    with pytest.raises(RunError, match="self-check failed"):
        check_kernel(kernel, CPU, torch.bfloat16, 4, 2, 16)


def test_fp32_never_reaches_the_cuda_flash_kernel():
    assert isinstance(choose_kernel(torch.device("cuda"), torch.float32, 128), Portable)
    with pytest.raises(AssertionError, match="only bf16"):
        check_kernel(CudaFlash(StrictFlash()), CPU, torch.float32, 4, 2, 16)


def test_the_cuda_wrapper_matches_the_real_operators():
    for plan in attention_passes(lay_out([150, 161, 77], [0, 140, 70]), np.array([149, 160, 175]))[1]:
        blocks = Blocks(plan, CPU)
        with FakeTensorMode():
            for side in (blocks.queries, blocks.keys):
                side.offsets = torch.empty(len(side.bounds), dtype=torch.int32, device="cuda")
            shapes = (
                (blocks.queries.bounds[-1], 8, 64),
                *[(blocks.keys.bounds[-1], 8 if blocks.queries.longest == 1 else 2, 64)] * 2,
            )
            q, k, v = (torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)
            out, lse = CudaFlash().forward(q, k, v, blocks, 0.1)
            grads = CudaFlash().backward(out, q, k, v, out, lse, blocks, 0.1)
        assert (out.shape, out.device.type, lse.dtype) == (q.shape, "cuda", torch.float32)
        assert [grad.shape for grad in grads] == [q.shape, k.shape, v.shape]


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
    loss = target_loss(hidden, linear.weight, labels, weights, chunk=8)
    loss.backward()
    assert loss.dtype == torch.float32 and loss.item() == pytest.approx(wanted.item(), rel=1e-3)
    assert _bf16_error(linear.weight.grad, exact.grad) < 4e-3

    stage = Stage(lambda last_linear, x: (last_linear(linear, x),), [linear], tile=8)
    _, tiled = stage.gradients([hidden], [torch.ones(4096, 50).bfloat16()])
    assert _bf16_error(tiled, hidden.float().sum(0).expand(50, -1)) < 4e-3
