"""RMSNorm of rows (rows, C), with an optional gate. A program takes ROWS whole rows at a time.

GATE is "" for none, "silu" or "sigmoid" for one after the norm, and "silu first" for one before it.
"""

import triton
import triton.language as tl


@triton.jit
def _gate(z: tl.tensor, GATE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The gate's value and slope."""
    value = tl.sigmoid(z)
    slope = value * (1 - value)
    if GATE != "sigmoid":
        slope = value + z * slope
        value = z * value
    return value, slope


@triton.jit(do_not_specialize=["rows"])
def forward(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    GATE: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < C)
    y = tl.load(x + row * x_stride + column, inside, 0).to(tl.float32)
    if GATE != "":
        opening, _ = _gate(tl.load(gate + row * gate_stride + column, inside, 0).to(tl.float32), GATE)
    if GATE == "silu first":
        y *= opening
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / C + EPS)
    if weight is not None:
        y *= tl.load(weight + column, column < C, 0).to(tl.float32) + OFFSET
    if GATE == "silu" or GATE == "sigmoid":
        y *= opening
    tl.store(out + row * C + column, y, inside)


@triton.jit(do_not_specialize=["rows"])
def backward(
    grad: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    dgate: tl.tensor,
    dweights: tl.tensor,
    rows: tl.tensor,
    grad_stride: tl.tensor,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    GATE: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program adds up the weight's gradient over its rows, into its own row of `dweights`."""
    column = tl.arange(0, COLUMNS)[None, :]
    gain = 1.0
    if weight is not None:
        gain = tl.load(weight + column, column < C, 0).to(tl.float32) + OFFSET
    dweight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & (column < C)
        given = tl.load(x + row * x_stride + column, inside, 0).to(tl.float32)
        dy = tl.load(grad + row * grad_stride + column, inside, 0).to(tl.float32)
        normed = given
        if GATE != "":
            opening, slope = _gate(tl.load(gate + row * gate_stride + column, inside, 0).to(tl.float32), GATE)
        if GATE == "silu first":
            normed = given * opening
        scale = tl.rsqrt(tl.sum(normed * normed, 1, keep_dims=True) / C + EPS)
        normed *= scale
        if GATE == "silu" or GATE == "sigmoid":
            tl.store(dgate + row * C + column, dy * normed * gain * slope, inside)
            dy *= opening
        dweight += dy * normed
        dy *= gain
        dy = (dy - normed * (tl.sum(dy * normed, 1, keep_dims=True) / C)) * scale
        if GATE == "silu first":
            tl.store(dgate + row * C + column, dy * given * slope, inside)
            dy *= opening
        tl.store(dx + row * C + column, dy, inside)
    if dweights is not None:
        tl.store(dweights + tl.program_id(0) * C + column, tl.sum(dweight, 0, keep_dims=True), column < C)
