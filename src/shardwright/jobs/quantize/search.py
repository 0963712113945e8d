"""The solve with its scales left open: each group is solved under several, and each row keeps its best.

A scale that is chosen beforehand suits the weights as they were, before the errors of other columns moved them.
"""

import torch
from torch import Tensor

from shardwright.config.recipe import Group
from shardwright.formats.matrices import Grid
from shardwright.formats.numbers import Scaling
from shardwright.jobs.quantize.grid import candidates, clippings_for
from shardwright.jobs.quantize.solver import Factor, Loops, columns_for

CLIPPINGS = [1.1 - 0.03 * step for step in range(12)]
WIDEST = 128  # columns of a group. A wider one has too many for any scale to be lucky
VALUES_AT_ONCE = {"cpu": 1 << 18}  # in each of a loop's buffers, unless one clipping takes more
ACCELERATOR_VALUES_AT_ONCE = 1 << 21


def _at_once(clippings: int, values: int, device: torch.device) -> int:
    most = max(1, VALUES_AT_ONCE.get(device.type, ACCELERATOR_VALUES_AT_ONCE) // values)
    return max(n for n in range(1, min(most, clippings) + 1) if clippings % n == 0)


def kept_bytes(rows: int, device: torch.device) -> int:
    """Returns the most memory that the column loop's six buffers take for so many rows."""
    return 6 * 4 * rows * WIDEST * _at_once(len(CLIPPINGS), rows * WIDEST, device)


def solve(weight: Tensor, factor: Factor, group: Group, scaling: Scaling, loops: Loops) -> tuple[Grid, Tensor, Tensor]:
    """Runs GPTQ while searching each group's scale. Returns the grid, and what `solver.solve` returns.

    The factor's order must keep each group's columns together.
    """
    (rows, size), width, pivots = weight.shape, group.weights.size or 0, factor.lower.diagonal()
    clippings = weight.new_tensor(clippings_for(group, CLIPPINGS))
    at_once = _at_once(len(clippings), rows * width, weight.device)
    codes, squares = weight.new_empty(size, rows, dtype=torch.uint8), weight.new_zeros(rows)
    errors = weight.T.index_select(0, factor.order)
    found, within = weight.new_empty(size // width, 2, rows), torch.arange(width, device=weight.device)
    for stop in range(size, 0, -width):
        block = slice(stop - width, stop)
        feedback = factor.lower[block.start :, block].T / pivots[block, None]
        targets = torch.addmm(errors[block], feedback[:, width:], errors[stop:])
        tried = torch.stack(candidates(targets.T[:, None, None], clippings, group, scaling)).flatten(2)
        costs, steps = [], []
        for some in tried.split(at_once, 1):
            scales, zeros = some.reshape(2, -1, 1)
            loop = columns_for(within, Grid(scales, zeros, (1, width), scaling), loops)
            loop.feedback.copy_(feedback[:, :width])
            loop.errors.view(width, -1, rows).copy_(errors[block, None])
            loop.targets.view(width, -1, rows).copy_(targets[:, None])
            loop.run()
            costs.append(pivots[block].square() @ loop.targets.addcmul_(loop.steps, loop.scales, value=-1).square_())
            steps.append(loop.codes())
        least, best = torch.cat(costs).view(-1, rows).min(0)
        chosen = torch.cat(steps, 1).view(width, -1, rows).gather(1, best.expand(width, 1, rows))[:, 0]
        scales, zeros = found[block.start // width] = tried.gather(1, best.expand(2, 1, rows))[:, 0]
        errors[block] -= (loop.format.decode(chosen) - zeros) * scales
        codes[factor.order[block]] = chosen
        squares += least - factor.added[block] @ errors[block].square()
    scales, zeros = found.index_select(0, factor.order[::width].argsort()).permute(1, 2, 0).contiguous()
    return Grid(scales, zeros, (1, width), scaling), codes.T, squares.clamp_(min=0)
