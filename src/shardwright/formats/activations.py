"""Rounds a layer's input, or an attention's keys and values, as a server of a quantized model does."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.config.rounding import TENSOR_GROUP, Rounding
from shardwright.formats.numbers import Scaling, format_of, global_scale


def suffixes(rounding: Rounding) -> tuple[str, ...]:
    """Names the tensors that a checkpoint holds for this rounding, as they follow `input_`, `k_` or `v_`."""
    if rounding.dynamic:
        return ("global_scale",) if rounding.strategy == TENSOR_GROUP else ()
    return ("scale",) if rounding.symmetric else ("scale", "zero_point")


@dataclass(frozen=True)
class Rounder:
    """Fake-quantizes activations, with static scales or each token's own, and with the straight-through gradient."""

    rounding: Rounding
    tensors: Mapping[str, Tensor]  # by suffix

    @classmethod
    def calibrated(cls, rounding: Rounding, least: Tensor, greatest: Tensor, dtype: torch.dtype) -> "Rounder":
        """Returns a rounder whose stored scales cover the range that calibration has seen."""
        scale, zero = format_of(rounding).fit(least.view(1), greatest.view(1), Scaling(rounding, dtype))
        found = {"scale": scale.to(dtype), "zero_point": zero.to(torch.int8)}
        found["global_scale"] = global_scale(torch.maximum(greatest, -least))
        return cls(rounding, {suffix: found[suffix] for suffix in suffixes(rounding)})

    def __call__(self, x: Tensor, ends: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """`ends` are each group's least and greatest values, if `x` has only a part of them."""
        rounding, format = self.rounding, format_of(self.rounding)
        groups = x.float().unflatten(-1, (-1, rounding.size or x.shape[-1]))
        if rounding.dynamic:
            values = groups.detach()
            least, greatest = ends or (values.amin(-1, True), values.amax(-1, True))
            scaling = Scaling(rounding, torch.float32, self.tensors.get("global_scale"))
            scale, zero = format.fit(least.clamp(max=0), greatest.clamp(min=0), scaling)
        else:
            scale = self.tensors["scale"].float()
            zero = self.tensors.get("zero_point", scale).float()
        return format.fake_quantize(groups, scale, zero).flatten(-2).to(x.dtype)
