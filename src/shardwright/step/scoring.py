"""Log-probabilities and logits of a batch, put back in its own order."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.kernels.attention.tiled import wide
from shardwright.kernels.loss import Weights
from shardwright.parallel.compat import guards
from shardwright.parallel.state import ParallelState
from shardwright.runtime.comm import collectives, control, mappings
from shardwright.step import shares
from shardwright.step.batch import Batch
from shardwright.step.schedule import Schedule
from shardwright.step.shares import MicroBatch, Work


def label_scores(
    state: ParallelState, micro: MicroBatch, hidden: Tensor, weights: Weights | None = None, temperature: float = 1.0
) -> Tensor:
    """Returns each label's log-probability, or with `weights` the sum of their losses. Other tokens cost nothing."""
    return state.head.label_scores(micro.labelled(hidden), micro.column(micro.batch.targets), weights, temperature)


def all_scores(state: ParallelState, work: Work, temperature: float = 1.0) -> list[Tensor]:
    """Runs the micro-batches, and returns the `label_scores` of each on the last stage."""
    return Schedule(state, partial(label_scores, state, temperature=temperature)).forward_only(work.micro_batches)


def places(state: ParallelState, batch: Batch) -> np.ndarray:
    """Returns where each token's result stands in the flattened table: at its label, or as its document's row."""
    return batch.documents if state.head.pools else batch.label_places


def table_of(state: ParallelState, work: Work, found: list[Tensor]) -> Tensor:
    """Puts the results of `all_scores` in one table on every rank: (B, L), or for a classifier (documents, labels)."""
    mesh, pools = state.mesh, state.head.pools
    shape = (int(work.batch.starts.sum()), state.head.outputs) if pools else work.batch.shape
    table = torch.zeros(shape if pools else math.prod(shape), dtype=wide(state.options.dtype), device=mesh.device)
    for micro, scores in zip(work.micro_batches, found, strict=False):
        table = table.index_copy(0, micro.column(places(state, work.batch)), scores)
    holders = mesh.group("pp", "ring", "ulysses", *(() if work.local else ("ddp", "fsdp")))
    return mappings.reduce_from_tensor_parallel(table.view(shape), holders)


def token_logprobs(
    state: ParallelState, batch: Any, local: bool = False, micro_batch_size: int | None = None, temperature: float = 1.0
) -> Tensor:
    """Returns each label's log-probability in that label's place, and 0 elsewhere: (B, L), on every rank.

    For a classifier it returns the scores.
    """
    work, mesh = shares.divide("sw.token_logprobs", state, batch, micro_batch_size, local), state.mesh
    if mesh.pipeline.size > 1 and torch.is_grad_enabled() and work.trainable:
        raise ShardwrightError(
            "sw.token_logprobs has no gradient under pp; call it under torch.no_grad(), "
            "or give your loss to sw.forward_backward(model, batch, loss_fn=...)"
        )
    table = table_of(state, work, all_scores(state, work, temperature))
    guards.verify_at_backward(state, table)
    return table


@torch.no_grad()
def logits(state: ParallelState, batch: Any, micro_batch_size: int | None = None) -> Tensor:
    """Returns the whole logits on every rank: (B, L, V) with 0 at padding, or a classifier's (documents, labels)."""
    work, own = shares.divide("sw.logits", state, batch, micro_batch_size), state.head.own
    if state.head.pools:
        return table_of(state, work, all_scores(state, work)).to(state.options.dtype)
    table = torch.zeros(*work.batch.shape, state.head.outputs, dtype=state.options.dtype, device=state.mesh.device)

    def finish(micro: MicroBatch, hidden: Tensor) -> Tensor:
        slots, tokens = micro.slots(labelled=False)
        values = state.head.logits(hidden[micro.on_device(slots)])
        table.flatten(0, 1)[micro.on_device(work.batch.places[tokens]), own.start : own.stop] = values.to(table.dtype)
        return table

    Schedule(state, finish).forward_only(work.micro_batches)
    return collectives.all_reduce(table, state.mesh.world).wait()


@torch.no_grad()
def summed_loss(state: ParallelState, batch: Any, micro_batch_size: int | None = None) -> tuple[float, int]:
    """Returns the cross-entropy summed over the batch's labels, and their count."""
    work, mesh = shares.divide("scoring", state, batch, micro_batch_size), state.mesh
    mine = -sum(float(scores.cpu().double().sum()) for scores in all_scores(state, work) if mesh.tensor.index == 0)
    return sum(control.gather("scoring", mine)), work.labelled


@torch.no_grad()
def document_sums(state: ParallelState, batch: Any, micro_batch_size: int | None = None) -> np.ndarray:
    """Returns the log-probability of each document's labels, or a reward model's score of it, in float64."""
    work = shares.divide("scoring", state, batch, micro_batch_size)
    mine = np.zeros(int(work.batch.starts.sum()))
    for micro, scores in zip(work.micro_batches, all_scores(state, work), strict=False):
        if state.mesh.tensor.index == 0:
            np.add.at(mine, work.batch.documents[micro.labelled_tokens], scores.cpu().double().numpy().ravel())
    return np.sum(control.gather("scoring", mine), 0)
