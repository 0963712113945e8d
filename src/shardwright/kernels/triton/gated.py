"""A gated activation of rows (rows, C), times a weight for each row. A program walks along ROWS rows.

    g = min(gate, LIMIT)
    out = g * sigmoid(ALPHA * g + CUBIC * g^3) * (clamp(up, -LIMIT, LIMIT) + SHIFT) * weight

`gate` and `up` have the same strides, and so have their gradients. STEP is 2 where they are interleaved.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def forward(
    gate: tl.tensor,
    up: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    ALPHA: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    STEP: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    weight = 1.0
    if weights is not None:
        weight = tl.load(weights + row, row < rows, 0).to(tl.float32)
    for start in range(0, C, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < C)
        g = tl.load(gate + row * stride + column * STEP, inside, 0).to(tl.float32)
        u = tl.load(up + row * stride + column * STEP, inside, 0).to(tl.float32)
        if LIMIT is not None:
            g = tl.where(g > LIMIT, LIMIT, g)
            u = tl.where(u > LIMIT, LIMIT, tl.where(u < -LIMIT, -LIMIT, u))
        y = g * tl.sigmoid(g * (ALPHA + CUBIC * g * g)) * (u + SHIFT) * weight
        tl.store(out + row * C + column, y, inside)


@triton.jit(do_not_specialize=["rows"])
def backward(
    grad: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    weights: tl.tensor,
    dgate: tl.tensor,
    dup: tl.tensor,
    dweights: tl.tensor,
    rows: tl.tensor,
    grad_stride: tl.tensor,
    stride: tl.tensor,
    out_stride: tl.tensor,
    ALPHA: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    STEP: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    dweight = tl.zeros((ROWS, COLUMNS), tl.float32)
    if weights is not None:
        weight = tl.load(weights + row, row < rows, 0).to(tl.float32)
    for start in range(0, C, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < C)
        dy = tl.load(grad + row * grad_stride + column, inside, 0).to(tl.float32)
        g = tl.load(gate + row * stride + column * STEP, inside, 0).to(tl.float32)
        u = tl.load(up + row * stride + column * STEP, inside, 0).to(tl.float32)
        if LIMIT is not None:
            g_is_cut, u_is_cut = g > LIMIT, tl.abs(u) > LIMIT
            g = tl.where(g_is_cut, LIMIT, g)
            u = tl.where(u > LIMIT, LIMIT, tl.where(u < -LIMIT, -LIMIT, u))
        u += SHIFT
        opening = tl.sigmoid(g * (ALPHA + CUBIC * g * g))
        if weights is not None:
            dweight += dy * g * opening * u
            dy *= weight
        dg = dy * u * opening * (1 + g * (1 - opening) * (ALPHA + 3 * CUBIC * g * g))
        du = dy * g * opening
        if LIMIT is not None:
            dg, du = tl.where(g_is_cut, 0, dg), tl.where(u_is_cut, 0, du)
        tl.store(dgate + row * out_stride + column * STEP, dg, inside)
        tl.store(dup + row * out_stride + column * STEP, du, inside)
    if weights is not None:
        tl.store(dweights + row, tl.sum(dweight, 1, keep_dims=True), row < rows)
