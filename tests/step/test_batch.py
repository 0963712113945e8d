"""A batch's columns follow their tokens through every layout."""

from unittest.mock import patch

import pytest
import torch

import shardwright as sw
from shardwright.config.layout import RANK_AXES
from shardwright.kernels import loss
from shardwright.parallel.state import state_of
from shardwright.step import shares, training
from shardwright.step.batch import Batch
from shardwright.step.objectives import ByTokens
from tests.support import objectives, oracle, tiny
from tests.support.equal import assert_close, assert_gradients, assert_step, ranks_of

COLUMNS = ("advantages", "sampled")


def clipped(logprobs, advantages, sampled):
    ratio = (logprobs - sampled).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


CLIPPED = ByTokens(clipped, COLUMNS)


def policy_gradient(reference, batch):
    """Columns for which some ratios are clipped and some are not; and by the oracle, their loss and its gradients."""
    logprobs = oracle.run(reference, batch).logprobs
    advantages, noise = torch.randn(2, *logprobs.shape, generator=torch.Generator().manual_seed(0))
    columns, labelled = {"advantages": advantages, "sampled": logprobs.float() + noise / 4}, logprobs != 0

    def mean(table):
        return clipped(table, **columns)[labelled].mean()

    return columns, mean(logprobs), oracle.run(reference, batch, mean)


PAIRS = [pytest.param(layout, marks=pytest.mark.thorough) for layout in ("ring=2,ulysses=2", "pp=2,tpsp=2")]


@pytest.mark.parametrize("layout", [*(f"{axis}=2" for axis in RANK_AXES), *PAIRS])
@pytest.mark.sample(2)
def test_a_loss_of_each_tokens_columns_is_exact_in_one_pass(on_ranks, folder_of, layout):
    def main(folder):
        model, reference, forwards = sw.load(folder, layout, "float32"), oracle.load(folder), []
        model.register_forward_pre_hook(lambda *_: forwards.append(None))
        unequal = tiny.packed(((96,), (96,), (8,) * 12, (8,) * 12))  # its rows are dealt in another order
        for batch, size in [(tiny.padded(), 1), (unequal, None), (objectives.forked(), 2), (objectives.forked(), 7)]:
            columns, value, expected = policy_gradient(reference, batch)
            model.zero_grad()
            forwards.clear()
            with patch.dict(loss.CHUNK_LIMITS, cpu=(1, 1)):
                found = training.forward_backward(state_of(model), batch | columns, size, objective=CLIPPED)
            assert_close(found, value, "loss")
            assert_gradients(model, expected)
            assert len(forwards) == len(shares.divide("test", state_of(model), batch, size).micro_batches)

    on_ranks(ranks_of(layout), main, folder_of())


@pytest.mark.parametrize("family", ["gemma2", "bloom"])
def test_columns_follow_joined_batches_to_a_head_that_must_be_called(folder_of, family):
    model, batch = sw.load(folder_of(family), dtype="float32"), objectives.forked()
    model.lm_head.register_forward_hook(lambda *_: None)
    columns, value, expected = policy_gradient(oracle.load(folder_of(family)), batch)
    parts = [{name: x[rows] for name, x in (batch | columns).items()} for rows in (slice(3), slice(3, None))]
    joined = Batch.joined([Batch.read(part, state_of(model), COLUMNS) for part in parts])
    assert_close(training.forward_backward(state_of(model), joined, objective=CLIPPED), value, "loss")
    assert_gradients(model, expected)


@pytest.mark.parametrize(
    ("given", "message"), [({}, "advantages is not a table"), ({"advantages": [1.0]}, "must be that of input_ids")]
)
def test_a_column_needs_a_value_for_each_token(folder_of, given, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        Batch.read(tiny.plain() | given, state_of(sw.load(folder_of())), ["advantages"])


def test_ranks_whose_columns_differ_are_refused(on_ranks, folder_of):
    def main(folder):
        model, batch, rank = sw.load(folder, "fsdp", "float32"), tiny.plain(2), float(torch.distributed.get_rank())
        columns = dict.fromkeys(COLUMNS, torch.full(batch["input_ids"].shape, rank))
        with pytest.raises(sw.ShardwrightError, match="different batch"):
            sw.forward_backward(model, Batch.read(batch | columns, state_of(model), COLUMNS))
        assert_step(model, oracle.load(folder), batch)

    on_ranks(2, main, folder_of())
