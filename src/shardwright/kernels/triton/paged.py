"""Attention over a paged KV cache. A program takes a tile of one sequence's queries, for one KV head.

The R query heads that share the KV head are rows of the tile too, so its keys are read once. The third axis of the grid
divides a sequence's pages, so that a few long sequences still fill the device.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["width", "before", "tokens"])
def attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    starts: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    width: tl.tensor,
    before: tl.tensor,
    tokens: tl.tensor,
    q_strides: tl.tuple,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    G: tl.constexpr,
    R: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row of `tiles` has the first query, their count, the sequence, and the first and the end of its pages.

    The results are (splits, tokens, ...), for the queries from `before` on.
    """
    tiles += tl.program_id(0) * 5
    group, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    row, column, key = tl.arange(0, ROWS), tl.arange(0, COLUMNS), tl.arange(0, KEYS)
    token, head, is_real = tl.load(tiles) + row // R, group * R + row % R, row // R < tl.load(tiles + 1)
    sequence, first, end = tl.load(tiles + 2), tl.load(tiles + 3).to(tl.int32), tl.load(tiles + 4).to(tl.int32)
    inside = is_real[:, None] & (column < D)[None, :]
    query = tl.load(q + (token * q_strides[0] + head * q_strides[1])[:, None] + column[None, :], inside, 0)
    low, high = tl.load(lowest + token, is_real, 0).to(tl.int32), tl.load(highest + token, is_real, -1).to(tl.int32)
    last = tl.max(high, 0)
    most, mass = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    share = tl.cdiv(end - first, splits)
    parts: tl.constexpr = PAGE // KEYS
    for step in range((first + split * share) * parts, tl.minimum(end, first + (split + 1) * share) * parts):
        entry, offset = step // parts, step % parts * KEYS + key
        base = (tl.load(pages + sequence * width + entry) * G + group) * (D * PAGE)
        start = tl.load(starts + sequence * (width + 1) + entry).to(tl.int32)
        stop = tl.minimum(tl.load(starts + sequence * (width + 1) + entry + 1).to(tl.int32), last + 1)
        position = start + offset
        is_filled = position < stop
        k = tl.load(keys + base + column[:, None] * PAGE + offset[None, :], (column < D)[:, None], 0)
        scores = tl.dot(query, k, input_precision="ieee") * SCALE
        if CAP is not None:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        seen = is_filled[None, :] & (position[None, :] >= low[:, None]) & (position[None, :] <= high[:, None])
        scores = tl.where(seen, scores, -float("inf"))
        new = tl.maximum(most, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new[:, None]), tl.exp(most - new)
        v = tl.load(
            values + base + offset[:, None] * D + column[None, :], is_filled[:, None] & (column < D)[None, :], 0
        )
        total = tl.dot(weights.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
        most, mass = new, mass * fade + tl.sum(weights, 1)
    place = (split.to(tl.int64) * tokens + token - before) * (G * R) + head
    tl.store(out + place[:, None] * D + column[None, :], total / tl.maximum(mass, 1e-30)[:, None], inside)
    tl.store(lse + place, most + tl.log(mass), is_real)
