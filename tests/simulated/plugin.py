"""What torch calls at the end of its import."""

import os

import torch

from tests.simulated import NAME

# CUDA has one kernel for each of these, where other devices get a loop or an `overrideable` stub.
FUSED_ON_CUDA = ("_foreach_", "_chunk_cat", "split_with_sizes_copy.out", "convolution", "_grouped_mm")
_libraries = []


def _operators():
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    return [
        name
        for name in names
        if (has(name, "CPU") or name.removeprefix("aten::").startswith(FUSED_ON_CUDA))
        and not has(name, "PrivateUse1")
        and not has(name, "CompositeImplicitAutograd")
        and name.removeprefix("aten::") not in KERNELS
    ]


def _dropout(x, p, train):
    """The CPU's would draw from the host's random stream."""
    kept = torch.empty_like(x).bernoulli_(1 - p)
    return x * kept / (1 - p), kept.bool()


def _histogram(x, bins=100, min=0, max=0):
    """CUDA's takes integers too, which is how transformers counts each expert's tokens."""
    return torch.histc(x.float(), bins, min, max, out=x.new_empty(0, dtype=torch.float32)).to(x.dtype)


def _wide_product(a, b, out_dtype):
    """CUDA alone multiplies half-precision matrices into float32."""
    return a.to(out_dtype) @ b.to(out_dtype)


def _wide_sum(total, a, b, out_dtype, *, out):
    return torch.add(total, _wide_product(a, b, out_dtype), out=out)


KERNELS = {"native_dropout": _dropout, "histc": _histogram, "mm.dtype": _wide_product, "addmm.dtype_out": _wide_sum}


def load():
    if "SIMULATED_LIBRARY" not in os.environ:
        return
    torch.ops.load_library(os.environ["SIMULATED_LIBRARY"])
    torch.utils.rename_privateuse1_backend(NAME)

    from shardwright.runtime import accelerators
    from tests.simulated import attention, interpreter, module, nccl, norm

    torch._register_device_module(NAME, module)
    torch.ops.simulated.start(
        module.device_count(), int(os.environ["SIMULATED_MEMORY"]), module.generator, _operators()
    )
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for name, kernel in (attention.OPERATORS | norm.OPERATORS | KERNELS).items():
        library.impl(name, kernel, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # so `module.to(device)` keeps ties, as it does for CUDA
        library.impl("_has_compatible_shallow_copy_type", lambda a, b: not (a.is_meta or b.is_meta), key)
    library.impl("_copy_from", torch.library.fallthrough_kernel, "Conjugate")  # whose fallback would copy, for ever
    # torch 2.16 takes only a backend written in C++ for its flight recorder, and as the parent of a new group.
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    torch._C._distributed_c10d._DistributedBackendOptions.split_from = property(lambda _: None, lambda *_: None)
    torch.distributed.Backend.register_backend(nccl.NAME, nccl.ProcessGroup, extended_api=True, devices=[NAME])
    triton = interpreter.launch if os.environ.get("TRITON_INTERPRET") == "1" else None
    accelerators.register(NAME, accelerators.Accelerator(True, lambda: attention.flex, triton))
