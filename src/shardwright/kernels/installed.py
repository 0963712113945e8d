"""Which packages with fast GPU kernels are installed, and what a missing one costs."""

from functools import cache
from importlib.util import find_spec

import torch

from shardwright.runtime import accelerators, devices

EXTRA = "Our extra [gpu] installs it."
# torch's name for each later FlashAttention, its module, and the generations of GPU that it runs on.
FLASH_ATTENTIONS = {"FA3": ("flash_attn_interface", (9,)), "FA4": ("flash_attn.cute", (9, 10))}
FA4_TORCH = "2.14"  # earlier releases expect two results of FlashAttention 4, which gives more


@cache
def has(module: str) -> bool:
    """Returns whether a module is installed."""
    try:
        return find_spec(module) is not None
    except ImportError:  # from the package that holds it
        return False


def generation(device: torch.device) -> int:
    """Returns a GPU's major compute capability, such as 9 for an H100; or 0 for a device that is not like CUDA's."""
    if not (devices.is_accelerator(device) and accelerators.of(device.type).cuda_like):
        return 0
    return int(torch.get_device_module(device).get_device_capability(device)[0])


def flash_attentions(device: torch.device) -> list[str]:
    """Returns those of `FLASH_ATTENTIONS` that are installed and made for this GPU, the fastest first."""
    found = [name for name, (module, gpus) in FLASH_ATTENTIONS.items() if generation(device) in gpus and has(module)]
    return [name for name in found if name != "FA4" or torch.__version__ >= FA4_TORCH]


def missing(device: torch.device) -> list[str]:
    """Returns a sentence on each package that would make this device faster, and is not installed."""
    if not generation(device):
        return []
    lines = {
        "triton": f"Triton is missing, so norms, activations and the loss move about twice the bytes. {EXTRA}",
        "fla": f"fla-core is missing, so models such as Qwen3.5 loop over every 64 tokens. {EXTRA}",
        "mamba_ssm": "mamba-ssm is missing, so Mamba layers run in plain PyTorch. Other models do not need it.",
    }
    found = [line for module, line in lines.items() if not has(module)]
    if generation(device) in FLASH_ATTENTIONS["FA4"][1] and not flash_attentions(device):
        need = "" if torch.__version__ >= FA4_TORCH else f" It needs torch {FA4_TORCH} or later."
        found.append(f"FlashAttention 4 is missing, so attention may take up to twice as long. {EXTRA}{need}")
    return found
