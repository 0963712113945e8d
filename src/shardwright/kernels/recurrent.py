"""One token of each recurrence, for B sequences at once. Each updates the states in place, and returns the output.

They take the arguments of the functions that transformers runs on whole sequences, with B in the place of the length.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

CARRIED_TILE = 128  # tokens


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    """(B, G, ...) to (B, H, ...)."""
    return x[:, :, None].expand(-1, -1, heads // x.shape[1], -1).flatten(1, 2)


def delta_rule(
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> Tensor:
    """The gated delta rule, on states (B, H, D, Dv). The log decay g is (B, H), or as in KDA (B, H, D)."""
    heads, width = state.shape[1:3]
    both = torch.stack([_for_each_head(x.to(state.dtype), heads) for x in (q, k)], 2)
    if use_qk_l2norm_in_kernel:
        both = both * both.square().sum(-1, keepdim=True).add(1e-6).rsqrt()
    state.mul_(g.to(state.dtype).exp().view(len(g), heads, -1, 1))
    (q, k), read = both.unbind(2), both @ state
    update = (v - read[:, :, 1]) * beta[..., None]
    state.addcmul_(k[..., None], update[:, :, None])
    return torch.addcmul(read[:, :, 0], (q * k).sum(-1, keepdim=True), update) * width**-0.5


def _skip_and_gate(out: Tensor, x: Tensor, skip: Tensor | None, z: Tensor | None) -> Tensor:
    out = out if skip is None else torch.addcmul(out, x, skip)
    return out if z is None else out * silu(z)


def mamba_2(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    **more: Any,
) -> Tensor:
    """Mamba 2, on states (B, H, D, N)."""
    x, dt, b, c = (one.to(state.dtype) for one in (x, dt, b, c))
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (softplus(dt) if dt_softplus else dt).clamp(*dt_limit or (0, None))
    b, c = (_for_each_head(one, x.shape[1]) for one in (b, c))
    state.mul_((dt * a).exp()[..., None, None]).addcmul_((x * dt[..., None])[..., None], b[:, :, None])
    skip = None if more.get("D") is None else more["D"].view(x.shape[1], -1)
    return _skip_and_gate((state @ c[..., None])[..., 0], x, skip, more.get("z"))


def mamba_1(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **more: Any,
) -> Tensor:
    """Mamba 1, on states (B, C, N)."""
    x, dt, b, c = (one.to(state.dtype) for one in (x, dt, b, c))
    dt = dt if delta_bias is None else dt + delta_bias
    dt = softplus(dt) if delta_softplus else dt
    state.mul_((dt[..., None] * a).exp_()).addcmul_((x * dt)[..., None], b[:, None])
    return _skip_and_gate((state @ c[..., None])[..., 0], x, more.get("D"), more.get("z"))


def mamba_1_carried(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **more: Any,
) -> Tensor:
    """Returns what one sequence's state (1, C, N) adds to the outputs of its next tokens, and decays it over them.

    Mamba 1's function cannot be given a state, but is linear in it.
    """
    dt = dt.to(state.dtype) if delta_bias is None else dt.to(state.dtype) + delta_bias
    elapsed = (softplus(dt) if delta_softplus else dt).cumsum(0)
    tiles = zip(elapsed.split(CARRIED_TILE), c.to(state.dtype).split(CARRIED_TILE), strict=True)
    out = torch.cat([((time[..., None] * a).exp_().mul_(state) @ read[..., None])[..., 0] for time, read in tiles])
    state.mul_((elapsed[-1, :, None] * a).exp_())
    return _skip_and_gate(out, x, None, more.get("z"))
