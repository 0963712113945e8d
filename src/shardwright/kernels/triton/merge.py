"""Merges a part of a softmax attention into the running output and log-sum-exp. A program takes ROWS heads."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tokens"])
def merge(
    out: tl.tensor,
    lse: tl.tensor,
    part: tl.tensor,
    part_lse: tl.tensor,
    places: tl.tensor,
    tokens: tl.tensor,
    out_strides: tl.tuple,
    lse_strides: tl.tuple,
    part_strides: tl.tuple,
    part_lse_strides: tl.tuple,
    H: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The part's token i is token `places[i]` of the output, or else token i. Strides are by token and by head."""
    place = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head, column = place // H, place % H, tl.arange(0, COLUMNS)[None, :]
    is_real = token < tokens
    inside, target = is_real & (column < D), token
    if places is not None:
        target = tl.load(places + token, is_real, 0)
    lse += target * lse_strides[0] + head * lse_strides[1]
    out += target * out_strides[0] + head * out_strides[1] + column
    before = tl.load(lse, is_real, 0)
    more = tl.load(part_lse + token * part_lse_strides[0] + head * part_lse_strides[1], is_real, 0)
    new = tl.load(part + token * part_strides[0] + head * part_strides[1] + column, inside).to(tl.float32)
    tl.store(out, tl.load(out, inside) * tl.sigmoid(before - more) + new * tl.sigmoid(more - before), inside)
    tl.debug_barrier()  # other warps may still have to read the log-sum-exp
    tl.store(lse, tl.maximum(before, more) + tl.log(1 + tl.exp(-tl.abs(before - more))), is_real)
