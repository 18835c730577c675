"""The product's CUDA kernels, over stand-ins for the operators and libraries that they call."""

import sys
import types

import torch
from strict_operators import StrictCudnn, StrictEfficient, StrictFlash, StrictFlash3, StrictFlash4

from finetune.engine.attention.choice import Choice
from finetune.engine.attention.kernels.base import WINDOWS
from finetune.engine.attention.kernels.cudnn import Cudnn
from finetune.engine.attention.kernels.delta import FlaDelta, TorchDelta
from finetune.engine.attention.kernels.efficient import Efficient
from finetune.engine.attention.kernels.flash import Flash2, Flash3, Flash4
from finetune.engine.attention.selfcheck import delta_by_token


def strict_fla(
    q, k, v, g, beta, *, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu
):
    """In place of flash-linear-attention's `chunk_gated_delta_rule`."""
    assert q.dtype == k.dtype == v.dtype == torch.bfloat16 and all(x.is_contiguous() for x in (q, k, v, g, beta))
    assert len(q) == 1 and q.shape == k.shape and g.shape == beta.shape == v.shape[:3], "one flat batch"
    assert initial_state.dtype == torch.float32 and len(initial_state) == len(cu_seqlens) - 1
    assert initial_state.shape[1:] == (v.shape[2], k.shape[3], v.shape[3])
    assert cu_seqlens.dtype == torch.int64 and cu_seqlens.tolist() == cu_seqlens_cpu.tolist()
    assert output_final_state and use_qk_l2norm_in_kernel and cu_seqlens[-1] == q.shape[1]
    bounds = types.SimpleNamespace(bounds=cu_seqlens.tolist())
    out, states = delta_by_token([x[0] for x in (q, k, v, g, beta)], initial_state, bounds)
    return out.to(q.dtype)[None], states


def stand_in(name, wide):
    """A CUDA kernel's real wrapper, over its stand-in."""
    return {
        "flash2": lambda: Flash2(StrictFlash(wide, index_limit=60_000), index_limit=60_000),
        "flash3": lambda: Flash3(StrictFlash3(wide)),
        "flash4": lambda: Flash4(StrictFlash4(wide)),
        "efficient": lambda: Efficient(StrictEfficient()),
        "cudnn": lambda: Cudnn(StrictCudnn(wide), large=0),
    }[name]()


def use_cuda_wrappers():
    """On a CPU, train through the wrapper of the CUDA kernel that the recipe names."""
    from finetune.engine.parallel import apply

    def choose(name, need, gather, among):
        wide, delta_kernels = need.dtype == torch.float32, FlaDelta.name in among
        name = "flash2" if name == "efficient" and WINDOWS in need.features else name
        return Choice((TorchDelta() if wide else FlaDelta(strict_fla)) if delta_kernels else stand_in(name, wide), 0.0)

    if not torch.cuda.is_available():
        apply.choose_kernel = choose


def use_flash_attn(index_limit=2**31):
    """flash-attn's two kernels, for the real ring-flash-attn to call."""
    flash = StrictFlash(wide=True, decodes=True, index_limit=index_limit)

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
    from finetune.engine.parallel.ring import load_library

    library = load_library()
    real = library.zigzag_ring_flash_attn_varlen_backward

    def widened(group, grad, q, k, v, out, *rest, deterministic):
        assert deterministic == torch.are_deterministic_algorithms_enabled()
        tensors = [x.double() if x.dtype == torch.float32 else x for x in (grad, q, k, v, out)]
        return [x.to(q.dtype) for x in real(group, *tensors, *rest, deterministic=deterministic)]

    library.zigzag_ring_flash_attn_varlen_backward = widened
