"""Rows that begin alike share that work, with the same result."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwright as sw
from shardwright.config.layout import RANK_AXES
from shardwright.families.mixers import recurrence
from shardwright.parallel.state import state_of
from shardwright.step import prefixes, shares
from shardwright.step.batch import Batch
from tests.support import objectives, published, tiny
from tests.support.equal import assert_equal, ranks_of


def computed(folder, layout="fsdp", training=False):
    """The share of the batch's tokens that the micro-batches hold."""
    state, batch = state_of(sw.load(folder, layout, "float32").train(training)), objectives.forked()
    found = shares.divide("test", state, batch, 7).micro_batches
    return sum(len(m.tree.tokens) if m.tree else len(m.span) for m in found) / sum(len(m.span) for m in found)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *(("llama", f"{axis}=2") for axis in RANK_AXES),
        ("gemma2", "ring=2"),  # windows and a cap
        ("gpt_oss", "ep=2"),  # sinks, and the routers' loss
        ("gpt2", "ulysses=2"),
        *(
            pytest.param(family, layout, marks=pytest.mark.thorough)
            for family in ("mistral", "mixtral")
            for layout in ("ring=3", "ring=2,ulysses=2", "ring=2,tpsp=2", "pp=2,odysseus=2")
        ),
    ],
)
def test_shared_work_gives_the_same_numbers(on_ranks, folder_of, family, layout):
    def main(folder):
        assert_equal(folder, layout, [objectives.forked()], 7, grad_checkpoint=family != "llama")
        return computed(folder, layout)

    assert max(on_ranks(ranks_of(layout), main, folder_of(family))) < 0.7


def test_a_loss_that_couples_rows_finds_them_in_their_own_order(on_ranks, folder_of):
    on_ranks(2, objectives.assert_loss_fn, folder_of(), "fsdp", [objectives.forked()])


@pytest.mark.parametrize("family", ["qwen3_5_text", "kimi_linear", "nemotron_h", "jamba", "lfm2"])
@pytest.mark.parametrize("layout", ["fsdp", "ring", "ulysses", "tpsp"])
@pytest.mark.sample(1)
def test_recurrent_and_convolution_state_goes_down_the_tree(on_ranks, family, layout):
    def main():
        with (
            patch.dict(recurrence.SEGMENT_TOKENS, cpu=7),
            patch.object(shares, "_placed", wraps=shares._placed) as placed,
        ):
            published.assert_equal(family, layout, objectives.forked(), 7, grad_checkpoint=layout == "ring")
        return any(call.args[3] for call in placed.call_args_list)

    assert any(on_ranks(2, main))


@pytest.mark.parametrize("family", ["bloom", "deepseek_v32", "llama4_text"])
def test_other_mixers_share_nothing(tmp_path, family):
    published.model(family).save_pretrained(tmp_path)
    assert computed(tmp_path) == 1
    published.assert_equal(family, "fsdp", objectives.forked())


def test_rows_share_nothing_while_they_drop_activations(folder_of):
    folder = folder_of("gpt2", resid_pdrop=0.3)
    assert computed(folder) < computed(folder, training=True) == 1


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.tuples(st.integers(3, 4), st.integers(1, 9)), min_size=1, max_size=7), min_size=2, max_size=8)
)
def test_a_token_is_computed_only_for_others_with_the_same_past(runs):
    documents = [[token for token, count in document for _ in range(count)] for document in runs]
    ids, positions = np.concatenate(documents), np.concatenate([np.arange(len(one)) for one in documents])
    batch = Batch(
        (1, len(ids)), ids, positions, ids, np.arange(len(ids)), positions == 0, 0 * ids, np.array([0, len(ids)])
    )
    if (tree := prefixes.tree(batch, range(len(ids)))) is None:
        return
    pasts, segments = {}, np.split(tree.tokens, np.cumsum(tree.lengths)[:-1])
    for segment, parent in zip(segments, tree.parents, strict=True):
        past = [] if parent < 0 else pasts[segments[parent][-1]]
        for token in segment:
            pasts[token] = past = [*past, ids[token]]
    assert [pasts[token] for token in tree.sources] == [
        one[:end] for one in documents for end in range(1, len(one) + 1)
    ]


def test_a_batch_without_alike_rows_is_left_as_it_is(folder_of):
    work = shares.divide("test", state_of(sw.load(folder_of())), tiny.plain(4), 2)
    assert [micro.tree for micro in work.micro_batches] == [None, None]
    assert torch.equal(torch.from_numpy(work.batch.ids), tiny.plain(4)["input_ids"].flatten())


def test_a_table_of_positions_that_counts_the_row_is_right_for_shared_prefixes():
    published.assert_equal("bart", "fsdp", objectives.forked(), 7)
