"""Tensors of more than 2^31 values, as a sequence of a million tokens has.

Only each kernel's last programs run, and only the last rows are ever touched, so the rest takes no memory.
"""

from unittest.mock import patch

import pytest
import torch

from shardwright.formats.encoding import DECODING
from shardwright.kernels import norm
from shardwright.kernels.attention.merge import MERGE
from shardwright.kernels.convolution import CONVOLUTION
from shardwright.kernels.criteria import CROSS_ENTROPY, IDENTITY, KL_DIVERGENCE
from shardwright.kernels.gated import GATED
from shardwright.kernels.rotary import ROTARY
from shardwright.runtime.comm.collectives import ALONE
from tests.fused import variants
from tests.simulated import interpreter
from tests.support.equal import assert_close

pytestmark = pytest.mark.simulated
WIDTH, LAST = 1024, 8
ROWS = (1 << 31) // WIDTH + 4 * LAST
NF4 = variants.encodings(WIDTH)[0]
GATED_NORM = norm.Norm(1e-5, 0, "silu")


def heads(x):
    return x.view(1, len(x), 8, -1).transpose(1, 2)


def merged(function, out, part):
    lse = torch.zeros(len(out), 1)
    return function(out[:, None], lse, part[:, None], lse + 1, slice(0, len(out)))[0][:, 0]


def decoded(function, out):
    rows = torch.empty(len(out), 2 * WIDTH, dtype=torch.uint8)[:, : NF4.width]
    rows[-3:] = DECODING.sample(lambda *sizes: torch.ones(sizes), NF4)[1]
    rows[-LAST:-3] = rows[-1]
    return function(NF4, rows, out)


def labels(x):
    return torch.full((len(x),), 5)


WEIGHT, TAPS = torch.linspace(-1, 1, WIDTH).bfloat16(), torch.linspace(-1, 1, WIDTH)[:, None].bfloat16()
BF16 = torch.bfloat16
# Each function, its inputs' types, whether they get gradients, and how it maps their rows to the result's.
CASES = [
    (norm.RMS_NORM, [BF16] * 2, True, lambda f, x, z: f(GATED_NORM, x, WEIGHT, z)),
    (GATED, [BF16] * 2, True, lambda f, gate, up: f(variants.SWIGLU, gate, up, None)),
    (CONVOLUTION, [BF16], True, lambda f, x: f(x, TAPS, None, True, None)),
    (
        ROTARY,
        [BF16],
        True,
        lambda f, x: f(heads(x), *torch.ones(2, 1, 1, len(x), 4, dtype=BF16)).transpose(1, 2).view(x.shape),
    ),
    (MERGE, [torch.float32, BF16], False, merged),
    (CROSS_ENTROPY, [BF16], False, lambda f, x: f(x, IDENTITY, labels(x), ALONE, True)[1]),
    (KL_DIVERGENCE, [BF16] * 2, False, lambda f, x, y: f(x, IDENTITY, y, IDENTITY, ALONE, True)[1]),
    (DECODING, [BF16], False, decoded),
]


def last_programs(executor, *args, **kwargs):
    """Runs only the last few programs along the grid's first axis."""
    builder, grid = interpreter.prepare().interpreter_builder, executor.grid
    executor.grid, skipped = (LAST, *grid[1:]), grid[0] - LAST
    set_size, set_index = builder.set_grid_dim, builder.set_grid_idx
    with (
        patch.object(builder, "set_grid_dim", lambda _, y, z: set_size(grid[0], y, z)),
        patch.object(builder, "set_grid_idx", lambda x, y, z: set_index(x + skipped, y, z)),
    ):
        last_programs.real(executor, *args, **kwargs)


@pytest.mark.parametrize(("function", "dtypes", "differentiable", "call"), CASES, ids=[c[0].name for c in CASES])
def test_the_last_rows_are_right(here, function, dtypes, differentiable, call):
    def results(form, rows):
        generator = torch.Generator().manual_seed(0)
        *inputs, grad = (torch.empty(rows, WIDTH, dtype=dtype) for dtype in (*dtypes, BF16))
        for x in (*inputs, grad):
            x[-LAST:] = torch.randn(LAST, WIDTH, generator=generator)
        out = call(form, *(x.requires_grad_(differentiable) for x in inputs))
        return [x[-LAST:].clone() for x in (out, *(torch.autograd.grad(out, inputs, grad) if differentiable else ()))]

    executor = interpreter.prepare().GridExecutor
    last_programs.real = executor.__call__
    with patch.object(executor, "__call__", last_programs), patch.object(norm, "BACKWARD_PROGRAMS", ROWS):
        found = results(function.fused, ROWS)
    for ours, theirs in zip(found, results(function.plain, LAST), strict=True):
        assert_close(ours, theirs, function.name, tolerance=1e-2)
