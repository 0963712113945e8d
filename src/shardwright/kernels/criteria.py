"""Cross-entropy and KL divergence of a chunk of logits, with their gradients, over a vocabulary that ranks may split.

Logits are (T, V'), this rank's part of the vocabulary as the head gives it, and are overwritten. Each rank measures a
few statistics of its part, and one all-gather makes them those of the whole. The fused and the plain form exchange the
same ones, so ranks need not agree on which they use.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from shardwright.kernels import fused
from shardwright.kernels.attention.tiled import wide
from shardwright.runtime.comm import collectives
from shardwright.runtime.comm.collectives import ALONE, Group

Compared = tuple[Tensor, Tensor | None]
ABSENT = -1e4  # the logit of a token that only the other model has
COLUMNS = 4096  # logits that a fused kernel takes at once


@dataclass(frozen=True)
class LogitTransform:
    """What the model does to its logits after the head: x * scale, or cap * tanh(x * scale / cap)."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self.cap is not None:
            return torch.tanh(x * (self.scale / self.cap)) * self.cap
        return x if self.scale == 1 else x * self.scale

    def at(self, temperature: float) -> "LogitTransform":
        """Returns it followed by a division by the temperature."""
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)

    def widened(self, x: Tensor) -> Tensor:
        """Applies it in float32, or in the logits' type if that is wider."""
        return self(x.to(wide(x.dtype)))

    def slope(self, transformed: Tensor) -> Tensor | None:
        """Returns the soft cap's slope at these results, or None if there is no cap."""
        return None if self.cap is None else 1 - (transformed / self.cap).square_()


IDENTITY = LogitTransform()


class Criterion(Protocol):
    """What a chunk of logits is scored against."""

    @property
    def buffers(self) -> int:
        """How many times as much memory a token needs as it would for a label."""

    def compare(self, logits: Tensor, transform: LogitTransform, part: slice, with_errors: bool) -> Compared:
        """Returns the scores of the tokens `part`, and on request their errors, in the logits' type.

        Those are the gradient of the scores' negative by `transform.scale * logits`.
        """


@dataclass(frozen=True)
class Labels:
    """Scores each token by its label's log-probability."""

    targets: Tensor
    group: Group  # splits the vocabulary
    own: range
    buffers = 1

    def compare(self, logits: Tensor, transform: LogitTransform, part: slice, with_errors: bool) -> Compared:
        function = CROSS_ENTROPY.choose(logits, logits.shape[1], transform)
        return function(logits, transform, self.targets[part] - self.own.start, self.group, with_errors)


@dataclass(frozen=True)
class Distribution:
    """Scores each token by -KL(teacher || model), over the whole vocabulary."""

    teacher: Callable[[slice], Tensor]  # its head's output
    transform: LogitTransform  # the teacher's
    group: Group
    buffers = 3

    def compare(self, logits: Tensor, transform: LogitTransform, part: slice, with_errors: bool) -> Compared:
        function = KL_DIVERGENCE.choose(logits, logits.shape[1], transform, self.transform)
        divergences, errors = function(logits, transform, self.teacher(part), self.transform, self.group, with_errors)
        return -divergences, errors


@dataclass(frozen=True)
class Reversed:
    """Scores each token by -KL(model || teacher), over the first `common` of this rank's columns."""

    given: Distribution
    common: int
    buffers = 4

    def compare(self, logits: Tensor, transform: LogitTransform, part: slice, with_errors: bool) -> Compared:
        q, group = transform.widened(logits), self.given.group
        slope = transform.slope(q) if with_errors else None
        q[:, self.common :] = ABSENT
        p = self.given.transform.widened(self.given.teacher(part)).to(q.dtype)
        for x in (q, p):
            sums = collectives.all_gather(x.sub_(_largest(x, group)).logsumexp(1, keepdim=True), group)
            x.sub_(sums.logsumexp(0))
        gaps = p.neg_().add_(q)
        divergences = collectives.all_gather(torch.linalg.vecdot(q.exp_(), gaps), group).sum(0)
        errors = _errors(q.mul_(gaps.sub_(divergences[:, None])), slope, logits) if with_errors else None
        return -divergences, errors


def _largest(x: Tensor, group: Group) -> Tensor:
    return collectives.all_gather(x.amax(1, keepdim=True), group).amax(0)


def kl_divergence(p: Tensor, q: Tensor, group: Group = ALONE) -> Tensor:
    """Returns each token's KL(softmax(p) || softmax(q)). Both are logits, and `group` splits the vocabulary."""
    return -Distribution(lambda _: p, IDENTITY, group).compare(q, IDENTITY, slice(None), False)[0]


def _errors(grad: Tensor, slope: Tensor | None, logits: Tensor) -> Tensor:
    grad = grad if slope is None else grad.mul_(slope)
    return grad if grad.dtype == logits.dtype else logits.copy_(grad)


def _whole_labels(stats: Tensor, group: Group) -> Tensor:
    """(3, T): the largest logit, the log-sum-exp less that, and the label's logit.

    The first two are kept apart: GPT-2's logits are in the hundreds, and their sum would lose digits.
    """
    if group.size == 1:
        return stats
    peaks, excesses, picks = collectives.all_gather(stats, group).unbind(1)
    peak = peaks.amax(0)
    return torch.stack([peak, (peaks - peak + excesses).logsumexp(0), picks.sum(0)])


def _cross_entropy(logits: Tensor, transform: LogitTransform, labels: Tensor, group: Group, derive: bool) -> Compared:
    x, labels = transform.widened(logits), labels[:, None]
    slope = transform.slope(x) if derive else None
    columns, held = labels.clamp(0, x.shape[1] - 1), (labels >= 0) & (labels < x.shape[1])
    own_picked, own_peak = x.gather(1, columns) * held, x.amax(1, keepdim=True)
    # One fused pass over the logits gives the probabilities, and the largest of them gives the log-sum-exp.
    chances = torch.softmax(x, 1, out=x)
    if chances.is_cpu:  # its softmax adds up in a row, and loses two digits over a real vocabulary
        chances /= chances.sum(1, keepdim=True)
    own_excess = -chances.amax(1, keepdim=True).log()
    peak, excess, picked = _whole_labels(torch.stack([own_peak, own_excess, own_picked]), group)
    if derive and group.size > 1:
        chances.mul_((own_peak - peak + own_excess - excess).exp())
    errors = _errors(chances.scatter_add_(1, columns, -held.to(x.dtype)), slope, logits) if derive else None
    return (picked - peak - excess)[:, 0], errors


def _whole_kl(stats: Tensor, group: Group) -> Tensor:
    """(5, T): the largest of q and of p, and with those subtracted, the sums of exp(q), exp(p) and exp(p) (p - q)."""
    if group.size == 1:
        return stats
    peaks, masses, gaps = collectives.all_gather(stats, group).split([2, 2, 1], 1)
    drops = peaks - (peak := peaks.amax(0))
    gaps = (gaps + masses[:, 1:] * drops.diff(dim=1)) * drops[:, 1:].exp()
    return torch.cat([peak, (masses * drops.exp()).sum(0), gaps.sum(0)])


def _kl_of(stats: Tensor) -> Tensor:
    q_mass, p_mass, gap = stats[2:].flatten(1)
    return gap / p_mass - (p_mass / q_mass).log()


def _kl(
    logits: Tensor, transform: LogitTransform, teacher: Tensor, theirs: LogitTransform, group: Group, derive: bool
) -> Compared:
    q = transform.widened(logits)
    p, slope = theirs.widened(teacher).to(q.dtype), transform.slope(q) if derive else None
    peaks = [x.amax(1, keepdim=True) for x in (q, p)]
    gaps = p.sub_(peaks[1]) - q.sub_(peaks[0])
    own = torch.stack([*peaks, *(x.sum(1, keepdim=True) for x in (q.exp_(), p.exp_(), gaps.mul_(p)))])
    whole = _whole_kl(own, group)
    if not derive:
        return _kl_of(whole), None
    q_share, p_share = (own[:2] - whole[:2]).exp() / whole[2:4]
    return _kl_of(whole), _errors(q.mul_(q_share).addcmul_(p, p_share, value=-1), slope, logits)


def _in_passes(
    kernel: str, logits: Tensor, other: Tensor, stats: Tensor, whole: Any, group: Group, derive: bool, **constants: Any
) -> Tensor:
    """Measures, and if asked writes the gradient: in the same launch, unless ranks must first exchange statistics."""
    strides, width = [x.stride(0) for x in (logits, other) if x.ndim == 2], logits.shape[1]
    columns = min(COLUMNS, max(fused.WARP_VALUES, fused.power_of_two(width)))
    constants |= {"V": width, "COLUMNS": columns, "num_warps": columns // fused.WARP_VALUES}

    def run(stats: Tensor, **passes: bool) -> None:
        fused.launch(f"criteria.{kernel}", (len(logits),), logits, other, stats, *strides, **constants, **passes)

    run(stats, MEASURE=True, DERIVE=derive and group.size == 1)
    stats = whole(stats, group)
    if derive and group.size > 1:
        run(stats, MEASURE=False, DERIVE=True)
    return stats


def _fused_cross_entropy(
    logits: Tensor, transform: LogitTransform, labels: Tensor, group: Group, derive: bool
) -> Compared:
    logits, stats = logits.contiguous(), logits.new_empty(3, len(logits), dtype=torch.float32)
    arguments = logits, labels.contiguous(), stats, _whole_labels, group, derive
    peak, excess, picked = _in_passes("cross_entropy", *arguments, SCALE=transform.scale, CAP=transform.cap)
    return picked - peak - excess, logits if derive else None


def _fused_kl(
    logits: Tensor, transform: LogitTransform, teacher: Tensor, theirs: LogitTransform, group: Group, derive: bool
) -> Compared:
    logits, stats = logits.contiguous(), logits.new_empty(5, len(logits), dtype=torch.float32)
    transforms = {"SCALE": transform.scale, "CAP": transform.cap}
    transforms |= {"TEACHER_SCALE": theirs.scale, "TEACHER_CAP": theirs.cap}
    stats = _in_passes("kl_divergence", logits, teacher.contiguous(), stats, _whole_kl, group, derive, **transforms)
    return _kl_of(stats), logits if derive else None


def _labelled_sample(noise: fused.Noise, width: int, transform: LogitTransform) -> tuple[Any, ...]:
    logits = 4 * noise(5, width)
    return logits, transform, torch.arange(-1, 4, device=logits.device) * (width - 1) // 3, ALONE, True


def _taught_sample(noise: fused.Noise, width: int, ours: LogitTransform, theirs: LogitTransform) -> tuple[Any, ...]:
    return 4 * noise(5, width), ours, 4 * noise(5, width), theirs, ALONE, True


CROSS_ENTROPY = fused.Fused("cross-entropy", _fused_cross_entropy, _cross_entropy, _labelled_sample)
KL_DIVERGENCE = fused.Fused("KL divergence", _fused_kl, _kl, _taught_sample)
