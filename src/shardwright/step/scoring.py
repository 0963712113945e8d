"""Log-probabilities and logits of a batch, put back in its own order."""

from typing import Any

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.kernels.attention.tiled import wide
from shardwright.parallel import guards
from shardwright.parallel.state import ParallelState
from shardwright.runtime.comm import collectives, control, mappings
from shardwright.step import loss, shares
from shardwright.step.schedule import Schedule
from shardwright.step.shares import MicroBatch


def label_scores(
    state: ParallelState, micro: MicroBatch, hidden: Tensor, weights: float | Tensor | None = None
) -> Tensor:
    """Each label's log-probability, or their sum times `weights`. The head runs on labelled tokens alone."""
    slots, tokens = micro.slots(labelled=True)
    return loss.score(
        state, hidden.index_select(0, micro.on_device(slots)), micro.on_device(micro.batch.targets[tokens]), weights
    )


def token_logprobs(state: ParallelState, batch: Any, local: bool = False) -> Tensor:
    work, mesh = shares.divide("sw.token_logprobs", state, batch, local=local), state.mesh
    if mesh.pipeline.size > 1 and torch.is_grad_enabled() and work.trainable:
        raise ShardwrightError(
            "sw.token_logprobs has no gradient under pp; call it under torch.no_grad(), "
            "or train with sw.forward_backward"
        )
    rows, length = work.batch.shape
    table = torch.zeros(rows * length, dtype=wide(state.options.dtype), device=mesh.device)
    found = Schedule(state, lambda micro, hidden: label_scores(state, micro, hidden)).forward_only(work.micro_batches)
    for micro, scores in zip(work.micro_batches, found, strict=False):
        labels = micro.slots(labelled=True)[1] + 1  # a target is the label of the next token
        table = table.index_copy(0, micro.on_device(work.batch.places[labels]), scores)
    holders = mesh.group("pp", "ring", "ulysses", *(() if local else ("ddp", "fsdp")))
    table = mappings.reduce_from_tensor_parallel(table, holders)
    guards.verify_at_backward(state, table)
    return table.view(rows, length)


@torch.no_grad()
def logits(state: ParallelState, batch: Any) -> Tensor:
    work, own, head = shares.divide("sw.logits", state, batch), state.own_vocabulary, state.spec.head
    table = torch.zeros(*work.batch.shape, state.vocabulary, dtype=state.options.dtype, device=state.mesh.device)

    def finish(micro: MicroBatch, hidden: Tensor) -> Tensor:
        slots, tokens = micro.slots(labelled=False)
        assert state.trunk.transform is not None
        values = state.trunk.transform(head(hidden[micro.on_device(slots)].to(head.weight.dtype)))
        table.flatten(0, 1)[micro.on_device(work.batch.places[tokens]), own.start : own.stop] = values.to(table.dtype)
        return table

    Schedule(state, finish).forward_only(work.micro_batches)
    return collectives.all_reduce(table, state.mesh.world).wait()


@torch.no_grad()
def summed_loss(state: ParallelState, batch: Any, micro_batch_size: int | None = None) -> tuple[float, int]:
    """The cross-entropy summed over the batch's labels, and their count."""
    work, mesh = shares.divide("scoring", state, batch, micro_batch_size), state.mesh
    found = Schedule(state, lambda micro, hidden: label_scores(state, micro, hidden)).forward_only(work.micro_batches)
    mine = -sum(float(scores.cpu().double().sum()) for scores in found if mesh.tensor.index == 0)
    return sum(control.gather("scoring", mine)), work.labelled
