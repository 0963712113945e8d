"""Merges attention over some of the keys into that over the others, by their log-sum-exps."""

from typing import Any

import torch
from torch import Tensor

from shardwright.kernels import fused


def _plain(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor, rows: slice | Tensor) -> tuple[Tensor, Tensor]:
    out[rows] = torch.lerp(out[rows], part.to(lse.dtype), torch.sigmoid(part_lse - lse[rows])[..., None])
    lse[rows] = torch.logaddexp(lse[rows], part_lse)
    return out, lse


def _fused(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor, rows: slice | Tensor) -> tuple[Tensor, Tensor]:
    into, places = ((out[rows], lse[rows]), None) if isinstance(rows, slice) else ((out, lse), rows)
    (tokens, heads, width), tensors = part.shape, (*into, part, part_lse)
    constants: dict[str, Any] = {"H": heads, "D": width} | fused.tile(width, fused.TILE)
    grid, strides = (-(-tokens * heads // constants["ROWS"]),), (x.stride()[:2] for x in tensors)
    fused.launch("merge.merge", grid, *tensors, places, tokens, *strides, **constants)
    return out, lse


def _sample(noise: fused.Noise, heads: int, width: int, is_slice: bool) -> tuple[Any, ...]:
    out, lse = noise(40, heads, width).float(), noise(40, heads).float()
    rows = slice(3, 22) if is_slice else torch.arange(1, 39, 2, device=out.device)
    return out, lse, noise(19, heads, width), 4 * noise(heads, 19).float().T, rows


MERGE = fused.Fused("merge of ring attention", _fused, _plain, _sample)


def merge(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor, rows: slice | Tensor) -> None:
    """Adds a part (R, H, D), in place, to these rows of the output (T, H, D) and of its log-sum-exp (T, H).

    Those two are in float32 or wider, and no row occurs twice.
    """
    is_dense = out.stride(2) == part.stride(2) == 1
    function = MERGE.choose(part, *part.shape[1:], isinstance(rows, slice)) if is_dense else _plain
    function(out, lse, part, part_lse, rows)
