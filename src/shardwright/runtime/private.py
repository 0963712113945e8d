"""Every private torch name that we rely on. tests/runtime/test_private.py pins each."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim._muon import DEFAULT_A, DEFAULT_B, DEFAULT_C, DEFAULT_NS_STEPS, EPS
from torch.utils import _python_dispatch, _pytree

aten = torch.ops.aten

cpu_attention = aten._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
flash_attention = aten._flash_attention_forward
flash_attention_backward = aten._flash_attention_backward
efficient_attention = aten._efficient_attention_forward
efficient_attention_backward = aten._efficient_attention_backward
cudnn_attention = aten._scaled_dot_product_cudnn_attention
cudnn_attention_backward = aten._scaled_dot_product_cudnn_attention_backward


DispatchMode = _python_dispatch.TorchDispatchMode
outside_graphs = torch._disable_dynamo  # `torch.compiler.disable`, but it does not import the compiler


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes `F.linear` with oneDNN."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


NEWTON_SCHULZ = DEFAULT_A, DEFAULT_B, DEFAULT_C, DEFAULT_NS_STEPS, EPS  # the defaults of `torch.optim.Muon`


def set_allocator(settings: str) -> None:
    """Configures the accelerator's allocator as PYTORCH_ALLOC_CONF does, which torch may already have read."""
    torch._C._accelerator_setAllocatorSettings(settings)


def default_store() -> dist.Store:
    """Returns the default process group's store."""
    return dist.distributed_c10d._get_default_store()


@cache
def gather_without_coalescing() -> torch.library.Library:
    """Makes DTensor's all-gather of CPU tensors a plain one, since torch's coalesced one can corrupt the heap.

    A gloo group's two threads store the name of their last collective in one string, with no lock. A name of over 15
    letters is on the heap, and may then be freed twice. Of those that we reach, only ALLGATHER_COALESCED is that long.
    """

    def all_gather(x: Tensor, size: int, group: Any) -> Tensor:
        group = group if isinstance(group, dist.ProcessGroup) else dist.distributed_c10d._resolve_process_group(group)
        joined = x.new_empty(size * math.prod(x.shape[:1]), *x.shape[1:])
        dist.all_gather(list(joined.view(size, *x.shape)), x.contiguous(), group)
        return joined

    kernels = torch.library.Library("_c10d_functional", "IMPL")  # the kernel lasts as long as this object
    kernels.impl("all_gather_into_tensor", all_gather, "CPU")
    return kernels


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """Returns the dict of a module's own parameters. Unlike `setattr`, it takes a tensor that is not a leaf."""
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    """Returns the dict of a module's own buffers."""
    return module._buffers


leaves = _pytree.tree_leaves


def map_tensors(change: Callable[[Tensor], Any], nested: Any) -> Any:
    """Applies `change` to each tensor of a pytree."""
    return _pytree.tree_map_only(Tensor, change, nested)


def is_view(tensor: Tensor) -> bool:
    """Whether the tensor is a view of another."""
    return tensor._is_view()


def are_one_view(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are the same memory in the same order. Unlike `is_set_to`, it works on meta."""
    places = [(x.untyped_storage()._cdata, x.storage_offset(), x.shape, x.stride()) for x in (a, b)]
    return places[0] == places[1]


def write_count(tensor: Tensor) -> int:
    """Returns the tensor's version counter, which each in-place write raises."""
    return tensor._version


def current_saved_tensors_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]:
    """Returns the innermost pack and unpack hooks of `saved_tensors_hooks`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def has_hooks(module: nn.Module) -> bool:
    """Whether the module has forward or backward hooks."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Returns the hooks that run before and after the module's forward."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def local(tensor: Tensor) -> Tensor:
    """Returns a DTensor's local shard, or a plain tensor itself, outside autograd. `to_local` costs ten times more."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def distributed_like(local: Tensor, like: Any) -> Tensor:
    """Wraps a local shard in a DTensor that is placed as `like` is.

    Unlike `from_local`, it leaves a shard in host memory where it is.
    """
    return type(like)(local, like._spec, requires_grad=False)


def offset_in_checkpoint(tensor: Tensor) -> int | None:
    """Returns where the storage of a tensor that `torch.load` put on meta begins in its zip file."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


def scale_all(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiplies tensors in place, in a few kernels rather than one each."""
    if tensors:
        torch._foreach_mul_(tensors, factor)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source into its target.

    On CUDA it is one kernel, casts included, if all are contiguous and each side has one type.
    """
    torch._foreach_copy_(targets, sources)


def chunk_cat(tensors: list[Tensor], out: Tensor) -> None:
    """Packs tensors for a reduce-scatter.

    Row i of `out` joins chunk i of each tensor's first dim, which is padded with zeros. One kernel, as in FSDP2.
    """
    torch._chunk_cat(tensors, 0, len(out), out=out)


def compiling_up_to(variants: int) -> AbstractContextManager[None]:
    """Sets how many times `torch.compile` may recompile a function."""
    return torch._dynamo.config.patch(recompile_limit=variants, accumulated_recompile_limit=variants)


def compiled_for_any_length(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function with dynamic shapes.

    Sizes that happen to be equal at the first call, such as a length and a width, are not taken for one.
    """
    compiled = torch.compile(function, dynamic=True)

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.fx.experimental._config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return compiled(*args, **kwargs)

    return run


no_torch_function = torch._C._disabled_torch_function_impl


def tensor_without_storage(kind: type[Tensor], shape: torch.Size, dtype: torch.dtype) -> Any:
    """Makes a wrapper tensor of the subclass `kind`."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=torch.device("cpu"))


def aliased_arguments(operator: Any) -> tuple[list[str], set[str]]:
    """Returns the names of an operator's arguments, and of those that it writes to or returns a view of."""
    arguments = operator._schema.arguments
    return [a.name for a in arguments], {a.name for a in arguments if a.alias_info is not None}


def uncompiled(module: nn.Module) -> nn.Module:
    """Returns the module that `torch.compile` wrapped, or the module itself."""
    return getattr(module, "_orig_mod", module)


def watch_clipping(see: Callable[[list[Tensor]], None]) -> None:
    """Passes `see` the gradients of every call of torch's `clip_grad_norm_`, however that was imported."""
    clipping: Any = torch.nn.utils.clip_grad
    real = clipping._get_total_norm

    def total_norm(grads: list[Tensor], *args: Any, **kwargs: Any) -> Tensor:
        see(grads)
        return real(grads, *args, **kwargs)

    clipping._get_total_norm = total_norm


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether the module has hooks that run after its forward."""
    return bool(module._forward_hooks)
