"""An optimizer whose third group of parameters has a rule of its own, while torch's AdamW steps the others."""

from collections.abc import Callable
from typing import Any

import torch

from shardwright.parallel.mesh import Mesh
from shardwright.parallel.param import Param


class Mixed(torch.optim.Optimizer):
    """An optimizer that steps the `special` parameters by `update`, and the others by fused AdamW."""

    def __init__(
        self, mesh: Mesh, groups: list[dict[str, Any]], special: list[Param], lr: float, weight_decay: float
    ) -> None:
        self.mesh, self.special, self._own = mesh, special, len(groups)
        last = {"params": [param.parameter for param in special], "weight_decay": weight_decay}
        self._adamw = torch.optim.AdamW([*groups, last], lr, fused=True)
        super().__init__(self._adamw.param_groups, self._adamw.defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates all parameters once."""
        with torch.enable_grad():
            loss = closure() if closure else None
        # Loading a state replaces both.
        self._adamw.state = self.state
        self._adamw.param_groups = [group for index, group in enumerate(self.param_groups) if index != self._own]
        self._adamw.step()
        self.update(self.param_groups[self._own])
        return loss

    def update(self, group: dict[str, Any]) -> None:
        """Steps the parameters of `special`."""
        raise NotImplementedError
