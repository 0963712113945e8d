"""Draws tokens from logits, on the device, with random numbers that depend only on a sample's seed and its step.

It is the Gumbel-max trick at two levels: first a group of tokens by its mass, then a token of that group. Rounding in
the logits then changes a draw only at a near tie. With one number against the cumulative distribution, it would move
every border in the tail. And a row needs V / 256 + 256 random numbers in place of V.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

GROUP = 256
# SplitMix64 (Steele et al., 2014), with its constants as signed numbers.
GOLDEN, ROUNDS = (
    0x9E3779B97F4A7C15 - (1 << 64),
    ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64))),
)


def _shifted(x: Tensor, bits: int) -> Tensor:
    return (x >> bits).bitwise_and_((1 << 64 - bits) - 1)


def exponentials(seeds: Tensor, steps: Tensor, count: int) -> Tensor:
    """Returns standard exponential numbers (B, count) in float64, which are the same on every device."""
    x = ((steps * count + 1)[:, None] + torch.arange(count, device=seeds.device)).mul_(GOLDEN).add_(seeds[:, None])
    for bits, factor in ROUNDS:
        x = x.bitwise_xor_(_shifted(x, bits)).mul_(factor)
    return _shifted(x.bitwise_xor_(_shifted(x, 31)), 12).double().add_(0.5).mul_(2.0**-52).log_().neg_()


@dataclass(frozen=True)
class Distribution:
    """What tokens are drawn from. The cuts apply in transformers' order: top-k, top-p, min-p. Ties at a cut stay."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    vocabulary: int | None = None  # only so many of the first tokens exist
    # transformers' warpers, where a generation config has a rarer cut. None of them reads the tokens so far.
    warper: Callable[[None, Tensor], Tensor] | None = None

    def penalized(self, logits: Tensor, seen: Tensor) -> Tensor:
        """Applies the repetition penalty to the tokens that are true in `seen` (B, V)."""
        factor = self.repetition_penalty
        return torch.where(seen, torch.where(logits < 0, logits * factor, logits / factor), logits)

    def draw(self, logits: Tensor, seeds: Tensor, steps: Tensor) -> Tensor:
        """Returns a token and its log-probability (B, 2) for each row of logits (B, V) in float32 or wider."""
        logits = logits[:, : self.vocabulary].contiguous()
        logits = logits if self.temperature in (0, 1) else logits / self.temperature
        chances = logits.softmax(-1)
        if self.temperature:
            weights = self._cut(chances) if self.warper is None else self.warper(None, logits).softmax(-1)
            groups = _grouped(weights, 0)
            outer, inner = exponentials(seeds, steps, groups.shape[1] + GROUP).split([groups.shape[1], GROUP], 1)
            group = (groups.sum(-1) / outer).argmax(-1, keepdim=True)
            token = group * GROUP + (_members(groups, group) / inner).argmax(-1, keepdim=True)
        else:  # torch's argmax is several times slower than its amax
            group = (groups := _grouped(logits, -torch.inf)).amax(-1).argmax(-1, keepdim=True)
            token = group * GROUP + _members(groups, group).argmax(-1, keepdim=True)
        token = token.clamp_(max=logits.shape[1] - 1)  # NaN may have chosen the padding
        return torch.cat([token.to(chances.dtype), chances.gather(1, token).log_()], 1)

    def _cut(self, chances: Tensor) -> Tensor:
        """Each cut is a least probability."""
        floors, rising = [], None
        if 0 < self.top_k < chances.shape[1]:
            floors.append((rising := chances.topk(self.top_k).values.flip(-1))[:, :1])
        if self.top_p < 1:
            sums = (rising := _sorted(chances) if rising is None else rising).cumsum(-1)
            dropped = torch.searchsorted(sums, sums[:, -1:] * (1 - self.top_p), right=True)
            floors.append(rising.gather(1, dropped.clamp_(max=rising.shape[1] - 1)))
        if self.min_p:
            floors.append(chances.amax(-1, keepdim=True) * self.min_p)
        return chances.masked_fill(chances < torch.cat(floors, 1).amax(1, keepdim=True), 0) if floors else chances


def _sorted(x: Tensor) -> Tensor:
    """NumPy's sort is vectorized, and finds no indices."""
    return torch.from_numpy(np.sort(x.numpy())) if x.is_cpu else x.sort().values


def _grouped(x: Tensor, padding: float) -> Tensor:
    return (pad(x, (0, -x.shape[1] % GROUP), value=padding) if x.shape[1] % GROUP else x).view(len(x), -1, GROUP)


def _members(groups: Tensor, group: Tensor) -> Tensor:
    return groups.gather(1, group[..., None].expand(-1, 1, GROUP))[:, 0]
