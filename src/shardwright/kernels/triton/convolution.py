"""A depthwise causal convolution of tokens (T, C) by a weight (C, K), with an optional bias and SiLU.

A program takes a tile of ROWS tokens and COLUMNS channels, and reads each of them K times, from its cache.
"""

import triton
import triton.language as tl


@triton.jit
def _tokens(
    x: tl.tensor, token: tl.tensor, column: tl.tensor, tokens: tl.tensor, stride: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Those outside the row are zero."""
    return tl.load(x + token * stride + column, (token >= 0) & (token < tokens) & (column < C), 0).to(tl.float32)


@triton.jit
def _convolved(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    token: tl.tensor,
    column: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    C: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((token.shape[0], column.shape[1]), tl.float32)
    for k in tl.static_range(K):
        tap = tl.load(weight + column * K + k, column < C, 0).to(tl.float32)
        total += tap * _tokens(x, token - (K - 1 - k), column, tokens, stride, C)
    if bias is not None:
        total += tl.load(bias + column, column < C, 0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["tokens"])
def forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    SILU: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    y = _convolved(x, weight, bias, token, column, tokens, stride, C, K)
    if SILU:
        y *= tl.sigmoid(y)
    tl.store(out + token * C + column, y, (token < tokens) & (column < C))


@triton.jit(do_not_specialize=["tokens"])
def backward(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    unused: tl.tensor,
    dx: tl.tensor,
    dweights: tl.tensor,
    tokens: tl.tensor,
    grad_stride: tl.tensor,
    stride: tl.tensor,
    SILU: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The gradient of a token that is `unused` counts as zero.

    `dweights` is (tiles of tokens, K + 1, C): each tile's part of the gradient of each tap, and then of the bias.
    """
    tile = tl.program_id(0).to(tl.int64)
    token = tile * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for ahead in range(K):
        reader = token + ahead
        dy = _tokens(grad, reader, column, tokens, grad_stride, C)
        if unused is not None:
            dy = tl.where(tl.load(unused + reader, reader < tokens, 1) != 0, 0, dy)
        if SILU:
            y = _convolved(x, weight, bias, reader, column, tokens, stride, C, K)
            opening = tl.sigmoid(y)
            dy *= opening * (1 + y * (1 - opening))
        total += dy * tl.load(weight + column * K + (K - 1 - ahead), column < C, 0).to(tl.float32)
        if dweights is not None:  # noqa: SIM102  the first is known when it is compiled
            if ahead == 0:
                for k in tl.static_range(K):
                    taken = _tokens(x, token - (K - 1 - k), column, tokens, stride, C)
                    dtap = tl.sum(dy * taken, 0, keep_dims=True)
                    tl.store(dweights + (tile * (K + 1) + k) * C + column, dtap, column < C)
                tl.store(dweights + (tile * (K + 1) + K) * C + column, tl.sum(dy, 0, keep_dims=True), column < C)
    tl.store(dx + token * C + column, total, (token < tokens) & (column < C))
