import numpy as np
import pytest

import shardwright as sw
from shardwright.parallel.state import state_of
from shardwright.step import balancing, shares
from tests.support import equal, oracle, tiny


@pytest.mark.parametrize(("ranks", "size", "rows"), [(2, 1, 6), (2, 2, 7), (3, 4, 11), (4, 2, 5)])
def test_every_row_is_dealt_once(ranks, size, rows):
    dealt = balancing.order(np.arange(rows, dtype=float)[::-1] ** 3, ranks, size)
    assert sorted(dealt) == list(range(rows))


def test_rows_of_one_cost_keep_their_order():
    assert balancing.order(np.ones(8), 2, 2) is None


@pytest.mark.parametrize("size", [None, 1])
def test_rows_of_one_length_are_shared_by_their_attention_and_give_the_same_gradients(on_ranks, folder_of, size):
    batch, folder = tiny.packed(((96,), (96,), (8,) * 12, (8,) * 12)), folder_of()

    def main():
        model = sw.load(folder, "fsdp", "float32")
        micro_batches = shares.divide("test", state_of(model), batch, size).micro_batches
        sw.forward_backward(model, batch, size)
        grads = {name: equal.whole(p.grad) for name, p in model.named_parameters()}
        return [len(one.batch.lengths(one.span)) for one in micro_batches], sw.logits(model, batch), grads

    expected = oracle.run(oracle.load(folder), batch)
    for documents, logits, grads in on_ranks(2, main):
        assert documents == ([1, 12] if size else [13])
        equal.assert_close(logits, expected.logits, "logits")
        for name, grad in grads.items():
            equal.assert_close(grad, expected.grads[name], name, floor=1e-7 * expected.norm)
