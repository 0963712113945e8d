"""Muon (Jordan et al., 2024) for the blocks' matrices, with the defaults of torch's own. Experts go in batches.

The momentum stays sharded. Each matrix's update goes whole, in bfloat16, to one of the ranks that hold it, which
orthogonalizes it and sends the parts back. So the work is divided, and no layout changes the arithmetic. Updates are
scaled to AdamW's size (Liu et al., 2025), so one learning rate serves both.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from shardwright.parallel.mesh import Mesh
from shardwright.parallel.param import Param
from shardwright.runtime import private
from shardwright.runtime.comm import collectives, control
from shardwright.step.optimizers.mixed import Mixed
from shardwright.weights.files import Box, box_shape

MOMENTUM, ADAMW_RMS = 0.95, 0.2
# That a rank orthogonalizes between two exchanges, unless one matrix has more. An accelerator needs more to stay busy.
ROUND_VALUES, ACCELERATOR_ROUND_VALUES = 1 << 24, 1 << 26


def newton_schulz(matrices: Tensor) -> Tensor:
    """Orthogonalizes each of the bfloat16 matrices (..., rows, columns) as `torch.optim.Muon` does one."""
    a, b, c, steps, eps = private.NEWTON_SCHULZ
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if is_tall else matrices
    x, multiply_add = (
        x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=eps),
        torch.addmm if x.ndim == 2 else torch.baddbmm,
    )
    for _ in range(steps):
        gram = x @ x.mT
        x = multiply_add(x, multiply_add(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


@dataclass(frozen=True)
class _Matrix:
    """A parameter, or a run of a stack's experts that have the same holders."""

    param: Param
    index: tuple[slice, ...]  # in this rank's shard
    boxes: dict[int, Box]  # by rank, of all that hold some of it
    owner: int

    @property
    def sources(self) -> dict[int, Box]:
        """One holder of each part."""
        ranks = {repr(self.boxes[rank]): rank for rank in [*self.boxes, self.owner]}
        return {rank: self.boxes[rank] for rank in ranks.values()}


class Muon(Mixed):
    """Muon for the `special` matrices, and AdamW for the other parameters."""

    def __init__(
        self, mesh: Mesh, groups: list[dict[str, Any]], special: list[Param], lr: float, weight_decay: float
    ) -> None:
        super().__init__(mesh, groups, special, lr, weight_decay)
        self._rounds = _plan(mesh, special)

    def update(self, group: dict[str, Any]) -> None:
        for param in self.special:
            if param.parameter.grad is not None and not self.state[param.parameter]:
                zeros = torch.zeros_like(private.local(param.parameter))
                self.state[param.parameter]["momentum_buffer"] = param.distributed(zeros)
        for matrices in self._rounds:
            matrices = [matrix for matrix in matrices if matrix.param.parameter.grad is not None]
            updates = self._orthogonalized(matrices, list(map(self._nesterov, matrices)))
            for matrix, update in zip(matrices, updates, strict=True):
                weight = private.local(matrix.param.parameter)[matrix.index]
                rate = group["lr"] * ADAMW_RMS * math.sqrt(max(matrix.param.shape[-2:]))
                weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(update.to(weight.device), alpha=-rate)

    def _nesterov(self, matrix: _Matrix) -> Tensor:
        parameter: Any = matrix.param.parameter
        grad = private.local(parameter.grad)[matrix.index]
        momentum = private.local(self.state[parameter]["momentum_buffer"])[matrix.index].lerp_(grad, 1 - MOMENTUM)
        return grad.lerp(momentum, MOMENTUM).to(self.mesh.device, torch.bfloat16)

    def _orthogonalized(self, matrices: list[_Matrix], parts: list[Tensor]) -> list[Tensor]:
        world, pairs = self.mesh.world, list(zip(matrices, parts, strict=True))
        owned = [(matrix, part) for matrix, part in pairs if matrix.owner == world.index]
        lent = [(matrix, part) for matrix, part in pairs if matrix.owner != world.index]
        coming = [
            (rank, part.new_empty(part.shape[:-2] + box_shape(box)))
            for matrix, part in owned
            for rank, box in matrix.sources.items()
            if rank != world.index
        ]
        going = [(matrix.owner, part) for matrix, part in lent if world.index in matrix.sources]
        arrived, going = iter(collectives.send_receive(going, coming, world).wait()), []
        for matrix, part in owned:
            whole = part.new_empty(part.shape[:-2] + matrix.param.shape[-2:])
            for rank, box in matrix.sources.items():
                whole[..., box[0], box[1]] = part if rank == world.index else next(arrived)
            whole = newton_schulz(whole)
            going += [(rank, whole[..., box[0], box[1]]) for rank, box in matrix.boxes.items() if rank != world.index]
            rows, columns = matrix.boxes[world.index]
            part.copy_(whole[..., rows, columns])
        collectives.send_receive(going, [(matrix.owner, part) for matrix, part in lent], world).wait()
        return parts


def _plan(mesh: Mesh, params: list[Param]) -> list[list[_Matrix]]:
    """The matrices that this rank holds some of, in rounds. All ranks of a stage make the same plan."""
    every = control.gather("making Muon", {param.name: param.box for param in params})
    work, in_round, rounds = Counter[int](), Counter[int](), list[list[_Matrix]]([[]])
    most = ROUND_VALUES if mesh.device.type == "cpu" else ACCELERATOR_ROUND_VALUES
    for param in params:
        holders: dict[int, dict[int, Box]] = defaultdict(dict)
        for rank, box in ((rank, theirs[param.name]) for rank, theirs in enumerate(every) if param.name in theirs):
            if box_shape(box).numel():
                for expert in range(box[0].start, box[0].stop) if len(box) == 3 else [0]:
                    holders[expert][rank] = box[-2:]
        for boxes, alike in groupby(sorted(holders), holders.__getitem__):
            experts = list(alike)
            count = min(-(-len(experts) // len(boxes)), max(1, most // param.shape[-2:].numel()))
            for run in (experts[at : at + count] for at in range(0, len(experts), count)):
                owner, size = min(boxes, key=work.__getitem__), len(run) * param.shape[-2:].numel()
                if in_round[owner] and in_round[owner] + size > most:
                    in_round.clear()
                    rounds.append([])
                work[owner] += size * min(param.shape[-2:])
                in_round[owner] += size
                if mesh.world.index in boxes:
                    first = run[0] - param.box[0].start
                    index = (slice(first, first + len(run)),) if len(param.shape) == 3 else ()
                    rounds[-1].append(_Matrix(param, index, boxes, owner))
    return rounds
