"""Coordinate descent on a solved weight's error (w - q) H (w - q)^T: over its scales, and then over its codes.

The solver fixes the scales before it knows the codes, and a column before it knows the later ones. Neither step here
can raise that error. Tensors are (N, R), in the order of the factor.
"""

import torch
from torch import Tensor

from shardwright.formats.matrices import Grid
from shardwright.jobs.quantize.solver import BLOCK, STRIP, Factor, Loops, columns_for


def refine(weight: Tensor, codes: Tensor, squares: Tensor, grid: Grid, factor: Factor, loops: Loops) -> None:
    """Changes what `solver.solve` returned, and the grid's scales, in place."""
    errors = grid.values(codes).neg_().add_(weight).T.index_select(0, factor.order)
    squares += _damped(errors, factor)
    if grid.tile[0] == 1:
        squares -= _refit_scales(errors, codes, grid, factor)
    squares -= _sweep_codes(errors, weight, codes, grid, factor, loops)
    squares.sub_(_damped(errors, factor)).clamp_(min=0)


def _damped(errors: Tensor, factor: Factor) -> Tensor:
    """What the damping adds to each row's error."""
    strips = zip(factor.added.split(STRIP), errors.split(STRIP), strict=True)
    return torch.stack([added @ strip.square() for added, strip in strips]).sum(0)


def _refit_scales(errors: Tensor, codes: Tensor, grid: Grid, factor: Factor) -> Tensor:
    """One group at a time, by least squares. Returns each row's gain."""
    gain, width = torch.zeros_like(errors[0]), grid.tile[1]
    for group, places in enumerate(factor.order.argsort().split(width)):
        if width == len(errors):  # no copy of the Hessian is needed
            places, hessian, square = torch.arange(width, device=errors.device), factor.hessian, factor.hessian
        else:
            hessian = factor.hessian.index_select(0, places)
            square = hessian.index_select(1, places)
        steps = grid.format.decode(codes.T.index_select(0, factor.order[places])) - grid.zeros[:, group]
        slope, curvature = (steps * (hessian @ errors)).sum(0), (steps * (square @ steps)).sum(0)
        before = grid.scales[:, group]
        change = grid.scaling.nearest(before + slope / curvature.clamp(min=torch.finfo(slope.dtype).tiny)) - before
        saved = change * (2 * slope - change * curvature)
        change = change.where((saved > 0) & (change.abs() < before.abs()), 0)  # a scale keeps its sign
        errors.index_copy_(0, places, errors.index_select(0, places).addcmul_(steps, change, value=-1))
        before.copy_(grid.scaling.nearest(before + change))
        gain += saved.where(change != 0, 0)
    return gain


def _sweep_codes(errors: Tensor, weight: Tensor, codes: Tensor, grid: Grid, factor: Factor, loops: Loops) -> Tensor:
    """Each column goes to its best code, given all the others. Returns each row's gain."""
    gain, diagonal = torch.zeros_like(errors[0]), factor.hessian.diagonal()
    for stop in range(len(errors), 0, -BLOCK):
        block = slice(max(0, stop - BLOCK), stop)
        columns, feedback = factor.order[block], factor.hessian[block] / diagonal[block, None]
        loop, values = columns_for(columns, grid, loops), weight.T.index_select(0, columns) - errors[block]
        loop.feedback.copy_(feedback[:, block])
        loop.errors.copy_(values)
        torch.addmm(values, feedback, errors, out=loop.targets)
        loop.run()
        errors[block] += loop.errors
        codes.T[columns] = loop.codes()
        gain -= diagonal[block] @ (loop.errors * (loop.errors + 2 * (loop.targets - values)))
    return gain
