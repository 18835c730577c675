"""The simulated GPU's operators that are written in Python: CUDA's attention, grouped products and collectives."""

import warnings

import torch
import torch.distributed as dist
from strict_operators import StrictCudnn, StrictEfficient
from torch.utils._pytree import tree_leaves, tree_map_only

from simulator.device import add_note, card

_libraries = {}  # torch forgets a library's operators when the library is collected.


def _register(full_name, function, key="PrivateUse1"):
    namespace, name = full_name.split("::")
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    _libraries[namespace].impl(name, function, key)


def _host_aliases(name, values, writes=False):
    """Check that all tensors among `values` are on this process's device, and return `values` with their aliases."""
    own_device = torch.device("sim", torch.accelerator.current_device_index())

    def alias(tensor):
        if tensor.device != own_device:
            add_note("fault", f"{name} got a tensor on {tensor.device}")
            raise RuntimeError(f"{name} got a tensor on {tensor.device}")
        return torch.ops.sim.host_alias(tensor, writes, name)

    return tree_map_only(torch.Tensor, alias, values)


def _as_one_launch(name, function, host_arguments=()):
    """Return an operator that `function` computes on the host. `host_arguments` numbers those that may lie there."""

    def run(*arguments, **named):
        torch.ops.sim.launch(name)
        aliases = [
            value if number in host_arguments else _host_aliases(name, value) for number, value in enumerate(arguments)
        ]
        results = function(*aliases, **named)
        return tree_map_only(torch.Tensor, lambda result: torch.ops.sim.result_on_device(result, name), results)

    return run


def _register_attention():
    """The CPU gets these operators too, so that a run there can take the same kernels and give the same bits."""
    cudnn = StrictCudnn()
    efficient = StrictEfficient()
    functions = {
        "_flash_attention_forward": cudnn._flash_attention_forward,
        "_flash_attention_backward": cudnn._flash_attention_backward,
        "_scaled_dot_product_cudnn_attention": cudnn._scaled_dot_product_cudnn_attention,
        "_scaled_dot_product_cudnn_attention_backward": cudnn._scaled_dot_product_cudnn_attention_backward,
        "_efficient_attention_forward": efficient._efficient_attention_forward,
        "_efficient_attention_backward": efficient._efficient_attention_backward,
    }
    dropout_state = {"_efficient_attention_backward": (12, 13)}  # CUDA takes this seed and offset on the host.
    for name, function in functions.items():
        _register(f"aten::{name}", _as_one_launch(name, function, dropout_state.get(name, ())))
        _register(f"aten::{name}", function, "CPU")


def _fused_attention(query, key, value, mask=None, *rest, **named):
    """The CPU's kernel, with the demands of CUDA's fused ones. Decoding calls it, and it has no backward."""
    if not torch.backends.cuda.math_sdp_enabled():
        assert query.shape[-1] * query.itemsize % 16 == 0, "a head must be a multiple of 16 bytes"
        assert all(tensor is None or tensor.stride(-1) == 1 for tensor in (query, key, value, mask))
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, *rest, **named)


def _grouped_product_on_host(left, right, ends, *rest):
    result = torch._grouped_mm(left, right, ends, *rest)
    if card.major == 10 and result.ndim == 3:  # Blackwell's kernel has been seen to leave an empty group unwritten.
        result[ends.diff(prepend=ends.new_zeros(1)) == 0] = torch.nan
    return result


def _grouped_product(left, right, ends, *rest):
    """CUDA has one kernel only for bf16 on Hopper and Blackwell. Elsewhere, the host waits and loops over groups."""
    if card.major not in (9, 10) or left.dtype != torch.bfloat16:
        for _ in ends.tolist()[1:]:
            torch.ops.sim.launch("_grouped_mm")
    return _as_one_launch("_grouped_mm", _grouped_product_on_host)(left, right, ends, *rest)


def _collective(name, outputs):
    """Return a collective that runs in order on the current stream, as NCCL's does, but over gloo.

    Its first `outputs` arguments are written.
    """

    def run(*arguments):
        if not all(value.is_contiguous() for value in tree_leaves(arguments) if isinstance(value, torch.Tensor)):
            raise ValueError("Tensors must be contiguous")
        torch.ops.sim.launch(f"c10d::{name}")
        written = _host_aliases(name, arguments[:outputs], writes=True)
        read = _host_aliases(name, arguments[outputs:])
        result = getattr(torch.ops.c10d, name)(*written, *read)
        work = result[-1] if isinstance(result, tuple) else result
        if name not in ("send", "recv_"):  # Two ranks that both send first would wait for each other.
            dist.Work.unbox(work).wait()
        return (arguments[0], work) if isinstance(result, tuple) else work

    return run


def _register_collectives():
    dist.Backend.default_device_backend_map["sim"] = "gloo"
    dist.Backend.backend_capability["gloo"].append("sim")
    gathering = "allgather_", "_allgather_base_", "_reduce_scatter_base_", "alltoall_base_"
    for name in ("allreduce_", "broadcast_", "recv_", *gathering):
        _register(f"c10d::{name}", _collective(name, outputs=1))
    _register("c10d::send", _collective("send", outputs=0))


def _can_swap_data(first, second):
    """torch allows `first.data = second` between the CPU and CUDA, but not with any other device."""
    return {first.device.type, second.device.type} <= {"cpu", "sim"}


def register():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that some of these replace its own.
        _register_attention()
        _register_collectives()
        _register("aten::scaled_dot_product_attention", _as_one_launch("attention", _fused_attention))
        _register("aten::_grouped_mm", _grouped_product)
        _register("aten::_has_compatible_shallow_copy_type", _can_swap_data)
