"""The loss of a batch and its gradient, and the gradient's norm."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.parallel.attention.kernels import wide
from shardwright.parallel.laid_out import LaidOut
from shardwright.runtime import collectives, control, private
from shardwright.runtime.logs import log
from shardwright.step import shares
from shardwright.step.passes import Route, Stage
from shardwright.step.scoring import label_scores
from shardwright.step.shares import FILLER, MicroBatch, Work


def forward_backward(state: LaidOut, batch: Any, micro_batch_size: int | None = None, local: bool = False) -> Tensor:
    work = shares.divide("sw.forward_backward", state, batch, micro_batch_size, local)
    if not torch.is_grad_enabled():
        raise ShardwrightError(
            "sw.forward_backward was called with gradients off; for a loss alone, use sw.token_logprobs"
        )
    if not work.trainable:
        raise ShardwrightError("no parameter of the model needs a gradient; load it with trainable=True")
    if not work.labelled:
        log.warning("the batch has no labelled token, so its loss and gradient are zero")
    return run(state, work)


def run(state: LaidOut, work: Work) -> Tensor:
    """Every rank's loss is its part of the whole batch's mean, so gradients are only ever summed."""
    mesh = state.mesh
    total = torch.zeros((), dtype=wide(state.options.dtype), device=mesh.device)

    def finish(micro: MicroBatch, hidden: Tensor) -> Tensor:
        loss = label_scores(state, micro, hidden, factor=-1 / max(1, work.labelled))
        total.add_(loss.detach() * (mesh.tensor.index == 0))
        return loss

    route = _router_loss(state, work, total) if state.routers else None
    with _summed_across_stages(state):
        Stage(state, finish, route).forward_backward(work.micro_batches)
    return collectives.all_reduce(total, mesh.world).wait()


def _router_loss(state: LaidOut, work: Work, total: Tensor) -> Route:
    mesh, routers = state.mesh, state.routers
    assert routers is not None
    pieces = mesh.layout.between_blocks
    counts_here = mesh.tensor.index < pieces  # under plain tp, the ranks route the same tokens
    tally = torch.zeros(routers.experts + 1, dtype=total.dtype, device=mesh.device)

    def real(micro: MicroBatch) -> Tensor:
        return micro.on_device((micro.tokens != FILLER).reshape(pieces, -1)[mesh.tensor.index % pieces]).to(total.dtype)

    def count(micro: MicroBatch, logits: list[Tensor]) -> None:
        tally.add_(routers.tally(logits, real(micro)) * counts_here)

    # The first backward needs the tally of the whole batch, which may take a pass of its own.
    at_once = len(work.micro_batches) == mesh.pipeline.size == 1
    if not at_once:
        with torch.no_grad():
            Stage(state, lambda _, hidden: hidden.new_empty(0), count).forward_only(work.micro_batches)
        collectives.all_reduce(tally, mesh.world).wait()

    def route(micro: MicroBatch, logits: list[Tensor]) -> Tensor:
        if at_once:
            count(micro, logits)
            collectives.all_reduce(tally, mesh.world).wait()
        loss = routers.loss(logits, real(micro), tally)
        total.add_(loss.detach() * counts_here)
        return loss

    return route


@contextmanager
def _summed_across_stages(state: LaidOut) -> Iterator[None]:
    """A weight that is tied across stages gets a part of its gradient on each. Earlier gradients are set aside."""
    tied = [(w, w.stages, w.parameter.grad) for w in state.weights if w.stages and w.parameter.requires_grad]
    for weight, _, _ in tied:
        weight.parameter.grad = None
    yield
    for weight, stages, earlier in tied:
        grad = weight.parameter.grad
        local = torch.zeros_like(private.local(weight.parameter)) if grad is None else private.local(grad)
        local.copy_(collectives.all_reduce(local.to(state.mesh.device), stages).wait())
        weight.parameter.grad = weight.distributed(local if earlier is None else private.local(earlier).add_(local))


def gradient_norm(state: LaidOut) -> Tensor:
    device = state.mesh.device
    grads = [private.local(w.parameter.grad) for w in state.weights if w.is_first_copy and w.parameter.grad is not None]
    square = torch.zeros((), dtype=wide(state.options.dtype), device=device)
    if device.type == "cpu" or state.options.cpu_offload:
        # Row by row: the CPU's one long float32 sum loses four digits on an embedding.
        square += sum(torch.linalg.vector_norm(grad, dim=-1).double().square().sum() for grad in grads)
    elif grads:
        square += torch.nn.utils.get_total_norm(grads).square()
    return collectives.all_reduce(square, state.mesh.world).wait().sqrt()


def clip_grad_norm(state: LaidOut, max_norm: float) -> Tensor:
    if not max_norm > 0:
        raise ShardwrightError(f"max_norm is {max_norm}; give a number above zero, or float('inf') for the norm alone")
    # A loop that has settled into step, clip, step needs no message to tell that all ranks are here.
    if list(state.recent_calls)[-2:] != ["sw.clip_grad_norm", "sw.forward_backward"]:
        control.gather("sw.clip_grad_norm", None)
    state.recent_calls.append("sw.clip_grad_norm")
    norm = gradient_norm(state)
    norm = norm.cpu() if state.options.cpu_offload else norm
    # On the CPU the norm is at hand, and usually says that there is nothing to do.
    if max_norm != float("inf") and not (norm.is_cpu and norm + 1e-6 <= max_norm):
        grads = [private.local(w.parameter.grad) for w in state.weights if w.parameter.grad is not None]
        private.scale_all(grads, (max_norm / (norm + 1e-6)).clamp(max=1))
    return norm
