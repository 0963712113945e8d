"""Counts the tokens that each expert gets in training steps, to show how evenly the routers spread them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwright.families.context import Mode
from shardwright.families.experts import arguments
from shardwright.parallel.expert.dispatch import tally
from shardwright.parallel.mesh import EXPERT_AXES
from shardwright.parallel.state import ParallelState
from shardwright.runtime.comm import collectives


class ExpertLoad:
    """Counts the tokens that each expert gets, by hooks that stay on the model."""

    def __init__(self, state: ParallelState) -> None:
        self._state, most = state, max(experts.count for experts in state.experts)
        self._counts = torch.zeros(len(state.experts), most, dtype=torch.long, device=state.mesh.device)
        for row, experts in zip(self._counts, state.experts, strict=True):
            count = torch.compiler.disable(partial(self._count, row[: experts.count]))
            experts.module.register_forward_pre_hook(count, with_kwargs=True)

    def _count(self, row: Tensor, _: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        context = self._state.context  # None in a recomputation
        if context and context.mode is Mode.TRAIN and torch.is_grad_enabled():
            row += tally(arguments(args, kwargs)[1], len(row))

    def take(self) -> dict[str, float]:
        """Returns the figures since the last call, which all ranks make.

        An imbalance is the busiest one's load over the mean load, averaged over layers.
        """
        mesh = self._state.mesh
        counts = collectives.all_reduce(self._counts, mesh.world).wait().cpu().double()
        self._counts.zero_()
        layers = [row[: experts.count] for row, experts in zip(counts, self._state.experts, strict=True) if row.any()]
        if not layers:
            return {}
        found = {
            "expert_imbalance": _imbalance(layers),
            "idle_experts": float((torch.cat(layers) == 0).double().mean()),
        }
        if mesh.layout.expert > 1:
            ranks = [
                [row[part.start : part.stop].sum() for part in mesh.parts(len(row), *EXPERT_AXES)] for row in layers
            ]
            found["expert_rank_imbalance"] = _imbalance([torch.stack(row) for row in ranks])
        return found


def _imbalance(layers: list[Tensor]) -> float:
    return sum(float(row.max() / row.mean()) for row in layers) / len(layers)
