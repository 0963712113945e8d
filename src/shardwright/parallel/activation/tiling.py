"""Runs MLPs and norms a tile of tokens at a time, keeping only their input, so that their insides stay small.

The backward computes each tile again. Under activation checkpointing that takes the place of the block's own
recomputation, which stops at the last tensor that is saved: the MLP's input.
"""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.families.context import ForwardContext, current
from shardwright.families.faster.norms import FUSED
from shardwright.families.hooks import Slots, swapped
from shardwright.kernels import fused
from shardwright.kernels.attention.tiled import wide
from shardwright.parallel.activation import reread
from shardwright.parallel.state import ParallelState
from shardwright.runtime import devices, private, seeds
from shardwright.runtime.partition import worth_running
from shardwright.runtime.patching import wrap_forward

# (values in a tile's widest tensor, fewest tokens). Each tile rereads the weights and adds to their gradient.
TILE_LIMITS = {"cpu": (1 << 18, 512)}
ACCELERATOR_TILE_LIMITS = (1 << 26, 2048)
Cut = Callable[[Tensor], Sequence[Tensor]]  # into the tiles to run


def tile_tokens(widest: int, kind: str) -> int:
    """Returns how many tokens a tile has, given a block's widest dimension and the kind of device."""
    values, fewest = TILE_LIMITS.get(kind, ACCELERATOR_TILE_LIMITS)
    return max(fewest, values // widest)


def is_long(hidden: Tensor) -> bool:
    """Returns whether the hidden states alone are larger than two tiles."""
    return hidden.numel() > 2 * TILE_LIMITS.get(devices.kind(hidden.device), ACCELERATOR_TILE_LIMITS)[0]


def apply(state: ParallelState) -> None:
    """Tiles the blocks of a model that checkpoints them. It may be called when checkpointing is turned on later."""
    if not state.activity.checkpoints_blocks or state.packing.obstacle:
        return
    layout = state.mesh.layout
    prepare = private.compiled_for_any_length if state.options.compile else lambda forward: forward
    # Under tpsp each tile is gathered and scattered by itself. Under tp the block's other tensors are as large.
    split = {region.name: region for region in state.regions if layout.tp * layout.tpsp > 1}
    whole = {name for name, region in split.items() if layout.tp > 1 or not region.gathers_in_forward}
    # A fused norm has no insides. It is tiled only so that offload can make its result again.
    skips_fused = not (state.options.activation_offload or state.options.compile)
    shapes = {param.parameter: param.shape for param in state.params}  # whole, so that all ranks cut alike
    widths = {
        name: max(max(shapes.get(p, p.shape), default=1) for p in block.parameters())
        for name, block in state.blocks.items()
    }
    for name, widest in widths.items():
        for path, module in state.spec.layers[name].tokenwise.items():
            if path in whole or (skips_fused and _is_fused(module, state)):
                continue
            _tile(module, prepare(module.forward), widest, path in split)  # type: ignore[operator]
    # Under a tensor axis, the final norm has all of the tokens on every rank.
    for module in state.spec.outer_norms:
        if not _is_fused(module, state):
            _tile(module, module.forward, max(widths.values()), False)


def _is_fused(module: nn.Module, state: ParallelState) -> bool:
    return fused.available(state.mesh.device) and hasattr(module, FUSED)


def _tile(module: nn.Module, forward: Callable[[Tensor], Tensor], widest: int, sends: bool) -> None:
    if "tuple" not in str(signature(module.forward).return_annotation).lower():
        run = partial(_run, module, forward, widest, sends)
        wrap_forward(module, partial(_choose, torch.compiler.disable(run), widest))


def _choose(tiled: Callable[..., Any], widest: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    plain = len(args) == 1 and not kwargs and args[0].ndim == 3
    if plain and args[0].shape[1] > tile_tokens(widest, devices.kind(args[0].device)):
        return tiled(args[0])
    return forward(*args, **kwargs)


def _run(module: nn.Module, forward: Callable[[Tensor], Tensor], widest: int, sends: bool, x: Tensor) -> Tensor:
    if current().row is None:
        return forward(x)
    slots = {(owner, name): p for owner in module.modules() for name, p in owner.named_parameters(recurse=False)}
    cut = partial(_cut, -(-x.shape[1] // tile_tokens(widest, devices.kind(x.device))), sends)
    seed, kept = seeds.draw() if module.training else None, list[Any]()
    if sends:  # the context says which collectives to use, and has ended by the backward
        forward = partial(_within, current(), forward)
    x = _Keep.apply(x, kept)
    out = _Tiles.apply(x, forward, cut, seed, kept, slots, *slots.values())
    if all(p.ndim == 1 for p in slots.values()):  # a norm
        reread.derived(x, out, partial(_again, forward, cut, seed, {slot: p.detach() for slot, p in slots.items()}))
    return out


def _within(context: ForwardContext, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with context.entered():
        return forward(x)


def _cut(count: int, sends: bool, x: Tensor) -> Sequence[Tensor]:
    """A dry run counts the bytes that each tile sends."""
    return x.tensor_split(count, 1) if sends else worth_running(x.tensor_split(count, 1), x)


def _in_tiles(forward: Callable[[Tensor], Tensor], cut: Cut, seed: int | None, x: Tensor) -> Tensor:
    out, done = None, 0
    with seeds.seeded(seed, x.device):
        for tile in map(forward, cut(x)):
            out = tile.new_empty(*x.shape[:2], *tile.shape[2:]) if out is None else out
            out[:, done : done + tile.shape[1]] = tile
            done += tile.shape[1]
    return out  # type: ignore[return-value]


def _again(forward: Callable[[Tensor], Tensor], cut: Cut, seed: int | None, slots: Slots, x: Tensor) -> Tensor:
    with swapped(slots), torch.enable_grad():  # or the norm would take it for generation, and not use the same kernel
        return _in_tiles(forward, cut, seed, x.detach())


class _Keep(torch.autograd.Function):
    """A node of its own saves the input, because a node saves only after its forward has run."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kept: list[Any]) -> Tensor:
        ctx.save_for_backward(x)
        kept.append(ctx if ctx.needs_input_grad[0] else x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Tiles(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, forward: Any, cut: Cut, seed: int | None, kept: list[Any], slots: Any, *weights: Tensor
    ) -> Tensor:
        ctx.about = forward, cut, seed, kept[0], {slot: p.detach() for slot, p in slots.items()}
        return _in_tiles(forward, cut, seed, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (forward, cut, seed, kept, slots), ctx.about = ctx.about, None
        x = (kept if isinstance(kept, Tensor) else kept.saved_tensors[0]).detach()
        trained = [
            p.requires_grad_() for p, needed in zip(slots.values(), ctx.needs_input_grad[6:], strict=True) if needed
        ]
        dx, sums = torch.empty_like(x), dict[Tensor, Tensor]()
        with swapped(slots), seeds.seeded(seed, x.device), torch.enable_grad():
            for tile, dout, din in zip(cut(x), cut(grad), cut(dx), strict=True):
                first, *rest = torch.autograd.grad(
                    forward(tile.requires_grad_()), [tile, *trained], dout, allow_unused=True
                )
                din.copy_(first)
                for weight, part in zip(trained, rest, strict=True):
                    if part is not None:
                        sums[weight] = (
                            sums[weight].add_(part) if weight in sums else part.to(wide(part.dtype), copy=True)
                        )
                del first, rest
        return dx, None, None, None, None, None, *(sums[p].to(p.dtype) if p in sums else None for p in slots.values())
