"""The loss of a batch and its gradient, and the gradient's norm."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.kernels.attention.tiled import wide
from shardwright.parallel.expert.balance import BalanceLoss
from shardwright.parallel.state import ParallelState
from shardwright.runtime import private
from shardwright.runtime.comm import collectives, control
from shardwright.runtime.logs import log
from shardwright.step import classification, shares
from shardwright.step.objectives import Objective
from shardwright.step.schedule import RouterFn, Schedule
from shardwright.step.shares import MicroBatch, Work


def forward_backward(
    state: ParallelState,
    batch: Any,
    micro_batch_size: int | None = None,
    local: bool = False,
    objective: Objective | None = None,
) -> Tensor:
    """Returns a batch's loss under an objective, by default the model's own, and adds its gradient to `.grad`.

    Every rank's loss is its part of the whole batch's, so gradients are only ever summed.
    """
    objective = objective or classification.usual(state)
    work = shares.divide(objective.name, state, batch, micro_batch_size, local, objective.models, objective.columns)
    if not torch.is_grad_enabled():
        raise ShardwrightError(
            "sw.forward_backward was called with gradients off; for a loss alone, use sw.token_logprobs"
        )
    if not work.trainable:
        raise ShardwrightError("no parameter of the model needs a gradient; load it with trainable=True")
    if not work.labelled:
        log.warning("the batch has no labelled token, so its loss and gradient are zero")
    total = torch.zeros((), dtype=wide(state.options.dtype), device=state.mesh.device)
    prepared = objective.prepare(state, work)

    def finish_fn(micro: MicroBatch, output: Tensor) -> Tensor:
        loss = prepared.finish(micro, output)
        if state.mesh.tensor.index == 0:  # its ranks all find the same loss
            total.add_(loss.detach())
        return loss

    router_fn = _router_loss(state, work, total)
    with _summed_across_stages(state), work.towers_last():
        Schedule(state, prepared.head, router_fn, finish_fn).forward_backward(work.micro_batches)
    return collectives.all_reduce(total, state.mesh.world).wait()


def _router_loss(state: ParallelState, work: Work, total: Tensor) -> RouterFn | None:
    if state.routers is None:
        return None
    balance = BalanceLoss(state.routers, state.mesh, total.dtype)

    def count(micro: MicroBatch, logits: list[Tensor]) -> None:
        balance.count(logits, micro.counts())

    # The first backward needs the counts of the whole batch, which may take a pass of their own.
    one_pass = len(work.micro_batches) == state.mesh.pipeline.size == 1
    if not one_pass:
        with torch.no_grad():
            Schedule(state, lambda _, hidden: hidden.new_empty(0), count).forward_only(work.micro_batches)
        balance.all_reduce()

    def router_fn(micro: MicroBatch, logits: list[Tensor]) -> Tensor:
        real = micro.counts()
        if one_pass:
            balance.count(logits, real)
            balance.all_reduce()
        loss = balance.loss(logits, real)
        if balance.is_counted_here:
            total.add_(loss.detach())
        return loss

    return router_fn


@contextmanager
def _summed_across_stages(state: ParallelState) -> Iterator[None]:
    """A weight that is tied across stages gets a part of its gradient on each. Earlier gradients are set aside."""
    tied = [(w, w.stages, w.parameter.grad) for w in state.params if w.stages and w.parameter.requires_grad]
    for weight, _, _ in tied:
        weight.parameter.grad = None
    try:
        yield
    except BaseException:
        for weight, _, earlier in tied:
            weight.parameter.grad = earlier
        raise
    for weight, stages, earlier in tied:
        grad = weight.parameter.grad
        local = torch.zeros_like(private.local(weight.parameter)) if grad is None else private.local(grad)
        local.copy_(collectives.all_reduce(local.to(state.mesh.device), stages).wait())
        weight.parameter.grad = weight.distributed(local if earlier is None else private.local(earlier).add_(local))


def zero_gradients(state: ParallelState) -> None:
    """Gives each trained parameter a gradient of zeros, with which an optimizer still follows its momentum."""
    for weight in (weight for weight in state.params if weight.parameter.requires_grad):
        weight.parameter.grad = weight.distributed(torch.zeros_like(weight.local))


def gradient_norm(state: ParallelState) -> Tensor:
    """Returns the norm of the whole model's gradient, counting each shard once over all ranks."""
    device = state.mesh.device
    grads = [private.local(w.parameter.grad) for w in state.params if w.is_first_copy and w.parameter.grad is not None]
    square = torch.zeros((), dtype=wide(state.options.dtype), device=device)
    if device.type == "cpu" or state.options.cpu_offload:
        # Row by row: the CPU's one long float32 sum loses four digits on an embedding.
        square += sum(torch.linalg.vector_norm(grad, dim=-1).double().square().sum() for grad in grads)
    elif grads:
        square += torch.nn.utils.get_total_norm(grads).square()
    return collectives.all_reduce(square, state.mesh.world).wait().sqrt()


def clip_grad_norm(state: ParallelState, max_norm: float) -> Tensor:
    """Scales the gradient down to a norm of at most `max_norm`, and returns the norm that it had."""
    if not max_norm > 0:
        raise ShardwrightError(f"max_norm is {max_norm}; give a number above zero, or float('inf') for the norm alone")
    # A loop that has settled into step, clip, step needs no message to tell that all ranks are here.
    if list(state.activity.recent_calls)[-2:] != ["sw.clip_grad_norm", "sw.forward_backward"]:
        control.gather("sw.clip_grad_norm", None)
    state.activity.recent_calls.append("sw.clip_grad_norm")
    norm = gradient_norm(state)
    norm = norm.cpu() if state.options.cpu_offload else norm
    # On the CPU the norm is at hand, and usually says that there is nothing to do.
    if max_norm != float("inf") and not (norm.is_cpu and norm + 1e-6 <= max_norm):
        grads = [private.local(w.parameter.grad) for w in state.params if w.parameter.grad is not None]
        private.scale_all(grads, (max_norm / (norm + 1e-6)).clamp(max=1))
    return norm
