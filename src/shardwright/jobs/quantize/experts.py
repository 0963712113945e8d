"""Quantizes a layer's experts. Each rank solves whole experts, on the tokens that all ranks routed to them."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from shardwright.config.recipe import Group
from shardwright.formats.matrices import Quantized
from shardwright.jobs.quantize import CALL, solver
from shardwright.jobs.quantize.matrix import Matrices
from shardwright.jobs.quantize.moments import Inputs
from shardwright.jobs.quantize.report import LayerReport
from shardwright.runtime.comm import collectives, control


def quantize(
    path: str,
    stack: Tensor,
    inputs: Callable[[int], Iterator[Inputs]],
    group: Group,
    dtype: torch.dtype,
    loops: solver.Loops,
) -> Iterator[tuple[Quantized, LayerReport]]:
    """Quantizes each expert of the stacked weight `path`. All ranks call it, and get every expert.

    No rank holds more than two Hessians.
    """
    ranks, (name, _, leaf) = collectives.everyone(), path.rpartition(".")
    rows, columns = stack.shape[1:]
    for first in range(0, len(stack), ranks.size):
        scalings, mine = [], None
        for owner, expert in enumerate(range(first, min(first + ranks.size, len(stack)))):
            one = Matrices({f"{name}.{expert}.{leaf}": stack[expert]}, False, group, dtype, collectives.ALONE)
            one.observe(inputs(expert))
            scalings.append(one.scaling)
            mine = one if owner == ranks.index else mine
            del one
        if mine is None:
            codes, report = stack.new_zeros(rows, columns, dtype=torch.uint8), None
            scales = stack.new_zeros(rows, columns // (group.weights.size or columns), dtype=torch.float32)
        else:
            ((result, report),) = mine.solve(loops)
            codes, scales = result.codes, result.scales
        reports = control.gather(CALL, report, patient=True)
        codes, scales = (collectives.all_gather(x, ranks) for x in (codes, scales))
        for owner, scaling in enumerate(scalings):
            theirs = reports[owner]
            assert theirs is not None
            yield Quantized(codes[owner], scales[owner], None, scaling), theirs
