import pytest
import torch

from shardwright.kernels import grouped, matmul
from shardwright.runtime.environment import KERNEL_CACHES
from tests.support.equal import assert_close

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
SIZES = [5, 0, 1, 32, 33, grouped.BLOCK - 1, grouped.BLOCK, grouped.BLOCK + 1, 0, 3 * grouped.BLOCK + 40]
EACH_TYPE = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


@pytest.fixture(autouse=True)
def onednn(monkeypatch):
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: True)
    monkeypatch.setattr(matmul, "_is_fast_at_bfloat16", lambda: True)
    monkeypatch.setattr(matmul, "SMALLEST", 1)
    torch.manual_seed(0)


def product(x, weights, sizes):
    return grouped.Groups(torch.tensor(sizes).cumsum(0, dtype=torch.int32)).product(x, weights)


def plain(x, weights, sizes):
    return torch.cat([rows @ weight for rows, weight in zip(x.split(sizes), weights, strict=True)])


@EACH_TYPE
@pytest.mark.parametrize("transposed", [False, True])
def test_groups_that_are_padded_for_onednn_have_the_exact_products_and_gradients_rounded_once(dtype, transposed):
    """Sums of small integers are exact in float32, in any order, and too long for bfloat16."""
    shapes = (sum(SIZES), 6), (len(SIZES), 10, 6) if transposed else (len(SIZES), 6, 10), (sum(SIZES), 10)
    x, stored, grad = (torch.randint(-20, 20, shape).to(dtype) for shape in shapes)

    def results(function, dtype):
        a, b = (given.to(dtype).requires_grad_() for given in (x, stored))
        out = function(a, b.mT if transposed else b, SIZES)
        return out, *torch.autograd.grad(out, (a, b), grad.to(dtype))

    for ours, exact in zip(results(product, dtype), results(plain, torch.float64), strict=True):
        assert torch.equal(ours, exact.to(dtype))


@EACH_TYPE
def test_the_kernels_for_groups_of_every_size_fill_at_most_a_third_of_onednns_cache(monkeypatch, dtype):
    shapes = set()
    monkeypatch.setattr(matmul, "product", lambda a, b: shapes.add((a.shape, b.shape)) or a @ b)
    monkeypatch.setattr(grouped, "_multiply", lambda into, a, b: into.copy_(matmul.product(a, b)))
    sizes = list(range(1, 2 * grouped.BLOCK + 1))
    x, weights = (torch.ones(shape, dtype=dtype, requires_grad=True) for shape in ((sum(sizes), 2), (len(sizes), 2, 3)))
    product(x, weights, sizes).sum().backward()
    assert len(grouped.HEIGHTS) < len(shapes) <= int(KERNEL_CACHES["ONEDNN_PRIMITIVE_CACHE_CAPACITY"]) / 3


@EACH_TYPE
def test_decoding_pads_no_group(monkeypatch, dtype):
    monkeypatch.setattr(grouped, "pad", None)
    sizes = [3, 0, 40, 7]
    x, weights = torch.randn(sum(sizes), 6).to(dtype), torch.randn(len(sizes), 6, 10).to(dtype).requires_grad_()
    with torch.no_grad():
        assert_close(product(x, weights, sizes), plain(x, weights, sizes), "output")
