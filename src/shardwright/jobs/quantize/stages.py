"""Solves a head's rows in stages, so that later rows make up for the errors of earlier ones.

It is GPTQ across rows, under the Hessians of `sensitivity`, as in BoA (Kim et al., 2024). A stage is one ordinary solve
of some rows of every head.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from shardwright.config.recipe import Group
from shardwright.config.rounding import BLOCK, TENSOR
from shardwright.formats.matrices import Grid

COUNTS = {"gptq": 4, "gptaq": 8}
DAMPING = 0.01  # as a share of the mean diagonal. It keeps a row from growing, and its spacing with it


def suit(group: Group) -> bool:
    """Whether stages are worth their time for this scheme, and its rows have scales of their own."""
    return group.method in COUNTS and group.weights.bits == 4 and group.weights.strategy not in (TENSOR, BLOCK)


def solve(
    weight: Tensor, hessians: Tensor, count: int, solve_rows: Callable[[Tensor], tuple[Grid, Tensor]]
) -> tuple[Grid, Tensor]:
    """Returns the grid and the codes of a weight whose rows are whole heads. The most sensitive rows go first."""
    (heads, width, _), size = hessians.shape, weight.shape[1]
    # A row's rounding error is in proportion to its own size, so that is the unit in which rows are compared.
    units = weight.norm(dim=1).view(heads, width)
    units = (units / units.amax(1, True)).nan_to_num_(1).clamp_(min=1e-6)
    scaled = hessians * units[:, :, None] * units[:, None]
    scaled = (scaled / scaled.diagonal(0, 1, 2).mean(1)[:, None, None]).nan_to_num_(0, 0, 0)
    scaled.diagonal(0, 1, 2).add_(DAMPING)
    order = scaled.diagonal(0, 1, 2).argsort(dim=1, descending=True, stable=True)
    scaled = scaled.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)
    units, places = (
        units.gather(1, order)[:, :, None],
        order + width * torch.arange(heads, device=order.device)[:, None],
    )
    rows, grids, codes, solved = weight[places], [], [], []
    for start, stop in pairwise(sorted({width * stage // count for stage in range(count + 1)})):
        grid, some = solve_rows(rows[:, start:stop].reshape(-1, size))
        grids.append(grid)
        codes.append(some)
        solved.append(places[:, start:stop].flatten())
        if stop < width:
            errors = rows[:, start:stop] - grid.values(some).view(heads, -1, size)
            feedback = torch.linalg.solve(scaled[:, stop:, stop:], scaled[:, stop:, start:stop])
            rows[:, stop:].baddbmm_(feedback * units[:, stop:] / units[:, start:stop].mT, errors)
    back = torch.cat(solved).argsort()
    scales, zeros = (torch.cat(parts)[back] for parts in zip(*((one.scales, one.zeros) for one in grids), strict=True))
    return replace(grids[0], scales=scales, zeros=zeros), torch.cat(codes)[back]
