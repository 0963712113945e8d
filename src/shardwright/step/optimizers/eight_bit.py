"""AdamW with 8-bit moments (Dettmers et al., 2022), by bitsandbytes' kernels on each rank's shard.

Blocks of 256 values share a scale. Which values those are depends on the shard, so layouts differ by that rounding,
and a checkpoint holds the moments decoded.
"""

from typing import Any

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.parallel.mesh import Mesh
from shardwright.parallel.param import Param
from shardwright.runtime import private
from shardwright.step.optimizers.mixed import Mixed

BLOCK = 256
MOMENTS = {"exp_avg": True, "exp_avg_sq": False}  # and whether each has a sign


class AdamW8bit(Mixed):
    """AdamW that keeps the moments of the `special` parameters in 8 bits."""

    def __init__(
        self, mesh: Mesh, groups: list[dict[str, Any]], special: list[Param], lr: float, weight_decay: float
    ) -> None:
        try:
            from bitsandbytes import functional
        except ImportError:
            raise ShardwrightError("the optimizer adamw8bit needs bitsandbytes; run pip install bitsandbytes") from None
        super().__init__(mesh, groups, special, lr, weight_decay)
        self._library: Any = functional
        home = special[0].home if special else "cpu"
        self._codes = {key: functional.create_dynamic_map(signed=signed).to(home) for key, signed in MOMENTS.items()}
        self.encoded = {param.parameter: param for param in special}

    def _encode(self, key: str, values: Tensor) -> dict[str, Tensor]:
        if not values.numel():
            return {}
        codes, about = self._library.quantize_blockwise(values.flatten(), self._codes[key], blocksize=BLOCK)
        return {f"{key}_codes": codes, f"{key}_scales": about.absmax}

    def update(self, group: dict[str, Any]) -> None:
        for parameter in (parameter for parameter in self.encoded if parameter.grad is not None):
            state, weight = self.state[parameter], private.local(parameter).view(-1)
            if not state:
                for key in MOMENTS:
                    state[f"{key}_codes"] = torch.zeros_like(weight, dtype=torch.uint8)
                    state[f"{key}_scales"] = weight.new_zeros(-(-len(weight) // BLOCK), dtype=torch.float32)
            state["step"] = state.get("step", 0) + 1
            if len(weight):
                self._library.optimizer_update_8bit_blockwise(
                    "adam",
                    private.local(parameter.grad).flatten(),  # type: ignore[arg-type]
                    weight,
                    *(state[f"{key}_codes"] for key in MOMENTS),
                    *group["betas"],
                    *(0.0, 0.0),  # AdEMAMix's
                    group["eps"],
                    state["step"],
                    group["lr"],
                    *self._codes.values(),
                    *(state[f"{key}_scales"] for key in MOMENTS),
                    group["weight_decay"],
                )

    def portable(self, parameter: nn.Parameter) -> dict[str, Any]:
        """Returns a parameter's state in host memory, with its moments decoded. bfloat16 is finer than the codes."""
        state = self.state.get(parameter, {})
        if parameter not in self.encoded or not state:
            return state
        param, found = self.encoded[parameter], {"step": state["step"]}
        for key, code in self._codes.items():
            values = torch.empty(0)
            if param.local_shape.numel():
                values = self._library.dequantize_blockwise(
                    state[f"{key}_codes"], absmax=state[f"{key}_scales"], code=code, blocksize=BLOCK
                )
            found[key] = param.distributed(values.to("cpu", torch.bfloat16).view(param.local_shape))
        return found

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state whose moments are codes or are decoded. torch's own would turn the codes into floats."""
        given = dict(state_dict["state"])
        indices = state_dict["param_groups"][-1]["params"]
        ours = {p: given.pop(index) for p, index in zip(self.encoded, indices, strict=True) if index in given}
        super().load_state_dict(state_dict | {"state": given})
        for parameter, entries in ours.items():
            home = self.encoded[parameter].home
            for key, value in entries.items():
                if key in MOMENTS:
                    self.state[parameter] |= self._encode(key, private.local(value).to(home, torch.float32))
                else:
                    self.state[parameter][key] = value.to(home) if isinstance(value, Tensor) else value
