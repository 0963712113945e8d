"""How a model is to be laid out."""

import torch

from shardwright.config.layout import Layout
from shardwright.config.shared import ParallelOptions


class Options(ParallelOptions):
    """The user's options for laying out a model, resolved for this job's ranks and device."""

    layout: Layout
    dtype: torch.dtype
    zero: int = 3
    offload: str | None = None
    saves_float32: bool = False  # float32 was asked for by name
    keeps_quantized: bool = False  # the forward rounds the weights as a quantized checkpoint has them

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep_attention or self.activation_offload:  # both say what a checkpoint keeps, and where
            vars(self)["grad_checkpoint"] = True
