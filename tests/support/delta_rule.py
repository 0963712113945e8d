"""The gated delta rule as it is defined: token by token, in float64."""

import torch


def delta_rule_by_token(q, k, v, g, beta, initial_state=None, **_):
    q, k = (x.double().repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    state = q.new_zeros(len(q), *q.shape[2:], v.shape[3]) if initial_state is None else initial_state.double()
    outs = []
    for t in range(v.shape[1]):
        state = state * g[:, t, :, None, None].double().exp()
        change = (v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)) * beta[:, t, :, None]
        state = state + k[:, t, :, :, None] * change[:, :, None]
        outs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) * q.shape[3] ** -0.5)
    return torch.stack(outs, 1).to(v.dtype), state.to(v.dtype)
