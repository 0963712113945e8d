import pytest
import torch

from shardwright.kernels import grouped, matmul
from tests.support.equal import assert_close


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
@pytest.mark.parametrize("transposed", [False, True])
def test_groups_that_are_padded_for_onednn_have_the_plain_products_and_gradients(monkeypatch, transposed):
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: True)
    monkeypatch.setattr(matmul, "SMALLEST", 1)
    torch.manual_seed(0)
    sizes = [5, 0, grouped.ROWS, grouped.ROWS + 1]
    x, grad = torch.randn(sum(sizes), 6, requires_grad=True), torch.randn(sum(sizes), 10)
    weights = (torch.randn(4, 10, 6).mT if transposed else torch.randn(4, 6, 10)).requires_grad_()
    ours = grouped.Groups(torch.tensor(sizes).cumsum(0, dtype=torch.int32)).product(x, weights)
    plain = torch.cat([rows @ weight for rows, weight in zip(x.split(sizes), weights, strict=True)])
    found, expected = ([y, *torch.autograd.grad(y, (x, weights), grad)] for y in (ours, plain))
    for name, a, b in zip(("output", "x", "weights"), found, expected, strict=True):
        assert_close(a, b, name)
