"""How an attention's output answers to errors in the rows of its projections: a Hessian over each head's rows.

A key's error matters only along the queries that meet it, and a query's along the keys. Nothing is known of a family:
noise on the attention's output is propagated back, through whatever norms and rotations lie between.
"""

import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwright.families.hooks import first_of
from shardwright.families.spec import ModelSpec
from shardwright.jobs.quantize import CALL
from shardwright.jobs.quantize.passes import Flow
from shardwright.runtime.comm import collectives, control, job

SHARE = 1 / 8  # of the samples that also run through the original, those that measure this
SHRINKAGE = 0.5  # the diagonal grows by this, times the root of a head's rows over the tokens


class Projection(NamedTuple):
    """A linear layer inside an attention."""

    layer: nn.Linear
    attention: nn.Module
    width: int  # of a head


class _Measured(Exception):
    """Leaves a block after its last attention."""


def projections(spec: ModelSpec, layers: Mapping[str, nn.Module], used: list[str]) -> dict[str, Projection]:
    """Returns those of these layers that feed an attention with whole heads. `used` has modules in order of use."""
    found = {}
    for mixer in spec.attentions:
        inside = (name for name in used if name.startswith(f"{mixer.name}."))
        linears = [name for name in inside if isinstance(spec.model.get_submodule(name), nn.Linear)]
        for name in linears[:-1]:  # the last makes the attention's output
            if (
                isinstance(one := layers.get(name), nn.Linear)
                and mixer.head_dim
                and not one.out_features % mixer.head_dim
            ):
                found[name] = Projection(one, spec.model.get_submodule(mixer.name), mixer.head_dim)
    return found


def _noise(flow: Flow, like: Tensor) -> Tensor:
    """A sample's noise depends on its tokens alone, and so not on the rank that has it."""
    width, parts = like.numel() // flow.samples.tokens, []
    for ids in flow.samples.documents:
        generator = torch.Generator().manual_seed(zlib.crc32(ids.tobytes()))
        parts.append(torch.randn(len(ids), width, generator=generator))
    return torch.cat(parts).view(like.shape).to(like)


def _gradients(wanted: Mapping[str, Projection], flow: Flow, run: Callable[[Flow], object]) -> dict[str, Tensor]:
    """Of the noise, with respect to each projection's output."""
    probes: dict[str, Tensor] = {}
    found: dict[str, Tensor] = {}
    waiting = {one.attention for one in wanted.values()}

    def probe(name: str, _: nn.Module, args: Any, output: Tensor) -> Tensor:
        probes[name] = output.new_zeros(()).expand(output.shape).requires_grad_()
        return output + probes[name]

    def propagate(attention: nn.Module, args: Any, output: Any) -> None:
        if (y := first_of(output)).requires_grad and probes:
            gradients = torch.autograd.grad(y, list(probes.values()), _noise(flow, y), True, allow_unused=True)
            found.update((name, x) for name, x in zip(probes, gradients, strict=True) if x is not None)
        probes.clear()
        waiting.discard(attention)
        if not waiting:
            raise _Measured

    with ExitStack() as hooks, torch.enable_grad(), suppress(_Measured):
        for name, one in wanted.items():
            hooks.enter_context(one.layer.register_forward_hook(partial(probe, name)))
        for attention in waiting:
            hooks.enter_context(attention.register_forward_hook(propagate))
        run(flow)
    return found


def measure(wanted: Mapping[str, Projection], flows: list[Flow], run: Callable[[Flow], object]) -> dict[str, Tensor]:
    """Returns each projection's Hessians (heads, width, width). All ranks call it, each with its own flows."""
    if not wanted:
        return {}
    shapes = [(one.layer.out_features // one.width, one.width, one.width) for one in wanted.values()]
    flat = torch.zeros(sum(a * b * c for a, b, c in shapes), device=job.join().device)
    parts = flat.split([a * b * c for a, b, c in shapes])
    sums = {name: part.view(shape) for name, part, shape in zip(wanted, parts, shapes, strict=True)}

    def accumulate() -> int:
        for flow in flows:
            for name, gradient in _gradients(wanted, flow, run).items():
                heads = gradient.float().reshape(-1, *sums[name].shape[:2]).transpose(0, 1)
                # A token counts by its gradient's norm, and not the square, or a few would decide it all.
                heads = (heads * heads.norm(dim=2, keepdim=True).rsqrt()).nan_to_num_(0, 0, 0)
                sums[name].baddbmm_(heads.mT, heads)
        return sum(flow.samples.tokens for flow in flows)

    tokens = sum(control.gather_results(CALL, accumulate, patient=True))
    collectives.all_reduce(flat, collectives.everyone()).wait()
    for hessians in sums.values():
        hessians.diagonal(0, 1, 2).mul_(1 + SHRINKAGE * min(1, hessians.shape[1] / tokens) ** 0.5)
    return sums
