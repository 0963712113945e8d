"""Activation checkpointing: a block keeps its input, and on request attention's output. Both can be offloaded."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers import Cache

from shardwright.families.context import ForwardContext
from shardwright.families.mixers.patches import running
from shardwright.parallel.activation import reread, tiling
from shardwright.parallel.activation.offload import ActivationOffloader
from shardwright.parallel.sequence.attention import PackedAttention
from shardwright.parallel.sequence.ring import Attended
from shardwright.parallel.state import ParallelState
from shardwright.runtime import devices
from shardwright.runtime.logs import log
from shardwright.runtime.memory import usage
from shardwright.runtime.memory.store import Handle, OffloadStore
from shardwright.runtime.patching import wrap_forward


def apply(state: ParallelState) -> None:
    """Wraps each block of this stage in activation checkpointing, which acts only while it is turned on."""
    options, device = state.options, state.mesh.device
    if (options.cpu_offload or options.activation_offload == "cpu") and device.type == "cpu":
        log.info("the device is the CPU, so offloading to it saves nothing")
    if state.packing.obstacle and options.keep_attention:
        log.warning(f"{state.spec.family} runs its own attention, whose output cannot be kept; it is computed again")
    if options.grad_checkpoint and device.type == "cpu":
        usage.favour_size()
    place = options.activation_offload
    store = OffloadStore(place) if place and place != devices.kind(device) else None
    for block in state.blocks.values():
        block.gradient_checkpointing = False  # type: ignore[assignment]
        wrap_forward(block, partial(_checkpointed, state, store))  # it can be turned on later


class _KeptAttention:
    """Records each attention call of a block's forward, and gives the same results to its recomputation."""

    def __init__(self, keep: Callable[[Tensor], Handle]) -> None:
        self._keep, self._kept, self.calls = keep, list[tuple[Handle, Tensor, list[Any]]](), 0

    def __call__(self, attend: Callable[[], Attended]) -> Attended:
        self.calls += 1
        if self.calls <= len(self._kept):
            out, lse, states = self._kept[self.calls - 1]
            return out(), lse, states
        attended = attend()
        self._kept.append((self._keep(attended[0]), *attended[1:]))
        return attended


def _in_place(x: Tensor) -> Handle:
    return x.detach().detach


def _keeper(
    context: ForwardContext, store: OffloadStore | None
) -> tuple[Callable[[Tensor], Handle], Callable[[], object]]:
    """What keeps a block's tensors, and what prefetches those of the block before."""
    if store is None:
        return _in_place, lambda: None
    context.offloader = context.offloader or ActivationOffloader(store)
    return context.offloader.put, context.offloader.next_block()


def _checkpointed(
    state: ParallelState, store: OffloadStore | None, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    context = state.context
    is_on = state.activity.checkpoints_blocks and torch.is_grad_enabled()
    if context is None or not is_on or any(isinstance(x, Cache) for x in (*args, *kwargs.values())):
        return forward(*args, **kwargs)
    (keep, prefetch), scopes, runs = _keeper(context, store), tuple(context.scopes), count()
    # With offload, one block's insides are all that grows with the length. A long one gives up a little time for them.
    is_long = store is not None and bool(args) and tiling.is_long(args[0])
    rereads = is_long and reread.suits(args[0])
    memo, inputs_kept = _KeptAttention(keep), list[Handle]()
    row = context.row
    if isinstance(row, PackedAttention):
        row = replace(row, memo=memo if state.options.keep_attention else None, by_heads=is_long)
    first, again = replace(context, row=row), replace(context, row=row, prefetcher=None)
    hidden = id(args[0]) if args else None  # the hooks live until the backward, and must not hold it

    def input_again() -> Tensor:
        x = inputs_kept[0]()
        prefetch()
        return x

    def run(*inputs: Any) -> Any:
        memo.calls = 0
        with ExitStack() as stack:
            stack.enter_context(running(again if (is_again := next(runs)) else first))
            if is_again:  # the recomputation comes after the forward's scopes have closed
                for scope in scopes:
                    stack.enter_context(scope())
                if not rereads:
                    prefetch()
            if rereads and inputs_kept:
                stack.enter_context(reread.rereading(inputs[0], input_again))
            return forward(*inputs, **kwargs)

    def pack(x: Tensor) -> Handle:
        if id(x) != hidden:
            return _in_place(x)
        inputs_kept.append(keep(x))
        return inputs_kept[-1]

    with saved_tensors_hooks(pack, lambda handle: handle()) if store else nullcontext():
        return checkpoint(run, *args, use_reentrant=False)
