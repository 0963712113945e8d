import pytest
import torch

from shardwright.formats import stochastic

TYPES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", TYPES)
def test_every_value_that_the_type_holds_stays_bit_for_bit(dtype):
    every = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype)
    every = every[~every.isnan()]
    assert torch.equal(stochastic.rounded(every.float(), dtype, "x").view(torch.int16), every.view(torch.int16))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("start", [1.0, -0.25, 3e-6, 0.0])  # at powers of two, and among float16's subnormals
@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
def test_a_value_goes_to_a_neighbour_as_often_as_it_is_near_to_it(dtype, start, share):
    low = torch.tensor(start, dtype=dtype)
    high = torch.nextafter(low, torch.tensor(torch.inf, dtype=dtype))
    values = torch.lerp(low.double(), high.double(), share).float().expand(3 * stochastic.SLAB + 1)
    found = stochastic.rounded(values, dtype, "x")
    assert ((found == low) | (found == high)).all()
    assert float((found == high).float().mean()) == pytest.approx(share, abs=0.004)


def test_the_random_numbers_depend_on_the_name_and_the_index_alone(monkeypatch):
    values = torch.randn(300, 77)
    first = stochastic.rounded(values, torch.bfloat16, "a")
    monkeypatch.setattr(stochastic, "SLAB", 64)
    assert torch.equal(stochastic.rounded(values, torch.bfloat16, "a"), first)
    assert not torch.equal(stochastic.rounded(values, torch.bfloat16, "b"), first)
