"""How a model is to be laid out."""

from dataclasses import dataclass

import torch

from shardwright.config.layout import Layout
from shardwright.errors import ShardwrightError


@dataclass(frozen=True)
class Options:
    layout: Layout
    dtype: torch.dtype
    zero: int = 3
    grad_checkpoint: bool = False
    keep_attention: bool = False
    activation_offload: str | None = None
    cpu_offload: bool = False
    compile: bool = False
    offload: str | None = None
    reduce_dtype: torch.dtype | None = None  # in which gradients cross between ranks; by default their own
    saves_float32: bool = False  # float32 was asked for by name

    def __post_init__(self) -> None:
        if self.activation_offload not in (None, "cpu", "disk"):
            raise ShardwrightError(f"activation offload is {self.activation_offload!r}; use cpu or disk")
        if self.keep_attention or self.activation_offload:  # both say what a checkpoint keeps, and where
            object.__setattr__(self, "grad_checkpoint", True)
        if self.zero not in (0, 2, 3):
            raise ShardwrightError(
                f"zero is {self.zero!r}; use 3 (gather for each block), 2 (keep for the backward) or 0 (replicate)"
            )
