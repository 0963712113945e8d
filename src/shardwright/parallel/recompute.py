"""Activation checkpointing: a block keeps its input, and on request attention's output. Both can wait on a shelf."""

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from shardwright.runtime.shelf import Kept
from shardwright.runtime.spill import Spill

Attended = tuple[Tensor, Tensor, list[Any]]  # output, log-sum-exp, and the kernels' states


class _Memo:
    def __init__(self, spill: Spill | None) -> None:
        self._spill, self._kept, self.calls = spill, list[tuple[Kept, Tensor, list[Any]]](), 0

    def recall(self, attend: Callable[[], Attended]) -> Attended:
        self.calls += 1
        if self.calls <= len(self._kept):
            take, lse, states = self._kept[self.calls - 1]
            return take(), lse, states
        out, lse, states = attend()
        self._kept.append((self._spill.put(out) if self._spill else out.detach().detach, lse, states))
        return out, lse, states


_memo: ContextVar[_Memo | None] = ContextVar("memo", default=None)


def remembered(attend: Callable[[], Attended]) -> Attended:
    """In a recomputation, what the same call gave in the forward, if that was kept."""
    memo = _memo.get()
    return attend() if memo is None else memo.recall(attend)


def checkpointed(run: Callable[..., Any], args: tuple[Any, ...], keep_attention: bool, spill: Spill | None) -> Any:
    memo = _Memo(spill) if keep_attention else None
    hidden = id(args[0]) if args else None  # the hooks live until the backward, and must not hold it

    def again(*inputs: Any) -> Any:
        token = _memo.set(memo)
        try:
            return run(*inputs)
        finally:
            _memo.reset(token)
            if memo is not None:
                memo.calls = 0

    def pack(x: Tensor) -> Kept:
        return spill.put(x) if spill and id(x) == hidden else x.detach().detach

    with saved_tensors_hooks(pack, lambda take: take()) if spill else nullcontext():
        return checkpoint(again, *args, use_reentrant=False)
