"""Each number format, against a search through all of its values."""

import pytest
import torch

from shardwright.config.recipe import SCHEMES
from shardwright.config.rounding import Rounding
from shardwright.formats.encoding import Encoding, Parts
from shardwright.formats.matrices import Grid
from shardwright.formats.numbers import FORMATS, Format, Scaling, format_of

GROUP = 16


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def plainly_rounded(x, values, scales, zeros):
    """The nearest of (value - zero) * scale."""
    allowed = values[values.isfinite()] - zeros[..., None]
    best = ((x / scales)[..., None].double() - allowed).abs().argmin(-1, keepdim=True)
    return allowed.expand(*x.shape, -1).gather(-1, best)[..., 0] * scales


def fitted(format, groups, scaling):
    """Scales that cover 0.8 of each group's range, so that some values are clipped."""
    least, greatest = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    return format.fit(0.8 * least, 0.8 * greatest, scaling)


@pytest.fixture(params=[*FORMATS, "only a table"])
def name(request, monkeypatch):
    monkeypatch.setitem(FORMATS, "only a table", Format(torch.tensor([0.0, 3, -1, 1, -3])))
    return request.param


def test_a_format_rounds_to_its_nearest_value_and_reads_back_what_it_packs(name):
    format, groups = FORMATS[name], noise(6, 3, 7)
    scales, zeros = fitted(format, groups, Scaling(Rounding(), torch.bfloat16))
    expected = plainly_rounded(groups, format.values, scales, zeros)
    assert torch.equal(format.fake_quantize(groups, scales, zeros), expected)

    codes = format.encode(format.round_(groups / scales, format.bounds(zeros)) + zeros)
    assert torch.equal((format.decode(codes) - zeros) * scales, expected)

    encoding, decoded = Encoding(name, 21, 7, torch.bfloat16), torch.empty(6, 21)
    points = None if format.symmetric else format.encode(zeros[..., 0])
    encoding.decode(encoding.join(Parts(codes.flatten(1), scales[..., 0].bfloat16(), points)), decoded)
    assert torch.equal(decoded, expected.flatten(1))


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "W8A16", "FP8", "NVFP4", "MXFP4"])
def test_a_layer_trains_through_its_rounding_as_by_the_plain_straight_through_estimator(scheme):
    rounding, weight, x = SCHEMES[scheme][0], noise(5, 3 * GROUP), noise(9, 3 * GROUP, seed=1)
    format, scaling = format_of(rounding), Scaling.of([weight], rounding, torch.bfloat16)
    scales, zeros = fitted(format, weight.view(5, 3, GROUP), scaling)
    rounded = plainly_rounded(weight.view(5, 3, GROUP), format.values, scales, zeros).flatten(1)
    grid = Grid(scales[..., 0].requires_grad_(), zeros[..., 0], (1, GROUP), scaling)

    ours, plain = weight.clone().requires_grad_(), weight.clone().requires_grad_()
    used = grid.fake_quantize(ours)
    for matrix in (used, plain + (rounded - plain).detach()):
        (x @ matrix.T / 8).tanh().square().sum().backward()
    torch.testing.assert_close(ours.grad, plain.grad)
    assert ours.grad.all()
    assert grid.scales.grad is None
    # What would be saved is what the forward used.
    assert torch.equal(used, rounded)
    assert torch.equal(used, grid.values(grid.nearest(weight)))
