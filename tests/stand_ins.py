"""Plain-torch stand-ins for the CUDA kernels, as strict about their arguments as the real ones."""

import itertools
import sys
import types

import torch


def _blocks(q, k, v, cu_q, cu_k, max_q, max_k, causal, scale, dtypes):
    assert q.dtype == k.dtype == v.dtype and q.dtype in dtypes, "flash attention takes only bf16 and fp16"
    assert q.ndim == k.ndim == 3 and k.shape == v.shape and q.shape[1] % k.shape[1] == 0, "bad head ratio"
    assert q.shape[2] % 8 == 0 and q.stride(2) == k.stride(2) == v.stride(2) == 1
    assert cu_q.dtype == cu_k.dtype == torch.int32 and cu_q.is_contiguous() and cu_k.is_contiguous()
    assert cu_q[0] == cu_k[0] == 0 and (cu_q[-1], cu_k[-1]) == (len(q), len(k)) and len(cu_q) == len(cu_k)
    assert type(max_q) is type(max_k) is int and (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
    assert cu_q.diff().min() > 0 and cu_k.diff().min() > 0
    for rows, keys in zip(
        *(itertools.starmap(slice, itertools.pairwise(c.tolist())) for c in (cu_q, cu_k)), strict=True
    ):
        bq, bk, bv = (
            x.float().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1)
            for x in (q[rows], k[keys], v[keys])
        )
        scores = bq @ bk.mT * scale
        if causal:  # aligned bottom right, as on CUDA
            height, width = scores.shape[1:]
            scores = scores.masked_fill(
                torch.ones(height, width, dtype=torch.bool).triu(width - height + 1), -torch.inf
            )
        yield rows, keys, bq, bk, bv, scores


class StrictFlash:
    """In place of `torch.ops.aten`. `wide` also admits fp32, so that the wrapper's logic can be checked to 1e-5."""

    def __init__(self, wide=False, decodes=False):
        self.decodes = decodes
        self.dtypes, self.calls = (torch.bfloat16, torch.float16) + (torch.float32, torch.float64) * wide, 0

    def _flash_attention_forward(self, q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug_mask, *, scale):
        assert dropout == 0 and not debug_mask
        assert self.decodes or max_q > 1 or q.shape[1] == k.shape[1], "this takes the real kernel's decoding path"
        self.calls += 1
        out, lse = torch.empty_like(q), torch.empty(q.shape[1], len(q))
        for rows, _, _, _, bv, scores in _blocks(q, k, v, cu_q, cu_k, max_q, max_k, causal, scale, self.dtypes):
            out[rows], lse[:, rows] = (scores.softmax(-1) @ bv).transpose(0, 1), scores.logsumexp(-1)
        return out, lse, torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64), torch.empty(0)

    def _flash_attention_backward(
        self, grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, state, unused, *, scale
    ):
        assert lse.dtype == torch.float32 and lse.shape == (q.shape[1], len(q)) and lse.is_contiguous()
        assert grad.dtype == out.dtype == q.dtype and grad.shape == out.shape == q.shape
        assert state.dtype == torch.uint64 and state.shape == (2,)
        dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        for rows, keys, bq, bk, bv, scores in _blocks(q, k, v, cu_q, cu_k, max_q, max_k, causal, scale, self.dtypes):
            weights, g = (scores - lse[:, rows, None]).exp(), grad[rows].float().transpose(0, 1)
            change = weights * (g @ bv.mT - (g * out[rows].float().transpose(0, 1)).sum(-1, keepdim=True)) * scale
            dq[rows] = (change @ bk).transpose(0, 1)
            dk[keys], dv[keys] = (
                x.unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1) for x in (change.mT @ bq, weights.mT @ g)
            )
        return dq, dk, dv


def use_cuda_wrapper():
    """On a CPU, train through the CUDA wrapper."""
    from finetune.model.kernels import CudaFlash
    from finetune.parallel import apply

    if not torch.cuda.is_available():
        apply.choose_kernel = lambda device, dtype, dim: CudaFlash(StrictFlash(wide=dtype == torch.float32))


def use_flash_attn():
    """flash-attn's two kernels, for the real ring-flash-attn to call."""
    flash = StrictFlash(wide=True, decodes=True)

    def forward(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal, **_):
        sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return flash._flash_attention_forward(q, k, v, *sizes, dropout_p, causal, False, scale=softmax_scale)[:4]

    def backward(
        dout,
        q,
        k,
        v,
        out,
        softmax_lse,
        dq,
        dk,
        dv,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p,
        softmax_scale,
        causal,
        **_,
    ):
        sizes, state = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), torch.empty(2, dtype=torch.uint64)
        grads = flash._flash_attention_backward(
            dout, q, k, v, out, softmax_lse, *sizes, dropout_p, causal, state, None, scale=softmax_scale
        )
        for target, grad in zip((dq, dk, dv), grads, strict=True):
            target.copy_(grad)

    interface = types.ModuleType("flash_attn.flash_attn_interface")
    interface._flash_attn_varlen_forward, interface._flash_attn_varlen_backward = forward, backward
    sys.modules["flash_attn.flash_attn_interface"] = interface

    # The library, written for half precision, counts on `.to(float32)` to copy its buffers. So fp32 goes in as fp64.
    from finetune.parallel.ring import load_library

    library = load_library()
    real = library.zigzag_ring_flash_attn_varlen_backward

    def widened(group, grad, q, k, v, out, *rest):
        tensors = [x.double() if x.dtype == torch.float32 else x for x in (grad, q, k, v, out)]
        return [x.to(q.dtype) for x in real(group, *tensors, *rest)]

    library.zigzag_ring_flash_attn_varlen_backward = widened
