"""Compares each rank's tensors with the reference on rank 0, in multiples of the reference's rounding noise."""

import math
import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.jobs.check.reference import Truth, size
from shardwright.jobs.check.report import Comparison
from shardwright.runtime.comm import control, job
from shardwright.weights import files, pieces
from shardwright.weights.pieces import Piece


@dataclass(frozen=True)
class Distance:
    """How far a tensor is from the reference, and how much of that a constant factor explains."""

    error: float  # |ours - truth|
    size: float  # |truth|
    ratio: float  # the factor that minimizes |ours - ratio * truth|
    rest: float  # that minimum

    @classmethod
    def of(cls, ours: Tensor, truth: Tensor) -> "Distance":
        """Measures the distance of `ours` from `truth`, in Euclidean norms."""
        ours, truth = ours.detach().float(), truth.to(ours.device)
        error, whole = size(ours - truth), size(truth)
        if not math.isfinite(error):
            return cls(math.inf, whole, math.nan, math.inf)
        ratio = 1 + float(((ours - truth) * truth).sum(-1).cpu().double().sum()) / whole**2 if whole else math.nan
        return cls(error, whole, ratio, size(ours - ratio * truth))

    def factor(self, allowed: float) -> float | None:
        """Returns the constant factor by which the tensor is off, if the remaining error is within `allowed`."""
        explains = self.rest <= allowed * max(1, abs(self.ratio)) and self.rest < self.error / 4
        return self.ratio if explains else None


def multiple(error: float, noise: float) -> float:
    """Returns error / noise, with 0 / 0 taken as 0 and any other x / 0 as infinity."""
    return error / noise if noise else math.inf if error else 0.0


def compare(batch: str, ours: list[Piece], truths: Mapping[str, Truth], limit: float) -> list[Comparison]:
    """Compares each rank's shards with the reference, and returns a `Comparison` for each tensor.

    A tensor passes if its error is at most `limit` times its noise, and its replicas agree. All ranks call it, and get
    the same list. Only rank 0's `truths` are read.
    """
    known = control.from_first(
        "sw.check", lambda: {name: (t.value.shape, t.noise, size(t.value)) for name, t in truths.items()}
    )
    mine: dict[str, tuple[object, int, Distance]] = {}
    held = {piece.name: piece for piece in ours}
    for group in _groups(known):
        found = [held[name] for name in group if name in held and held[name].shape == known[name][0]]
        copies = [Piece(p.name, p.shape, p.box, torch.empty_like(p.local, dtype=torch.float32)) for p in found]
        pieces.fill_from_first(
            "sw.check", copies, {name: files.InMemory(truths[name].value) for name in group if job.rank() == 0}
        )
        for piece, truth in zip(found, copies, strict=True):
            mine[piece.name] = repr(piece.box), _digest(piece.local), Distance.of(piece.local, truth.local)
    extra = [p.name for p in ours if p.name not in mine and p.local.any()]
    every = control.gather("sw.check", (mine, extra), patient=True)
    comparisons = [
        _judge(
            batch,
            name,
            {rank: theirs[name] for rank, (theirs, _) in enumerate(every) if name in theirs},
            noise,
            whole,
            limit,
        )
        for name, (_, noise, whole) in known.items()
    ]
    for name in dict.fromkeys(name for _, names in every for name in names):
        ranks = [rank for rank, (_, names) in enumerate(every) if name in names]
        comparisons.append(
            Comparison(batch, name, math.inf, math.inf, False, ranks, note="the reference has no such tensor")
        )
    return comparisons


def _groups(known: Mapping[str, tuple[torch.Size, float, float]]) -> list[list[str]]:
    """Splits the tensors' names into groups, so that a rank holds only a small part of the reference at a time."""
    groups: list[list[str]] = [[]]
    count = 0
    for name, (shape, _, _) in known.items():
        if count > 1 << 24:
            groups, count = [*groups, []], 0
        groups[-1].append(name)
        count += shape.numel()
    return groups


def _digest(x: Tensor) -> int:
    """Hashes a shard, so that its replicas can be compared bit for bit.

    On an accelerator it is always 0, because kernels there sum in no fixed order.
    """
    return zlib.crc32(files.as_bytes(x.contiguous())) if x.is_cpu and x.numel() else 0


def _judge(
    batch: str, name: str, by_rank: dict[int, tuple[object, int, Distance]], noise: float, whole: float, limit: float
) -> Comparison:
    """Combines the errors of one tensor's shards, using the worst replica of each, into a verdict."""
    if not by_rank:
        times = multiple(whole, noise)
        return Comparison(batch, name, 1.0, times, times <= limit, list(range(job.size())), 0.0, "it is missing")
    replicas = defaultdict(list)
    for rank, (box, _, _) in by_rank.items():
        replicas[box].append(rank)
    errors = {rank: distance.error for rank, (_, _, distance) in by_rank.items()}
    error = math.hypot(*(max(errors[rank] for rank in ranks) for ranks in replicas.values()))
    found = Comparison(batch, name, multiple(error, whole), multiple(error, noise), passed=True)
    if found.multiple > limit:
        worst = max(errors, key=errors.__getitem__)
        bar = min(limit * noise, errors[worst] / 2)
        found.passed, found.ranks = False, [rank for rank in errors if errors[rank] > bar]
        found.ratio = by_rank[worst][2].factor(limit * noise)
    elif apart := [ranks for ranks in replicas.values() if len({by_rank[rank][1] for rank in ranks}) > 1]:
        found.passed, found.ranks, found.note = False, apart[0], "its replicas differ"
    return found
