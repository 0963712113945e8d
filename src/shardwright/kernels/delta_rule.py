"""The gated delta rule (Yang et al., 2024) in chunks, from plain products, for where fla's kernels are not.

A head's state S is (D, Dv). For a chunk of n tokens whose decays have summed to c, with F_ij = exp(c_i - c_j):

    u = (I + beta (k k^T * F))^-1 beta (v - exp(c) k S)      below the diagonal
    out = exp(c) q S + (q k^T * F) u                         on it and below
    S <- exp(c_n) S + (exp(c_n - c) k)^T u

Only u and S are found chunk after chunk. Heads that share their keys share k k^T and q k^T.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from shardwright.runtime import devices

CHUNK = {"cpu": 32}  # an accelerator has more to gain from fewer steps than from less arithmetic
ACCELERATOR_CHUNK = 64
FORGOTTEN = -30.0  # a smaller decay is zero, which keeps slow denormal numbers out of the products


class _Scan(torch.autograd.Function):
    """Tensors are (chunks, heads, ...), with beta and the decays in them. `state` is (heads, D, Dv)."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, read: Tensor, write: Tensor, v: Tensor, kk: Tensor, qk: Tensor, fade: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        eye = torch.eye(kk.shape[-1], dtype=kk.dtype, device=kk.device)
        inverse = torch.linalg.solve_triangular(kk, eye, upper=False, unitriangular=True)
        states, u = state.new_empty(len(q) + 1, *state.shape), torch.empty_like(v)
        states[0] = state
        for n in range(len(q)):
            torch.bmm(inverse[n], torch.baddbmm(v[n], read[n], states[n], alpha=-1), out=u[n])
            torch.mul(states[n], fade[n], out=states[n + 1]).baddbmm_(write[n].mT, u[n])
        ctx.save_for_backward(q, read, write, qk, fade, inverse, states, u)
        out = q @ states[:-1]
        out.flatten(0, 1).baddbmm_(qk.flatten(0, 1), u.flatten(0, 1))
        return out, states[-1].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor, dlast: Tensor) -> tuple[Tensor, ...]:
        (q, read, write, qk, fade, inverse, states, u), dout = ctx.saved_tensors, dout.contiguous()
        du, dv, dstates = qk.mT @ dout, torch.empty_like(u), torch.empty_like(states)
        torch.bmm(q.flatten(0, 1).mT, dout.flatten(0, 1), out=dstates[:-1].flatten(0, 1))
        dstates[-1] = dlast
        for n in reversed(range(len(q))):
            torch.bmm(inverse[n].mT, du[n].baddbmm_(write[n], dstates[n + 1]), out=dv[n])
            dstates[n].addcmul_(dstates[n + 1], fade[n]).baddbmm_(read[n].mT, dv[n], alpha=-1)
        before, after = states[:-1], dstates[1:]
        dread, dkk = (dv @ before.mT).neg_(), (dv @ u.mT).neg_().tril_(-1)
        dfade = (before * after).sum((-2, -1), keepdim=True)
        return dout @ before.mT, dread, u @ after.mT, dv, dkk, dout @ u.mT, dfade, dstates[0].clone()


def _decay(logs: Tensor, constant: Tensor | None = None) -> Tensor:
    """It is 0 where `constant`. A token's own factor is 1, whose large gradients would cancel and leave their noise."""
    gone = logs < FORGOTTEN if constant is None else (logs < FORGOTTEN).logical_or_(constant)
    return logs.masked_fill(gone, 0).exp_() * gone.logical_not()


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None, normalize: bool
) -> tuple[Tensor, Tensor]:
    """Returns the gated delta rule's output (B, L, H, Dv) and last state, computed in float32.

    It takes q and k (B, L, G, D), v (B, L, H, Dv), g and beta (B, L, H), and a state (B, H, D, Dv).
    """
    (rows, length, groups, width), heads, dtype = k.shape, v.shape[2], q.dtype
    size = CHUNK.get(devices.kind(q.device), ACCELERATOR_CHUNK)

    def chunks(x: Tensor) -> Tensor:
        """(chunks, B, G, H / G or 1, n, ...)."""
        x = pad(x, (0, 0, 0, 0, 0, -length % size)) if length % size else x
        x = x.unflatten(2, (groups, -1)).unflatten(1, (-1, size)).permute(1, 0, 3, 4, 2, 5)
        return x.float().contiguous()

    q, k, v, g, beta = map(chunks, (q, k, v, g[..., None], beta[..., None]))
    if normalize:
        q, k = (x * x.square().sum(-1, keepdim=True).add(1e-6).rsqrt() for x in (q, k))
    sums, own = g.cumsum(-2), torch.eye(size, dtype=torch.float32, device=q.device)
    between, since = _decay(sums - sums.mT, own.cumsum(1).bool()) + own, _decay(sums)
    until = between[..., -1, :, None]
    scale = width**-0.5
    parts = [q * (since * scale), k * (since * beta), k * until, v * beta]
    parts += [(k @ k.mT) * between * beta, (q @ k.mT * scale) * between, since[..., -1:, :]]
    state = v.new_zeros(rows, heads, width, v.shape[-1]) if state is None else state.float()
    out, state = _Scan.apply(*(x.flatten(1, 3) for x in parts), state.flatten(0, 1))
    out = out.unflatten(1, (rows, heads)).permute(1, 0, 3, 2, 4).flatten(1, 2)
    return (out[:, :length] if length % size else out).to(dtype), state.unflatten(0, (rows, heads))
