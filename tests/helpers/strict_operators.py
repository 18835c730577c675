"""Plain-torch stand-ins for CUDA's attention operators, as strict about their arguments as the real ones.

This module imports nothing of the product, because the simulated device loads it while torch is being imported.
"""

import itertools

import torch


def _blocks(q, k, v, cu_q, cu_k, max_q, max_k, causal, scale, dtypes, window_size_left=-1, window_size_right=-1):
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
                torch.ones(height, width, dtype=torch.bool, device=q.device).triu(width - height + 1), -torch.inf
            )
            if window_size_left >= 0:
                assert window_size_right == 0 and type(window_size_left) is int
                too_early = torch.ones(height, width, dtype=torch.bool, device=q.device).tril(
                    width - height - window_size_left - 1
                )
                scores = scores.masked_fill(too_early, -torch.inf)
        assert causal or window_size_left < 0
        yield rows, keys, bq, bk, bv, scores


class StrictFlash:
    """In place of `torch.ops.aten`. `wide` also admits fp32, so that the wrapper's logic can be checked to 1e-5.

    `index_limit` stands for 2^31, at which the backward pass's offset to a block overflows.
    """

    def __init__(self, wide=False, decodes=False, index_limit=2**31):
        self.decodes, self.index_limit = decodes, index_limit
        self.dtypes, self.calls = (torch.bfloat16, torch.float16) + (torch.float32, torch.float64) * wide, 0

    def _flash_attention_forward(
        self, q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug_mask, *, scale, **window
    ):
        assert dropout == 0 and not debug_mask
        assert self.decodes or max_q > 1 or q.shape[1] == k.shape[1], "this takes the real kernel's decoding path"
        self.calls += 1
        out, lse = torch.empty_like(q), torch.empty(q.shape[1], len(q), device=q.device)
        for rows, _, _, _, bv, scores in _blocks(
            q, k, v, cu_q, cu_k, max_q, max_k, causal, scale, self.dtypes, **window
        ):
            out[rows], lse[:, rows] = (scores.softmax(-1) @ bv).transpose(0, 1), scores.logsumexp(-1)
        return out, lse, torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64), torch.empty(0)

    def _flash_attention_backward(
        self, grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, state, unused, *, scale, **window
    ):
        assert lse.dtype == torch.float32 and lse.shape == (q.shape[1], len(q)) and lse.is_contiguous()
        assert grad.dtype == out.dtype == q.dtype and grad.shape == out.shape == q.shape
        assert state.dtype == torch.uint64 and state.shape == (2,)
        last_start, rounded_dim = int(cu_q[-2]) + 128 * (len(cu_q) - 2), -(-q.shape[2] // 32) * 32
        assert last_start * q.shape[1] * rounded_dim < self.index_limit, "a 32-bit offset overflows"
        dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        for rows, keys, bq, bk, bv, scores in _blocks(
            q, k, v, cu_q, cu_k, max_q, max_k, causal, scale, self.dtypes, **window
        ):
            weights, g = (scores - lse[:, rows, None]).exp(), grad[rows].float().transpose(0, 1)
            change = weights * (g @ bv.mT - (g * out[rows].float().transpose(0, 1)).sum(-1, keepdim=True)) * scale
            dq[rows] = (change @ bk).transpose(0, 1)
            dk[keys], dv[keys] = (
                x.unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1) for x in (change.mT @ bq, weights.mT @ g)
            )
        return dq, dk, dv


class StrictFlash3:
    """In place of `torch.ops.flash_attn_3`, whose operators take these arguments in this order."""

    def __init__(self, wide=False):
        self.flash = StrictFlash(wide, decodes=True)

    def fwd(
        self, q, k, v, k_new, v_new, q_v, out, cu_q, cu_k, cu_k_new, used_q, used_k, max_q, max_k, page_table, kv_batch,
        left_pad, rotary_cos, rotary_sin, rotary_lengths, q_descale, k_descale, v_descale, scale, causal, left, right,
        chunk, softcap, interleaved, schedule, splits, pack_gqa, sm_margin, /,
    ):  # fmt: skip
        unused = (
            k_new, v_new, q_v, out, cu_k_new, used_q, used_k, page_table, kv_batch, left_pad, rotary_cos, rotary_sin,
            rotary_lengths, q_descale, k_descale, v_descale, schedule, pack_gqa,
        )  # fmt: skip
        assert all(value is None for value in unused) and (chunk, softcap, sm_margin) == (0, 0, 0)
        assert type(scale) is type(softcap) is float and type(causal) is type(interleaved) is bool and splits in (0, 1)
        out, lse, *_ = self.flash._flash_attention_forward(
            q,
            k,
            v,
            cu_q,
            cu_k,
            max_q,
            max_k,
            0,
            causal,
            False,
            scale=scale,
            window_size_left=left,
            window_size_right=right,
        )
        return out, lse, torch.empty(0), torch.empty(0)

    def bwd(
        self, grad, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, used_q, used_k, max_q, max_k, scale, causal, left, right,
        softcap, deterministic, sm_margin, /,
    ):  # fmt: skip
        assert used_q is used_k is None and (softcap, sm_margin) == (0, 0)
        assert type(deterministic) is bool and (dq.shape, dk.shape, dv.shape) == (q.shape, k.shape, v.shape)
        state = torch.empty(2, dtype=torch.uint64)
        grads = self.flash._flash_attention_backward(
            grad,
            q,
            k,
            v,
            out,
            lse,
            cu_q,
            cu_k,
            max_q,
            max_k,
            0,
            causal,
            state,
            None,
            scale=scale,
            window_size_left=left,
            window_size_right=right,
        )
        for target, found in zip((dq, dk, dv), grads, strict=True):
            target.copy_(found)


class StrictFlash4:
    """In place of `flash_attn.cute.interface`, with the checks of its two functions in flash-attn-4 4.0.0b43.

    Beyond the tensors, their parameters are taken by name only, since the order of those changes between versions.
    """

    def __init__(self, wide=False, generation=10):
        self.flash = StrictFlash(wide, decodes=True)
        self.generation = generation

    def _in_flash2_terms(
        self, q, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal,
        window_size_left=None, window_size_right=None,
    ):  # fmt: skip
        dim = q.shape[2]
        assert dim <= 256 if self.generation == 9 else dim <= 128 or dim == 256, f"a head of {dim} is not supported"
        assert type(causal) is bool and type(softmax_scale) is float
        named = {"scale": softmax_scale}
        if window_size_left is not None:
            named |= {"window_size_left": window_size_left, "window_size_right": window_size_right}
        return (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, 0, causal), named

    def _flash_attn_fwd(self, q, k, v, *, return_lse=False, **options):
        sizes, named = self._in_flash2_terms(q, **options)
        out, lse, *_ = self.flash._flash_attention_forward(q, k, v, *sizes, False, **named)
        return out, lse if return_lse else None, None, None, None

    def _flash_attn_bwd(self, q, k, v, out, dout, lse, *, deterministic=False, **options):
        assert deterministic == torch.are_deterministic_algorithms_enabled()
        sizes, named = self._in_flash2_terms(q, **options)
        state = torch.empty(2, dtype=torch.uint64)
        return self.flash._flash_attention_backward(dout, q, k, v, out, lse, *sizes, state, None, **named)


class StrictCudnn(StrictFlash):
    """Adds cuDNN's two operators, which take one dense block as (1, heads, tokens, dim). Each shape costs a plan."""

    def __init__(self, wide=False, lse_tail=(1,)):
        super().__init__(wide)
        self.flash, self.lse_tail, self.plans = StrictFlash(wide, decodes=True), lse_tail, set()

    def _dense(self, q, k, v, causal):
        assert q.ndim == 4 and len(q) == 1 and q.shape[3] % 8 == 0 and q.shape[3] <= 256
        assert q.shape[2] % 128 == k.shape[2] % 128 == 0, "cuDNN has faults at other lengths"
        assert all(x.stride(3) == 1 and x.data_ptr() % 16 == 0 for x in (q, k, v))
        assert not causal or q.shape[2] == k.shape[2], "cuDNN aligns the causal mask top left"
        assert not torch.are_deterministic_algorithms_enabled(), "cuDNN's attention is not deterministic"
        self.plans.add((q.shape[2], k.shape[2], causal))
        offsets = [torch.tensor([0, x.shape[2]], dtype=torch.int32) for x in (q, k)]
        return [x[0].transpose(0, 1) for x in (q, k, v)], (*offsets, q.shape[2], k.shape[2], 0, causal)

    def _scaled_dot_product_cudnn_attention(self, q, k, v, bias, with_lse, dropout, causal, debug_mask, *, scale):
        assert bias is None and with_lse and dropout == 0 and not debug_mask
        tensors, sizes = self._dense(q, k, v, causal)
        out, lse, *_ = self.flash._flash_attention_forward(*tensors, *sizes, False, scale=scale)
        seed = torch.empty((), dtype=torch.int64)
        lse = lse.view(1, *lse.shape, *self.lse_tail)
        return out[None].transpose(1, 2), lse, None, None, q.shape[2], k.shape[2], seed, seed.clone(), None

    def _scaled_dot_product_cudnn_attention_backward(
        self, grad, q, k, v, out, lse, seed, offset, bias, cu_q, cu_k, max_q, max_k, dropout, causal, *, scale
    ):
        assert bias is cu_q is cu_k is None and (max_q, max_k, dropout) == (q.shape[2], k.shape[2], 0)
        assert seed.dtype == offset.dtype == torch.int64 and seed.device == offset.device == q.device
        assert lse.shape == (*q.shape[:3], *self.lse_tail) and lse.is_contiguous() and lse.data_ptr() % 16 == 0
        assert grad.stride() == out.stride(), "cuDNN needs the output and its gradient laid out alike"
        (q, k, v), sizes = self._dense(q, k, v, causal)
        grad, out, state = grad[0].transpose(0, 1), out[0].transpose(0, 1), torch.empty(2, dtype=torch.uint64)
        grads = self.flash._flash_attention_backward(
            grad, q, k, v, out, lse.flatten(2)[0], *sizes, state, None, scale=scale
        )
        return tuple(x[None].transpose(1, 2) for x in grads)


class StrictEfficient:
    """torch's memory-efficient operators. `index_limit` stands for 2^31, at which the offset of a token overflows."""

    flash = StrictFlash(wide=True, decodes=True)

    def __init__(self, index_limit=2**31):
        self.index_limit = index_limit
        self.rooms = []  # For each backward call, how many queries its work space has room for.

    def _check(self, name, arguments, q, k, v):
        assert torch._C._jit_resolve_packet(f"aten::{name}", *arguments) == "default"  # It raises if they do not fit.
        assert q.ndim == 4 and len(q) == 1 and q.shape[2] == k.shape[2] == v.shape[2], "it shares no key heads"
        assert max(q.numel(), k.numel()) < self.index_limit, "a 32-bit offset overflows"

    def _efficient_attention_forward(self, *arguments, scale):
        q, k, v, bias, cu_q, cu_k, max_q, max_k, dropout, mask, with_lse = arguments
        assert bias is None and with_lse and mask in (0, 1) and (not mask or torch.equal(cu_q, cu_k))
        self._check("_efficient_attention_forward", arguments, q, k, v)
        on_meta = [x.to("meta") if isinstance(x, torch.Tensor) else x for x in arguments]
        padded = torch.full(torch.ops.aten._efficient_attention_forward(*on_meta)[1].shape, torch.inf)
        out, lse, *_ = self.flash._flash_attention_forward(
            q[0], k[0], v[0], cu_q, cu_k, max_q, max_k, dropout, bool(mask), False, scale=scale
        )
        for own, part in zip(padded, lse.split(cu_q.diff().tolist(), 1), strict=True):
            own[:, : part.shape[1]] = part
        return out[None], padded, torch.zeros(()), torch.zeros(()), max_q, max_k

    def _efficient_attention_backward(self, *arguments, scale):
        grad, q, k, v, _, out, cu_q, cu_k, max_q, max_k, padded, dropout, _, _, mask, _ = arguments
        self._check("_efficient_attention_backward", arguments, q, k, v)
        assert padded.shape == (len(cu_q) - 1, q.shape[2], -(-max_q // 32) * 32) and padded.is_contiguous()
        self.rooms.append(len(padded) * max_q)
        lse = torch.cat([own[:, :size] for own, size in zip(padded, cu_q.diff(), strict=True)], 1)
        grads = self.flash._flash_attention_backward(
            grad[0], q[0], k[0], v[0], out[0], lse, cu_q, cu_k, max_q, max_k, dropout, bool(mask),
            torch.empty(2, dtype=torch.uint64), None, scale=scale,
        )  # fmt: skip
        return *(x[None] for x in grads), None
