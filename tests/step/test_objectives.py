"""The objective of docs/design.md's example, which couples rows."""

import pytest
import torch

import shardwright as sw
from shardwright.parallel.state import state_of
from shardwright.step import training
from shardwright.step.scoring import label_scores
from tests.support import oracle, tiny
from tests.support.equal import assert_gradients


def preference(logprobs):
    return -torch.nn.functional.logsigmoid(0.1 * (logprobs[0].sum() - logprobs[1].sum()))


def of_logprobs(loss_fn, model, batch):
    with torch.no_grad():
        table = sw.token_logprobs(model, batch)
    (weights,) = torch.autograd.grad(loss_fn(table.requires_grad_()), table)

    def objective(state, work):
        def loss(micro, hidden):
            labels = micro.slots(labelled=True)[1] + 1
            return label_scores(state, micro, hidden, weights.flatten()[work.batch.places[labels]])

        return loss

    return objective


@pytest.mark.parametrize("layout", ["pp", "ring", "tp"])
def test_a_loss_that_couples_rows_is_an_argument_of_the_step(on_ranks, folder_of, layout):
    def main(folder):
        model, batch = sw.load(folder, layout, "float32"), tiny.padded()
        training.forward_backward(state_of(model), batch, 2, objective=of_logprobs(preference, model, batch))
        assert_gradients(model, oracle.run(oracle.load(folder), batch, preference))

    on_ranks(2, main, folder_of())
