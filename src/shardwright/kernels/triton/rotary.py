"""The rotary embedding of x (B, H, T, D), into memory of the order (B, T, H, D). A program takes ROWS heads."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tokens"])
def turn(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    angle_stride: tl.tensor,
    BACKWARD: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Channel i < HALF turns with channel i + HALF. Those from 2 * HALF on are copied."""
    place, row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1).to(tl.int64)
    token, column = place // H, tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < HALF)
    x += row * row_stride + place % H * head_stride + token * token_stride + column
    out += (row * tokens * H + place) * D + column
    angle = row * angle_stride + token * (2 * HALF) + column
    first, second = tl.load(x, inside).to(tl.float32), tl.load(x + HALF, inside).to(tl.float32)
    into_first = -tl.load(sin + angle, inside).to(tl.float32)
    into_second = tl.load(sin + angle + HALF, inside).to(tl.float32)
    if BACKWARD:
        into_first, into_second = into_second, into_first
    tl.store(out, first * tl.load(cos + angle, inside).to(tl.float32) + second * into_first, inside)
    tl.store(out + HALF, second * tl.load(cos + angle + HALF, inside).to(tl.float32) + first * into_second, inside)
    for start in range(2 * HALF, D, COLUMNS):
        rest = (token < tokens) & (start + column < D)
        tl.store(out + start, tl.load(x + start, rest), rest)
