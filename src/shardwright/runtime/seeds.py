"""Random streams that depend on a seed and a purpose, and leave the user's own stream as it was."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def draw() -> int:
    """Draws a seed from torch's global stream, so that `torch.manual_seed` repeats a run."""
    return int(torch.randint(1 << 62, (), device="cpu"))


def derive(*parts: object) -> int:
    """Hashes a seed and its purposes into a new seed."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seeds the CPU's and the device's random streams, and restores them afterwards. None leaves them alone."""
    if seed is None:
        yield
        return
    accelerators = [] if device.type in ("cpu", "meta") else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cpu"):
        torch.default_generator.manual_seed(seed)
        if accelerators:
            torch.get_device_module(device).manual_seed(seed)
        yield
