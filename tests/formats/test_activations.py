"""Our rounding of activations, against that of compressed-tensors."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, compute_dynamic_scales_and_zp, generate_gparam

from shardwright.config.recipe import SCHEMES
from shardwright.config.rounding import Rounding
from shardwright.formats.activations import Rounder

ROUNDINGS = {name: inputs for name, (_, inputs) in SCHEMES.items() if inputs} | {
    "static with a zero point": Rounding(8, symmetric=False, strategy="tensor"),
    "dynamic with zero points": Rounding(8, symmetric=False, strategy="token", dynamic=True),
    "MXFP8": Rounding(8, floating=True, size=32, dynamic=True, exponents=True),
}


def rounded_by_both(name):
    """Some activations, our rounder for them, and their values as the library rounds them."""
    rounding, arguments = ROUNDINGS[name], QuantizationArgs(**ROUNDINGS[name].arguments())
    noise = torch.randn(2, 2, 40, 256, generator=torch.Generator().manual_seed(0))
    x = noise[0] * (2 * noise[1, ..., :1]).exp()
    x[0, 0, :128], ends = 0, (x[0].min(), x[0].max())  # the second row may pass them
    factor = generate_gparam(*ends) if rounding.strategy == "tensor_group" else None
    scales = (
        compute_dynamic_scales_and_zp(x, arguments, None, factor)
        if rounding.dynamic
        else calculate_qparams(*ends, arguments)
    )
    return x, Rounder.calibrated(rounding, *ends, torch.float32), fake_quantize(x, *scales, arguments, factor)


@pytest.mark.parametrize("name", ROUNDINGS)
def test_every_value_is_the_librarys(name):
    x, rounder, expected = rounded_by_both(name)
    assert not torch.equal(x, expected)
    assert torch.equal(rounder(x), expected)


@pytest.mark.parametrize("name", ROUNDINGS)
def test_the_gradient_passes_straight_through_and_not_into_dynamic_scales(name):
    x, rounder, expected = rounded_by_both(name)
    rounded = rounder(x.requires_grad_())
    rounded.sin().sum().backward()
    assert torch.equal(rounded, expected)
    assert torch.equal(x.grad, expected.cos())
