"""Which device a rank uses, and what it is good at."""

import os
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import torch

from shardwright.config import shared
from shardwright.errors import ShardwrightError
from shardwright.runtime import accelerators, private
from shardwright.runtime.environment import SHARE_DEVICES

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in shared.DTYPES}

# Dense bfloat16 TFLOP/s from the makers' data sheets. The first name that matches counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "MI300X": 1307,
}


meta_stands_for: ContextVar[str] = ContextVar("meta_stands_for", default="meta")


def kind(device: torch.device) -> str:
    """Returns the device type that decides kernels and tile sizes. In a dry run, it is the one that meta stands for."""
    return meta_stands_for.get() if device.type == "meta" else device.type


def is_accelerator(device: torch.device) -> bool:
    """Whether the device is neither the CPU nor meta."""
    return device.type not in ("cpu", "meta")


def device_type(asked: str | None) -> str:
    """Resolves `--device` to a device type that this host has."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    found = accelerator.type if accelerator is not None and accelerator.type in accelerators.KNOWN else "cpu"
    if asked in (None, "auto"):
        return found
    if asked not in (found, "cpu"):
        choices = " or ".join(dict.fromkeys([found, "cpu"]))
        raise ShardwrightError(f"device {asked!r} is not available here; use {choices}")
    return asked


def default_ranks(asked: str | None) -> int:
    """Returns the default rank count: one for each accelerator, or one."""
    return 1 if device_type(asked) == "cpu" else torch.accelerator.device_count()


def shortage(found: str, local_ranks: int) -> str | None:
    """Says why this host's ranks cannot each have a device, going by those that this rank sees, or returns None."""
    if found == "cpu" or local_ranks <= (count := torch.accelerator.device_count()) or are_shared():
        return None
    return (
        f"{local_ranks} ranks need {local_ranks} {found} devices, and this host has {count}; "
        f"use at most {count} ranks, or the device cpu"
    )


def are_shared() -> bool:
    """Whether the user lets several ranks use one accelerator."""
    return os.environ.get(SHARE_DEVICES) == "1"


def claim(found: str, local_rank: int, local_ranks: int) -> torch.device:
    """Makes this rank's device the current one, and returns it."""
    if found == "cpu":
        return torch.device("cpu")
    count = torch.accelerator.device_count()
    if local_ranks > count and are_shared():
        # NCCL refuses two ranks on one GPU of one host. Ranks that pass for separate hosts talk over sockets.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{local_rank}"
        os.environ.setdefault("NCCL_NET", "Socket")
    if accelerators.of(found).cuda_like:
        _use_expandable_segments()
    torch.accelerator.set_device_index(local_rank % count)
    return torch.device(found, local_rank % count)


def _use_expandable_segments() -> None:
    """Packed batches change size at every step, which fragments fixed segments. The user's own setting wins."""
    theirs = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or ""
    if "expandable_segments" not in theirs and "backend" not in theirs:
        private.set_allocator(",".join(filter(None, [theirs, "expandable_segments:True"])))


@contextmanager
def without_tf32() -> Iterator[None]:
    """Makes float32 products exact for a while, whatever the program or TORCH_ALLOW_TF32_CUBLAS_OVERRIDE has set.

    torch has an older and a newer setting for that, and raises in whoever reads the older while the two disagree.
    """
    backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, older = [backend.fp32_precision for backend in backends], "highest"
    with suppress(RuntimeError):
        older = torch.get_float32_matmul_precision()

    def apply(older: str, newer: list[str]) -> None:
        torch.set_float32_matmul_precision(older)
        for backend, precision in zip(backends, newer, strict=True):
            backend.fp32_precision = precision

    apply("highest", ["ieee"] * len(backends))
    try:
        yield
    finally:
        apply(older, before)


def identity(device: torch.device) -> str:
    """Returns a name for the physical device. An index would depend on which devices a process is shown."""
    if not is_accelerator(device):
        return f"{socket.gethostname()} {os.getpid()}"
    properties = torch.get_device_module(device).get_device_properties(device)
    return f"{socket.gethostname()} {getattr(properties, 'uuid', device)}"


def thread(device: torch.device, name: str) -> ThreadPoolExecutor:
    """Returns an executor of one thread, bound to `device`.

    A new thread starts on device 0, and would open a context there at its first call.
    """
    if not is_accelerator(device):
        return ThreadPoolExecutor(1, name)
    return ThreadPoolExecutor(1, name, torch.accelerator.set_device_index, (device.index,))


def synchronize(device: torch.device) -> None:
    """Waits until the device has finished its work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def fast_dtype(device: torch.device) -> torch.dtype:
    """Returns bfloat16 where the hardware multiplies it natively, else float32."""
    if accelerators.of(device.type).cuda_like:
        native = torch.get_device_module(device).is_bf16_supported(including_emulation=False)
    elif device.type == "cpu":
        features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
        native = bool(features.get("amx_bf16") or features.get("avx512_bf16"))
    else:
        native = True
    return torch.bfloat16 if native else torch.float32


def parse_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    """Parses a dtype's name. Returns None for None and "auto"."""
    return None if (name := shared.dtype_name(dtype)) is None else DTYPES[name]


def dtype_name(dtype: torch.dtype) -> str:
    """Returns a dtype's name, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def device_name(device: torch.device) -> str:
    """Returns the device's product name, or "cpu"."""
    return "cpu" if device.type == "cpu" else str(torch.get_device_module(device).get_device_name(device))


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """Returns the device's peak FLOP/s for computing MFU, or None if that is not known."""
    if dtype != torch.bfloat16:
        return None
    name = device_name(device)
    return next((tflops * 1e12 for known, tflops in PEAK_TFLOPS.items() if known in name), None)
