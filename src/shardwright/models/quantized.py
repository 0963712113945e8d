"""Chooses the frozen weights that stay quantized in memory, and their format."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from shardwright.errors import ShardwrightError, some
from shardwright.families import internals
from shardwright.families.internals import LINEAR, Conv1D
from shardwright.families.spec import ModelSpec, is_stacked
from shardwright.models.blueprint import Blueprint
from shardwright.models.checkpoint import Checkpoint
from shardwright.parallel.quantized import QuantizedParam
from shardwright.parallel.state import ParallelState
from shardwright.runtime.comm import control, job
from shardwright.runtime.logs import log
from shardwright.runtime.progress import size_text
from shardwright.weights import files
from shardwright.weights.quantized import readables
from shardwright.weights.quantized.readables import ByteLayout, QuantizedWeight
from shardwright.weights.quantized.readers import FP8
from shardwright.weights.quantized.scheme import Scheme

OWN, NF4 = "own", "nf4"
EITHER = "either"  # the checkpoint's own format if it is quantized, and else NF4


def parse(asked: Any) -> str | None:
    """Parses the option `packed=` to the format that frozen weights are to stay quantized in, or None."""
    if asked is None or isinstance(asked, bool):
        return OWN if asked else None
    if str(asked).lower() != NF4:
        raise ShardwrightError(f"packed is {asked!r}; use 'nf4', or True to keep a quantized checkpoint's own format")
    return NF4


def _matrices(spec: ModelSpec) -> Iterator[tuple[str, torch.Size, bool]]:
    """Of the blocks' linear layers and experts, and whether each is transposed. A router's choice is too delicate."""
    for prefix, block in spec.blocks.items():
        for path, module in block.named_modules(prefix=prefix):
            if path not in spec.layers[prefix].routers and (isinstance(module, LINEAR) or is_stacked(module)):
                for name, p in module.named_parameters(prefix=path, recurse=False):
                    if p.ndim == (3 if is_stacked(module) else 2) and not internals.needs_float32(spec.model, name):
                        yield name, p.shape, isinstance(module, Conv1D)


def apply(
    spec: ModelSpec, checkpoint: Checkpoint, asked: str | None, name: str
) -> tuple[str | None, dict[str, ByteLayout]]:
    """Chooses the weights that stay quantized, and returns their format and the layout of each one's bytes.

    From then on, `checkpoint` gives the values that those bytes stand for. All ranks call it.
    """
    if asked is None:
        return None, {}
    if asked == OWN and not checkpoint.verdict.is_quantized:
        raise ShardwrightError(f"{name} is not quantized, so it has no packed format to keep; pass packed='nf4'")
    kind = NF4 if asked == NF4 or not checkpoint.verdict.is_quantized else OWN
    made: dict[str, QuantizedWeight] = {}
    left = []
    for key, _, transposed in _matrices(spec):
        if (source := checkpoint.tensors.get(key)) is None:  # only rank 0 reads
            continue
        if kind == NF4:
            made[key] = readables.as_nf4(source, transposed, job.join().device)
        elif own := readables.as_stored(source):
            made[key] = own
        elif readables.is_quantized(source):
            left.append(key)
    checkpoint.tensors |= made
    if left:
        log.warning(f"{some(left, 2)} cannot be held as stored, and are held decoded; packed='nf4' would pack them")
    if made:
        size, plain = (
            sum(x.numel() for x in xs) for xs in zip(*((x.rows.shape, x.shape) for x in made.values()), strict=True)
        )
        how = "NF4" if kind == NF4 else "the checkpoint's own format"
        log.info(f"{len(made)} frozen weights are held in {how}: {size_text(size)}, {size / plain / 2:.2f} of bfloat16")
    return kind, control.from_first("sw.load", lambda: {key: x.layout for key, x in made.items()})


def foreseen(spec: ModelSpec, blueprint: Blueprint, asked: str | None) -> dict[str, ByteLayout]:
    """Predicts what `apply` will choose, from the config alone."""
    if asked is None:
        return {}
    scheme = blueprint.scheme or _by_tensors(blueprint.source.folder)
    if asked == NF4 or not scheme:
        dtype = torch.float32 if scheme else blueprint.config.dtype or torch.float32
        return {name: readables.nf4_layout(shape, dtype, turned) for name, shape, turned in _matrices(spec)}
    found = {n: scheme.likely_encoding(n, shape[-1], len(shape) == 3) for n, shape, _ in _matrices(spec)}
    return {name: ByteLayout(encoding) for name, encoding in found.items() if encoding}


def _by_tensors(folder: Path) -> Scheme:
    """FP8 that no config declares, where the weights are at hand."""
    stored = files.open_tensors(sorted(folder.glob("model*.safetensors"))[:2])
    return Scheme({"quant_method": "modelopt"} if any(x.dtype in FP8 for x in stored.values()) else {})


def fill(state: ParallelState, checkpoint: Checkpoint) -> None:
    """Loads this rank's bytes of each quantized weight. All ranks call it.

    It goes a block at a time, since a weight whose columns are split passes through whole rows.
    """
    rows = replace(
        checkpoint, tensors={key: x.rows for key, x in checkpoint.tensors.items() if isinstance(x, QuantizedWeight)}
    )
    for block in state.spec.blocks:
        mine = [p for p in state.params if isinstance(p, QuantizedParam) and p.name.startswith(f"{block}.")]
        rows.fill("sw.load", pieces := [param.blank_piece() for param in mine])
        for param in reversed(mine):
            param.keep(pieces.pop().local)
