"""Quantization-aware training of a quantized checkpoint, and its save in the same format.

The optimizer holds float32 weights. Each forward sees them rounded to the checkpoint's own scales, which stay as they
are, and the gradient passes straight through. A save writes the codes of that same rounding.
"""

import hashlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError, some
from shardwright.formats.numbers import FORMATS, Format
from shardwright.models.blueprint import Blueprint
from shardwright.models.checkpoint import Checkpoint
from shardwright.models.origin import Origin
from shardwright.parallel.state import ParallelState
from shardwright.runtime.comm import control
from shardwright.runtime.logs import log
from shardwright.runtime.memory import usage
from shardwright.weights import files, keys
from shardwright.weights.pieces import Piece
from shardwright.weights.quantized import matching
from shardwright.weights.quantized.readables import is_quantized
from shardwright.weights.quantized.scheme import Scheme

CALL, FLAG = "sw.load", "--keep-quantized"


def verify(blueprint: Blueprint) -> None:
    """Refuses what could not be saved in the source's format, as far as its config shows."""
    if not blueprint.scheme:
        raise ShardwrightError(
            f"{FLAG} needs a quantized model, and the config of {blueprint.name} has no quantization_config; run "
            "shardwright quantize first"
        )
    changes = {
        "has an adapter": blueprint.adapter,
        "would get new tokens": blueprint.growth,
        "would get a new head": blueprint.has_new_head,
        "would lose layers": blueprint.is_cut,
    }
    for change in (change for change, is_made in changes.items() if is_made):
        raise ShardwrightError(
            f"{FLAG} keeps the checkpoint's tensors, and this model {change}; do that before you quantize it"
        )


def adopt(origin: Origin, blueprint: Blueprint, checkpoint: Checkpoint) -> dict[str, str]:
    """Makes the origin that of a quantized save. Returns each quantized weight's number format. All ranks call it."""

    def formats() -> dict[str, str]:
        found, unfit = dict[str, Any](), []
        for name, source in origin.sources.items():
            kinds = {getattr(part, "key", None) and part.layout.encoding.name for part in _parts(source)}
            if len(kinds) > 1 or not all(kinds) or not getattr(source, "can_split", True):
                unfit.append(name)
            found[name] = kinds.pop()
        if unfit or not found:
            cause = f"we cannot write {some(unfit, 2)} back as" if unfit else "no weight is quantized in what"
            raise ShardwrightError(
                f"{cause} {blueprint.name} stores; leave out {FLAG}, or quantize the original with shardwright quantize"
            )
        return found

    plain = {id(part) for source in checkpoint.tensors.values() for part in keys.parts_of(source)}
    origin.carried = {key: x for key, x in checkpoint.stored.items() if id(x) not in plain}
    origin.scheme, origin.sources = blueprint.scheme, _quantized(checkpoint.tensors)
    return control.from_first(CALL, formats)


def exported(origin: Origin, model: Any, scheme: Scheme, trained: Collection[str]) -> Origin:
    """Returns the origin of a training checkpoint's model, which carries its source's codes and scales."""
    if not scheme:
        return origin
    found = _quantized(matching.match(model, origin.carried, scheme).tensors)
    return replace(origin, scheme=scheme, sources={name: x for name, x in found.items() if name in trained})


def _quantized(tensors: Mapping[str, files.Readable]) -> dict[str, files.Readable]:
    return {name: source for name, source in tensors.items() if is_quantized(source)}


def _parts(source: files.Readable) -> list[Any]:
    return keys.parts_of(source)


@dataclass(frozen=True)
class Lattice:
    """The values that one rank's shard of a weight can take. Scales are held once for each run of equal ones."""

    format: Format
    scales: Tensor  # (..., runs down, 1, runs across, 1)
    zeros: Tensor

    @classmethod
    def of(cls, format: Format, scales: Tensor, zeros: Tensor) -> "Lattice":
        """Takes a scale and a zero point for each value. A layout may have cut the shard anywhere."""
        steps = []
        for dim in (-2, -1):
            changes = (scales.diff(dim=dim) != 0) | (zeros.diff(dim=dim) != 0)
            borders = changes.movedim(dim, 0).flatten(1).any(1).nonzero()[:, 0] + 1
            steps.append(math.gcd(scales.shape[dim], *borders.tolist()))
        scales, zeros = (x[..., :: steps[0], None, :: steps[1], None].clone() for x in (scales, zeros))
        return cls(format, scales, zeros.new_zeros(()) if format.symmetric else zeros)

    def __call__(self, shard: Tensor) -> Tensor:
        return self.format.steps(self.tiled(shard.float()), self.scales, self.zeros).mul_(self.scales).view(shard.shape)

    def tiled(self, shard: Tensor) -> Tensor:
        """Views a shard so that the scales broadcast over it."""
        *stack, down, _, across, _ = self.scales.shape
        return shard.view(*stack, down, shard.shape[-2] // down, across, -1)


def _nearest(dtype: torch.dtype, shard: Tensor) -> Tensor:
    return shard.to(dtype).to(shard.dtype)


def install(state: ParallelState, checkpoint: Checkpoint, formats: Mapping[str, str]) -> None:
    """Has each forward see the weights that a save would write. All ranks call it."""
    mine, dtypes = {param.name: param for param in state.params}, checkpoint.verdict.dtypes
    for name, plain in mine.items():
        if name not in formats and dtypes[name] not in (torch.float32, plain.codec.compute, plain.codec.stored):
            plain.rounding = partial(_nearest, dtypes[name])
    for name, format in formats.items():
        grids, param = [], mine.get(name)
        for zeros in (False, True)[: 1 if FORMATS[format].symmetric else 2]:
            tensors = {name: _grid(checkpoint.tensors[name], zeros)} if name in checkpoint.tensors else {}
            grids.append(torch.empty(param.local_shape if param else (0,), dtype=torch.float32, device="cpu"))
            wanted = [Piece(name, param.shape, param.box, grids[-1])] if param else []
            replace(checkpoint, tensors=tensors).fill(CALL, wanted)
        if param and grids[0].numel():
            found = Lattice.of(FORMATS[format], grids[0], grids[-1])
            device = state.mesh.device
            param.rounding = replace(found, scales=found.scales.to(device), zeros=found.zeros.to(device))


def _grid(source: Any, zeros: bool) -> files.Readable:
    return source.of(lambda part: part.grid(zeros)) if isinstance(source, keys.Composite) else source.grid(zeros)


@contextmanager
def in_spacings(state: ParallelState, unit: float) -> Iterator[None]:
    """Within it, each quantized weight is held in units of `unit` times the spacing of its own group's values.

    An optimizer whose update does not depend on the gradient's size then moves all groups toward a new code alike.
    """

    def convert(operation: Callable[[Tensor, Tensor], Tensor]) -> None:
        for param in state.params:
            if isinstance(lattice := param.rounding, Lattice) and param.parameter.grad is not None:
                shard, scales = param.local, lattice.scales.abs()
                units = (scales * (lattice.format.spacing * unit)).where(scales > 0, 1.0)
                operation(lattice.tiled(shard), units.to(shard.device))

    convert(Tensor.div_)
    try:
        yield
    finally:
        convert(Tensor.mul_)


def digest(origin: Origin) -> str:
    """Hashes a row of each tensor that the save copies, which tells one quantization from another. Rank 0 only."""
    hashed = hashlib.sha256()
    for _, source in sorted(Requantizer(origin).copied.items()):
        if source.shape.numel():
            hashed.update(usage.as_bytes(files.read(source, next(files.slabs(source.shape, 1, size=1)))))
    return hashed.hexdigest()


class Requantizer:
    """On rank 0: turns trained weights into the checkpoint's tensors of codes."""

    def __init__(self, origin: Origin) -> None:
        self._stored, self.sources = origin.carried, origin.sources
        self._changed = self._count = 0
        replaced = {part.key for source in self.sources.values() for part in _parts(source)}
        self.copied = {key: x for key, x in origin.carried.items() if key not in replaced}

    def tensors(self, name: str, values: Tensor) -> dict[str, Tensor]:
        """Returns the codes of one of the model's weights, by their keys."""
        source = self.sources[name]
        split = source.split(values) if isinstance(source, keys.Composite) else [values]
        found = {}
        for part, own in zip(_parts(source), split, strict=True):
            stored, changed = part.requantized(own)
            found[part.key] = stored.reshape(self._stored[part.key].shape)
            self._changed, self._count = self._changed + changed, self._count + own.numel()
        return found

    def tell(self) -> None:
        """Logs how many codes have changed, since a rate that is too low changes none."""
        if self._count:
            advice = "" if self._changed else ", so only the other tensors have learned; a higher rate would move them"
            log.info(f"{self._changed:,} of the {self._count:,} quantized weights have new codes{advice}")
