"""Takes tokens to the ranks that hold their experts, and brings back the weighted sum of the experts' outputs.

A token goes to a rank once, with its K choices and weights, and one row comes back. One all-gather of counts tells
every rank all sizes, so nothing is padded or dropped, and the host waits for the device once a layer. On an
accelerator the tokens go in two waves, and each travels while the experts work on the other.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shardwright.families.context import Mode, current
from shardwright.families.experts import Experts
from shardwright.kernels.attention.tiled import wide
from shardwright.kernels.grouped import Copies, Groups, has_kernel
from shardwright.runtime import devices
from shardwright.runtime.comm import collectives
from shardwright.runtime.comm.collectives import Group
from shardwright.runtime.comm.mappings import AllToAll


@dataclass(frozen=True)
class _Wave:
    x: Tensor  # (T, C)
    chosen: Tensor  # (T, K)
    weights: Tensor  # (T, K)
    goes: Tensor  # (ranks, T): 1 where a token has an expert on a rank


class Dispatcher:
    """Runs one layer's experts across a group of ranks, with an all-to-all each way.

    `held[i]` are the experts of the group's rank i. A choice of any other expert adds nothing.
    """

    def __init__(self, experts: Experts, held: list[range], group: Group, device: torch.device) -> None:
        self.experts, self.held, self.group, self.own = experts, held, group, held[group.index]
        owners = np.full(experts.count + 1, group.size)
        for rank, part in enumerate(held):
            owners[part.start : part.stop] = rank
        self._owners = torch.from_numpy(owners).to(device)

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        group, own = self.group, self.own
        chosen = chosen.long().clamp(max=self.experts.count)
        if (
            group.size == 1
            and own
            and (len(own) == self.experts.count or current().mode is Mode.DECODE)
            and has_kernel(x)
        ):
            # Every choice is served here, so the host needs no count, and does not wait. When decoding, that is worth
            # giving the choices of other ranks' experts to one of ours, with no weight.
            served = chosen.clamp(own.start, own.stop - 1)
            ends = tally(served - own.start, len(own)).cumsum(0, dtype=torch.int32)
            return self._compute(x, served, weights * (served == chosen), Groups(ends))
        # It cannot depend on the count of tokens, in which ranks may differ.
        count = 2 if group.size > 1 and devices.kind(x.device) != "cpu" else 1
        pieces = zip(
            *(whole.tensor_split(count) if count > 1 else [whole] for whole in (x, chosen, weights)), strict=True
        )
        waves = [_Wave(rows, choices, shares, self._destinations(choices)) for rows, choices, shares in pieces]
        # (from rank, wave, ...): tokens for each rank, then choices of each expert
        counts = collectives.all_gather(torch.stack([self._tally(wave) for wave in waves]), group)
        known = self._even(waves) if x.is_meta else np.array(counts.tolist())
        mine = slice(group.size + own.start, group.size + own.stop)
        ends = counts[..., mine].sum(0).cumsum(-1, dtype=torch.int32)
        groups = [Groups(ends[index], sizes) for index, sizes in enumerate(known[..., mine].sum(0).tolist())]
        if group.size == 1:
            return self._compute(x, chosen, weights, groups[0])

        out, back = known[group.index, :, : group.size].tolist(), known[:, :, group.index].T.tolist()
        sent = [self._send(*details) for details in zip(waves, out, back, strict=True)]
        returning = [
            AllToAll(self._compute(*arrive(), groups[index]), back[index], out[index], group)
            for index, (_, arrive) in enumerate(sent)
        ]
        # A recomputation stops at the last tensor that is saved. The sums save some, so nothing is left in flight.
        returned = [exchange.wait() for exchange in returning]
        sums = [copies.add_up(rows) for (copies, _), rows in zip(sent, returned, strict=True)]
        return torch.cat(sums) if count > 1 else sums[0]

    def _destinations(self, chosen: Tensor) -> Tensor:
        goes = torch.zeros(self.group.size + 1, len(chosen), dtype=torch.uint8, device=chosen.device)
        return goes.scatter_(0, self._owners[chosen].T, 1)[:-1]

    def _tally(self, wave: _Wave) -> Tensor:
        return torch.cat([wave.goes.sum(1), tally(wave.chosen, self.experts.count)])

    def _even(self, waves: list[_Wave]) -> np.ndarray:
        """The counts of a dry run, which has no values: as if each token chose its experts at random."""
        experts, top_k, rows = self.experts.count, waves[0].chosen.shape[1], []
        for wave in waves:
            reached = [len(wave.x) * chance_of_visit(experts, len(part), top_k) for part in self.held]
            rows.append(np.ceil([*reached, *[len(wave.x) * top_k / experts] * experts]).astype(int))
        return np.array([rows] * self.group.size)

    def _send(
        self, wave: _Wave, out: list[int], back: list[int]
    ) -> tuple[Copies, Callable[[], tuple[Tensor, Tensor, Tensor]]]:
        tokens, top_k = wave.chosen.shape
        copies = Copies(wave.goes.flatten().argsort(descending=True, stable=True)[: sum(out)] % max(1, tokens), tokens)
        # An expert's number is exact as a float32.
        routes = torch.cat([part.to(wide(wave.weights.dtype)) for part in (wave.chosen, wave.weights)], 1)
        rows, routing = (AllToAll(copies.spread(part), out, back, self.group) for part in (wave.x, routes))

        def arrive() -> tuple[Tensor, Tensor, Tensor]:
            chosen, weights = routing.wait().split(top_k, 1)
            return rows.wait(), chosen.long(), weights.to(wave.weights.dtype)

        return copies, arrive

    def _compute(self, x: Tensor, chosen: Tensor, weights: Tensor, groups: Groups) -> Tensor:
        """For each row, the weighted sum over those of its experts that this rank holds."""
        foreign = (chosen < self.own.start) | (chosen >= self.own.stop)
        by_expert = chosen.masked_fill(foreign, self.experts.count).flatten().sort(stable=True)
        experts, pairs = (part if groups.known is None else part[: sum(groups.known)] for part in by_expert)
        copies = Copies(pairs // chosen.shape[1], len(x))
        weights = weights.flatten().index_select(0, pairs)
        return copies.add_up(self.experts.run(copies.spread(x), experts, weights, groups, self.own))


def tally(chosen: Tensor, experts: int) -> Tensor:
    """Counts how often each expert is chosen. `bincount` would make the host wait."""
    flat = chosen.flatten().long().clamp(max=experts)
    return flat.new_zeros(experts + 1).index_add_(0, flat, torch.ones_like(flat))[:-1]


def chance_of_visit(experts: float, held: float, top_k: int) -> float:
    """Returns the chance that a token which chooses at random has at least one expert among the `held` of a rank."""
    missed = 1.0
    for drawn in range(top_k):
        missed = missed * np.maximum(0, experts - held - drawn) / max(1, experts - drawn)
    return 1 - missed
