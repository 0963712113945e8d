"""Rounds a layer's input, or an attention's keys and values, as a server of a quantized model does."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.formats.numbers import Scaling, format_of, global_scale
from shardwright.formats.rounding import TENSOR_GROUP, Rounding


def suffixes(rounding: Rounding) -> tuple[str, ...]:
    """Of the tensors that a checkpoint has for it, after `input_`, `k_` or `v_`."""
    if rounding.dynamic:
        return ("global_scale",) if rounding.strategy == TENSOR_GROUP else ()
    return ("scale",) if rounding.symmetric else ("scale", "zero_point")


@dataclass(frozen=True)
class Rounder:
    rounding: Rounding
    tensors: Mapping[str, Tensor]  # by suffix

    @classmethod
    def calibrated(cls, rounding: Rounding, least: Tensor, greatest: Tensor, dtype: torch.dtype) -> "Rounder":
        scale, zero = Scaling(rounding, dtype).covering(least.view(1), greatest.view(1))
        found = {"scale": scale.to(dtype), "zero_point": zero.to(torch.int8)}
        found["global_scale"] = global_scale(torch.maximum(greatest, -least))
        return cls(rounding, {suffix: found[suffix] for suffix in suffixes(rounding)})

    def __call__(self, x: Tensor) -> Tensor:
        rounding, format = self.rounding, format_of(self.rounding)
        groups = x.float().unflatten(-1, (-1, rounding.size or x.shape[-1]))
        if rounding.dynamic:
            least, greatest = groups.amin(-1, True).clamp_(max=0), groups.amax(-1, True).clamp_(min=0)
            scale, zero = Scaling(rounding, torch.float32, self.tensors.get("global_scale")).covering(least, greatest)
        else:
            scale = self.tensors["scale"].float()
            zero = self.tensors.get("zero_point", scale).float()
        return format.round_(groups / scale, format.bounds(zero)).mul_(scale).flatten(-2).to(x.dtype)
