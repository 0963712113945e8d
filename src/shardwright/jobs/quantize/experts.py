"""Quantizes a layer's experts. Each rank solves whole experts, on the tokens that all ranks routed to them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright.config.recipe import Group
from shardwright.formats.matrices import Quantized
from shardwright.jobs.quantize import CALL, solver
from shardwright.jobs.quantize.matrix import Matrices
from shardwright.jobs.quantize.moments import Inputs
from shardwright.jobs.quantize.report import LayerReport
from shardwright.runtime.comm import collectives, control
from shardwright.runtime.memory.store import OffloadStore

MOST_ROWS = 1 << 14  # of an expert's inputs that are joined, unless one micro-batch gives it more


class Routed:
    """The tokens that this rank's micro-batches sent to a layer's experts.

    Each micro-batch comes as the experts' input and choices, the original model's input, and the tokens' emphasis. Its
    choices are sorted by expert on the device, and the host waits once, for the counts of all micro-batches.
    """

    def __init__(
        self, count: int, arrivals: Iterable[tuple[Sequence[Tensor], Tensor | None, Tensor]], store: OffloadStore
    ) -> None:
        self._batches, borders = [], []
        for (x, chosen), original, emphasis in arrivals:
            experts, order = chosen.flatten().sort(stable=True)
            borders.append(torch.searchsorted(experts, torch.arange(count + 1, device=x.device, dtype=experts.dtype)))
            x = x.flatten(0, -2)
            emphasis = emphasis if len(emphasis) == len(x) else x.new_ones(len(x))
            kept = store.put(x), None if original is None else store.put(original.flatten(0, -2))
            self._batches.append((*kept, emphasis, order // chosen.shape[-1]))
        self._borders = torch.stack(borders).tolist() if borders else []

    def inputs(self, expert: int) -> Iterator[Inputs]:
        """Yields an expert's inputs. Those of many micro-batches are joined, since each alone is a small product."""
        parts: list[tuple[Tensor, Tensor | None, Tensor]] = []
        for (x, original, emphasis, tokens), borders in zip(self._batches, self._borders, strict=True):
            if parts and (original is None) != (parts[0][1] is None):
                yield _joined(parts)
                parts = []
            if len(rows := tokens[borders[expert] : borders[expert + 1]]):
                parts.append((x()[rows], None if original is None else original()[rows], emphasis[rows]))
            if sum(len(part[0]) for part in parts) >= MOST_ROWS:
                yield _joined(parts)
                parts = []
        if parts:
            yield _joined(parts)


def _joined(parts: list[Any]) -> Inputs:
    xs, originals, emphases = zip(*parts, strict=True)
    return Inputs(torch.cat(xs), None if originals[0] is None else torch.cat(originals), None, torch.cat(emphases))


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
