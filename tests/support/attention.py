"""A direct statement of attention."""

import torch

from shardwright.kernels.attention.geometry import Pattern
from shardwright.kernels.attention.tiled import Softmax
from shardwright.parallel.sequence.ring import Ring, attend
from shardwright.parallel.sequence.zigzag import Zigzag
from shardwright.runtime.comm.collectives import Group


def allowed_pairs(lengths, window):
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    behind = torch.arange(len(document))[:, None] - torch.arange(len(document))
    return (document[:, None] == document) & (behind >= 0) & (behind < (window or len(document)))


def directly(q, k, v, sinks, lengths, window, softcap):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * 1.2 / q.shape[-1] ** 0.5
    scores = scores if softcap is None else (scores / softcap).tanh() * softcap
    scores = scores.masked_fill(~allowed_pairs(lengths, window), -torch.inf)
    weights = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1).softmax(-1)[..., :-1]
    return torch.einsum("hqk,khd->qhd", weights, v)


def alone(lengths, window, softmax, seed=None):
    return Ring(Group((0,), 0), Zigzag(lengths, 1), Pattern(window), softmax, seed)


def assert_exact(device, dtype, tolerance, window, softcap, width=16):
    lengths, generator = [600, 1, 37], torch.Generator().manual_seed(0)
    shapes = [(638, 4, width), (638, 2, width), (638, 2, width), (4,), (638, 4, width)]
    *inputs, grad = (torch.randn(shape, generator=generator).to(dtype).double().requires_grad_() for shape in shapes)
    expected = directly(*inputs, lengths, window, softcap)
    ours = (
        attend(*(x.to(device, dtype) for x in inputs), alone(lengths, window, Softmax(1.2 / width**0.5, softcap)))
        .cpu()
        .double()
    )
    for a, b in zip(
        (ours, *torch.autograd.grad(ours, inputs, grad)),
        (expected, *torch.autograd.grad(expected, inputs, grad)),
        strict=True,
    ):
        assert (a - b).norm() <= tolerance * b.norm()
