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

from shardwright.families.mixers.standins import using_row
from shardwright.parallel.activation.offload import ActivationOffloader
from shardwright.parallel.context import ForwardContext
from shardwright.parallel.sequence.ring import Attended
from shardwright.parallel.state import ParallelState
from shardwright.runtime import devices
from shardwright.runtime.logs import log
from shardwright.runtime.memory import usage
from shardwright.runtime.memory.store import Handle, OffloadStore
from shardwright.runtime.patching import wrap_forward


def apply(state: ParallelState) -> None:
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


def _keeper(context: ForwardContext, store: OffloadStore | None) -> Callable[[Tensor], Handle]:
    if store is None:
        return _in_place
    context.offloader = context.offloader or ActivationOffloader(store)
    return context.offloader.put


def _checkpointed(
    state: ParallelState, store: OffloadStore | None, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    context = state.context
    is_on = state.options.grad_checkpoint and torch.is_grad_enabled()
    if context is None or not is_on or any(isinstance(x, Cache) for x in (*args, *kwargs.values())):
        return forward(*args, **kwargs)
    keep, scopes, runs = _keeper(context, store), tuple(context.scopes), count()
    memo = _KeptAttention(keep)
    attention = replace(context.attention, memo=memo) if context.attention and state.options.keep_attention else None
    hidden = id(args[0]) if args else None  # the hooks live until the backward, and must not hold it

    def run(*inputs: Any) -> Any:
        memo.calls = 0
        with ExitStack() as stack:
            if next(runs):  # the recomputation comes after the forward's scopes have closed
                for scope in scopes:
                    stack.enter_context(scope())
            stack.enter_context(using_row(state.spec, attention))
            return forward(*inputs, **kwargs)

    def pack(x: Tensor) -> Handle:
        return keep(x) if id(x) == hidden else _in_place(x)

    with saved_tensors_hooks(pack, lambda handle: handle()) if store else nullcontext():
        return checkpoint(run, *args, use_reentrant=False)
