"""Attention of new tokens to a paged KV cache that already holds them, by a Triton kernel or by plain operators."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.kernels import fused
from shardwright.kernels.attention import tiled
from shardwright.kernels.attention.choice import choose
from shardwright.kernels.attention.geometry import Blocks, Pattern, Spans
from shardwright.kernels.attention.merge import merge
from shardwright.kernels.attention.pages import UNUSED, BlockTable, Sequences
from shardwright.kernels.attention.tiled import Softmax, wide
from shardwright.runtime import private
from shardwright.runtime.memory.transfer import upload

Attended = tuple[Tensor, Tensor | None]  # the output (T, H, D), and on request the log-sum-exp (T, H)
WIDEST = 512  # head size of the Triton kernel
PROGRAMS = 512  # that fill a GPU
MOST_SPLITS = 16


@dataclass(frozen=True)
class Call:
    """One layer's attention. The cache's shapes are in `pages.py`."""

    keys: Tensor
    values: Tensor
    table: BlockTable
    pattern: Pattern  # its `keys` are positions in the query's own sequence
    softmax: Softmax
    with_lse: bool
    first: int = 0  # of the chunks. Those before it are left to another kernel


def attend(q: Tensor, k: Tensor, v: Tensor, call: Call, sinks: Tensor | None, ahead: Blocks | None = None) -> Tensor:
    """Returns the attention (T, H, D) of the forward's queries to their sequences. Its own k and v are (T, G, D).

    `ahead` has what queries see besides, of the forward's later tokens.
    """
    (_, groups, width, page), function, host, parts = call.keys.shape, _plain, call.table.host, []
    if host.fresh and _suits_training_kernels(q, call):
        parts, call = [_to_themselves(q, k, v, call)], replace(call, first=host.fresh)
    if call.pattern.keys is None and width <= WIDEST and page % 16 == 0 and call.keys.dtype == q.dtype:
        function = PAGED.choose(q, q.shape[1], groups, width, page, call.softmax)
    out, lse = _joined([*parts, *function(q, call)])
    if ahead is not None and lse is not None:
        rows, keys = ahead.queries.selector(q.device), ahead.keys.selector(q.device)
        part, part_lse, _ = choose(q, ahead, call.softmax).forward(q[rows], k[keys], v[keys], ahead, call.softmax)
        merge(wider := out.to(lse.dtype), lse, part, part_lse, rows)
        out = wider.to(q.dtype)
    return out if sinks is None or lse is None else (out * torch.sigmoid(lse - sinks)[..., None]).to(q.dtype)


def _suits_training_kernels(q: Tensor, call: Call) -> bool:
    """On a GPU they must be FlashAttention. FlexAttention would compile for each new length."""
    is_flash = q.itemsize == 2 and q.shape[2] <= 256 and not call.softmax.softcap
    return (q.is_cpu or is_flash) and call.pattern.chunk is None and call.pattern.keys is None


def _to_themselves(q: Tensor, k: Tensor, v: Tensor, call: Call) -> Attended:
    """The chunks that begin a sequence have no use for the cache."""
    runs, window = call.table.host.chunks[: call.table.host.fresh], call.pattern.window
    reach = window - 1 if window and window < max(map(len, runs)) else None
    blocks = call.table.once(("blocks", reach), lambda: Blocks(Spans(runs), Spans(runs), True, reach))
    q, k, v = (x[: runs[-1].stop] for x in (q, k, v))
    out, lse, _ = choose(q, blocks, call.softmax).forward(q, k, v, blocks, call.softmax)
    return out.to(q.dtype), lse


def _joined(parts: list[Attended]) -> Attended:
    if len(parts) == 1:
        return parts[0]
    lses = [lse for _, lse in parts if lse is not None]
    return torch.cat([out for out, _ in parts]), torch.cat(lses) if len(lses) == len(parts) else None


def _plain(q: Tensor, call: Call) -> list[Attended]:
    host = call.table.host
    parts = [part for index in range(call.first, len(host.chunks)) for part in _prefill(q, call, index)]
    return parts + [_decode(q, call, *group) for group in host.groups]


def _softmax(scores: Tensor, hidden: Tensor, call: Call) -> Attended:
    """Returns the weights in the values' type. The scores have been scaled, and are overwritten."""
    scores, cap = scores.to(wide(scores.dtype)), call.softmax.softcap
    scores = (scores.div_(cap).tanh_().mul_(cap) if cap else scores).masked_fill_(hidden, -torch.inf)
    return scores.softmax(-1).to(call.values.dtype), scores.logsumexp(-1) if call.with_lse else None


def _unchosen(chosen: Tensor, length: int) -> Tensor:
    """(T, length): true at the positions that an indexer has not chosen."""
    hidden = torch.ones(len(chosen), length + 1, dtype=torch.bool, device=chosen.device)
    return hidden.scatter_(1, chosen.long().remainder(length + 1), False)[:, :length]


def _hidden(call: Call, rows: slice, low: int, end: int) -> Tensor:
    """(rows, end - low): true at the positions that a query does not see."""
    table, chosen, positions = call.table, call.pattern.keys, torch.arange(low, end, device=call.keys.device)
    hidden = (positions > table.positions[rows, None]) | (positions < table.lowest(call.pattern)[rows, None])
    return hidden if chosen is None else hidden | _unchosen(chosen[rows], end)[:, low:]


def _prefill(q: Tensor, call: Call, sequence: int) -> list[Attended]:
    """A chunk has many queries for each key, so its keys are worth copying out of their pages."""
    table, pattern, groups, rows = call.table, call.pattern, call.keys.shape[1], call.table.host.chunks[sequence]
    begin, (pages, offsets) = int(table.host.positions[rows.start]), table.places(sequence, rows[-1])
    low = max(0, begin + 1 - (pattern.window or pattern.chunk or UNUSED))
    k, v = call.keys[pages[low:], :, :, offsets[low:]], call.values[pages[low:], :, offsets[low:]]
    k, v, is_fused = k.transpose(0, 1), v.transpose(0, 1), q.is_cpu and not call.softmax.softcap
    scores = tiled.TILE_SCORES.get(q.device.type, tiled.ACCELERATOR_TILE_SCORES)
    height = max(16, scores // (k.shape[1] * (1 if is_fused else q.shape[1])))
    parts: list[Attended] = []
    for top in range(0, len(rows), height):
        tile = slice(rows.start + top, min(rows.stop, rows.start + top + height))
        end, query = begin + tile.stop - rows.start, q[tile].transpose(0, 1)
        if is_fused:
            mask = torch.where(_hidden(call, tile, low, end), -torch.inf, 0.0).to(q.dtype)
            inputs = query[None], k[None, :, : end - low].to(q.dtype), v[None, :, : end - low]
            both = private.cpu_attention(*inputs, 0.0, False, attn_mask=mask, scale=call.softmax.scale)
            out, lse = (x[0] for x in both)
        else:
            scaled = (query.to(k.dtype) * call.softmax.scale).unflatten(0, (groups, -1))
            weights, lse = _softmax(scaled @ k[:, None, : end - low].mT, _hidden(call, tile, low, end), call)
            out, lse = (weights @ v[:, None, : end - low]).flatten(0, 1), None if lse is None else lse.flatten(0, 1)
        parts.append((out.transpose(0, 1), None if lse is None else lse.T))
    return parts


@dataclass(frozen=True)
class _Bags:
    """The rows of the cache that some decoding queries read, as `embedding_bag` takes them."""

    of_keys: tuple[Tensor, Tensor]  # indices and offsets: a bag for each query, head and page
    of_values: tuple[Tensor, Tensor]  # a bag for each query and head
    positions: Tensor  # (B, W * P)
    hidden: Tensor  # (B, 1, W * P)

    @classmethod
    def of(cls, call: Call, heads: int, sequences: slice, rows: slice, width: int) -> "_Bags":
        table, (_, groups, size, page), device = call.table, call.keys.shape, call.keys.device
        low, high = table.lowest(call.pattern)[rows], table.positions[rows]
        entries = table.entries(sequences, low)[:, None] + torch.arange(width, device=device)
        entries = entries.clamp(max=table.pages.shape[1])
        starts, pages = table.starts[sequences], table.pages[sequences]
        stops = starts.gather(1, (entries + 1).clamp(max=pages.shape[1]))
        offsets = torch.arange(page, device=device)
        positions = starts.gather(1, entries)[..., None] + offsets
        hidden = (positions >= stops[..., None]) | (positions > high[:, None, None]) | (positions < low[:, None, None])
        pages = pages.gather(1, entries.clamp(max=pages.shape[1] - 1))
        group = torch.arange(heads, device=device)[:, None] // (heads // groups)
        key_rows = ((pages[:, None] * groups + group) * size).int()[..., None] + torch.arange(size, device=device).int()
        # What is hidden may never have been written, and 0 times NaN is NaN. The first page's first token has been.
        places = torch.where(hidden, pages[:, :1, None] * (groups * page), pages[..., None] * (groups * page) + offsets)
        value_rows = places.flatten(1).int()[:, None] + (group * page).int()

        def bags(indices: Tensor) -> tuple[Tensor, Tensor]:
            ends = torch.arange(0, indices.numel() + 1, indices.shape[-1], dtype=torch.int32, device=device)
            return indices.flatten(), ends

        return cls(bags(key_rows), bags(value_rows), positions.flatten(1), hidden.flatten(1)[:, None])


def _sum(rows: Tensor, bags: tuple[Tensor, Tensor], weights: Tensor) -> Tensor:
    return torch.embedding_bag(rows.view(-1, rows.shape[-1]), *bags, False, 0, False, weights, True)[0]


def _decode(q: Tensor, call: Call, group: range, width: int) -> Attended:
    """Both products are weighted sums of the cache's rows, which `embedding_bag` reads in place, with no copy."""
    table, pattern, heads = call.table, call.pattern, q.shape[1]
    sequences, rows = (slice(x + group.start, x + group.stop) for x in (len(table.host.chunks), table.prefilled))
    if reach := pattern.window or pattern.chunk:
        width = min(width, reach // table.host.page + 1 + table.host.partial)
    key = "bags", group.start, heads, call.keys.shape, pattern.window, pattern.chunk
    bags = table.once(key, lambda: _Bags.of(call, heads, sequences, rows, width))
    scaled = (q[rows].to(call.keys.dtype) * call.softmax.scale)[:, :, None].expand(-1, -1, width, -1).reshape(-1)
    scores, hidden = _sum(call.keys, bags.of_keys, scaled).view(len(group), heads, -1), bags.hidden
    if pattern.keys is not None:
        length = width * table.host.page
        hidden = hidden | _unchosen(pattern.keys[rows], length).gather(1, bags.positions.clamp(max=length - 1))[:, None]
    weights, lse = _softmax(scores, hidden, call)
    return _sum(call.values, bags.of_values, weights.view(-1)).view(len(group), heads, -1), lse


def _tiles(call: Call, height: int | None) -> Tensor:
    """The kernel's `tiles`: of the chunks, with up to `height` tokens each, or else of the decoding tokens."""
    table, device, offset = call.table, call.keys.device, call.table.prefilled
    if height is None:
        firsts = torch.arange(offset, len(table.positions), device=device)
        counts, sequences = torch.ones_like(firsts), firsts + (len(table.host.chunks) - offset)
    else:
        chunks = enumerate(table.host.chunks[call.first :], call.first)
        found = [(top, min(height, rows.stop - top), index) for index, rows in chunks for top in rows[::height]]
        firsts, counts, sequences = upload(np.array(found).T, device)
    low, high = table.lowest(call.pattern)[firsts], table.positions[firsts + counts - 1]
    pages = table.entries(sequences, low), table.entries(sequences, high) + 1
    return torch.stack([firsts, counts, sequences, *pages], 1)


def _launch(q: Tensor, call: Call, is_decoding: bool) -> Attended:
    table, pattern, (_, heads, width), (_, groups, _, page) = call.table, call.pattern, q.shape, call.keys.shape
    readers, columns = heads // groups, max(16, fused.power_of_two(width))
    size = columns * q.itemsize * (4 if q.itemsize > 2 else 1)  # float32 has no tensor cores, and needs more registers
    rows = max(fused.power_of_two(readers), 16 if is_decoding or size > 512 else 64)
    height = None if is_decoding else rows // readers
    tiles = table.once(("tiles", height, call.first, pattern.window, pattern.chunk), lambda: _tiles(call, height))
    first = table.prefilled if is_decoding else table.host.chunks[call.first].start
    tokens = len(tiles) if is_decoding else table.prefilled - first
    splits = min(MOST_SPLITS, -(-PROGRAMS // (len(tiles) * groups)), table.pages.shape[1]) if is_decoding else 1
    out = q.new_empty(splits, tokens, heads, width, dtype=torch.float32 if splits > 1 else q.dtype)
    lse = q.new_empty(out.shape[:3], dtype=torch.float32)
    constants: dict[str, Any] = {"SCALE": call.softmax.scale, "CAP": call.softmax.softcap or None, "PAGE": page}
    constants |= {"G": groups, "R": readers, "D": width, "ROWS": rows, "COLUMNS": columns}
    constants |= {"KEYS": min(page, 64 if size <= 256 else 32 if size <= 512 else 16), "num_stages": 2}
    constants |= {"num_warps": 4 if size <= 256 else 8, "maxnreg": 255}
    tensors = q, call.keys, call.values, out, lse, tiles, table.pages, table.starts, table.lowest(pattern)
    sizes = table.pages.shape[1], first, tokens, q.stride()[:2]
    fused.launch("paged.attend", (len(tiles), groups, splits), *tensors, table.positions, *sizes, **constants)
    if splits == 1:
        return out[0], lse[0]
    return (out * lse.softmax(0)[..., None]).sum(0).to(q.dtype), lse.logsumexp(0) if call.with_lse else None


def _fused(q: Tensor, call: Call) -> list[Attended]:
    q, host = q if q.stride(2) == 1 else q.contiguous(), call.table.host
    return [_launch(q, call, kind) for kind, some in ((False, host.chunks[call.first :]), (True, host.groups)) if some]


def _sample(noise: fused.Noise, heads: int, groups: int, width: int, page: int, softmax: Softmax) -> tuple[Any, ...]:
    """A chunk and two decoding sequences under a window. All go on from a prefix that ends within its second page."""
    prefix = page + 5
    pages = np.array([[3, 1, 4, 0], [3, 1, 2, 5], [3, 1, 6, 0]])
    starts = np.array([[0, page, prefix, *later] for later in ([UNUSED] * 2, [prefix + page, UNUSED], [UNUSED] * 2)])
    positions = np.array([*range(prefix + 2, prefix + 15), prefix + page + 3, prefix])
    host = Sequences(pages, starts, positions, [range(13)], [(range(2), 4)], page, 2)
    q, keys, values = noise(len(positions), heads, width), noise(7, groups, width, page), noise(7, groups, page, width)
    table = BlockTable(host, upload(pages, q.device), upload(starts, q.device), upload(positions, q.device))
    scaled = (q.float() * (width**-0.5 / softmax.scale)).bfloat16().to(q.dtype)
    return scaled, Call(keys, values, table, Pattern(page + 7), softmax, True)


PAGED = fused.Fused("paged attention", _fused, _plain, _sample)
