import pytest
import torch

import shardwright as sw
from shardwright.runtime.comm import collectives
from tests.support import equal, oracle, tiny


@pytest.mark.parametrize(("layout", "kind"), [("fsdp", "reduce_scatter"), ("ddp", "all_reduce")])
def test_gradients_can_be_summed_in_bfloat16(on_ranks, folder_of, layout, kind):
    def main(folder, reduce_dtype):
        model, before = sw.load(folder, layout, "float32", reduce_dtype=reduce_dtype), collectives.bytes_sent[kind]
        sw.forward_backward(model, tiny.plain(4), 1)
        sent = collectives.bytes_sent[kind] - before
        return sent, {name: equal.whole(p.grad) for name, p in model.named_parameters()}

    (whole, _), (half, grads) = (on_ranks(2, main, folder_of(), dtype)[0] for dtype in (None, "bfloat16"))
    expected = oracle.run(oracle.load(folder_of()), tiny.plain(4))
    assert half == pytest.approx(whole / 2, rel=0.01)
    for name, grad in grads.items():
        assert grad.dtype == torch.float32
        equal.assert_close(grad, expected.grads[name], name, floor=1e-7 * expected.norm, tolerance=2**-7)
