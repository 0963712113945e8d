"""An all-to-all of columns, for a module that needs other columns than its even share of the weights gives."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardwright.runtime.comm import mappings
from shardwright.runtime.comm.collectives import Group


def regroup(held: list[range], needs: list[list[range]], group: Group) -> Callable[[Tensor], Tensor] | None:
    """Moves columns from the ranks that hold them to the ranks that need them; None if those are the same."""
    if all(need == [have] for have, need in zip(held, needs, strict=True)):
        return None
    mine = held[group.index]

    def overlaps(have: range, need: list[range]) -> list[range]:
        # A column that is needed twice travels once.
        found = (range(max(have.start, run.start), min(have.stop, run.stop)) for run in dict.fromkeys(need))
        return [run for run in found if run]

    outgoing = [overlaps(mine, need) for need in needs]
    incoming = [overlaps(have, needs[group.index]) for have in held]
    order = [run for wanted in needs[group.index] for have in held for run in overlaps(have, [wanted])]

    @torch.compiler.disable
    def route(x: Tensor) -> Tensor:
        pieces = [
            torch.cat([x[..., run.start - mine.start : run.stop - mine.start] for run in runs], -1)
            if runs
            else x[..., :0]
            for runs in outgoing
        ]
        widths = [[len(run) for run in runs] for runs in incoming]
        arrived = mappings.exchange(pieces, [(*x.shape[:-1], sum(w)) for w in widths], group)
        found = {
            run: columns
            for runs, sizes, block in zip(incoming, widths, arrived, strict=True)
            if runs
            for run, columns in zip(runs, block.split(sizes, -1), strict=True)
        }
        return torch.cat([found[run] for run in order], -1)

    return route
