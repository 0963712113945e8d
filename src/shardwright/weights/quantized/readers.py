"""Each library's way of storing a quantized weight. A reader takes its tensors out of `stored`."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from shardwright.formats.encoding import Encoding, Parts, pack_bits, unpack_bits
from shardwright.formats.numbers import FORMATS
from shardwright.weights import files
from shardwright.weights.files import Readable
from shardwright.weights.quantized.readables import (
    ByteLayout,
    EncodedRows,
    Index,
    QuantizedWeight,
    in_flat_blocks,
    matrix,
    rows_of,
)
from shardwright.weights.quantized.scheme import Scheme

Stored = dict[str, Readable]
FP8 = {torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "fp8_e5m2"}
BITSANDBYTES = {"nf4": "nf4", "fp4": "bitsandbytes_fp4"}  # its names for its 4-bit formats, and ours
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight outputs is in a word


def _weight(
    sizes: tuple[int, ...], encoding: Encoding, open_matrix: Callable[[Index], Callable[[slice], Parts]]
) -> QuantizedWeight:
    return QuantizedWeight(EncodedRows(sizes, encoding, open_matrix), ByteLayout(encoding))


def _cover(shape: tuple[int, int], grid: tuple[int, int], scheme: Scheme) -> tuple[int, int]:
    """The rows and columns under each scale. The last block may be short, so the config's sizes are tried first."""
    for block in scheme.blocks:
        if all(-(-size // step) == count for size, step, count in zip(shape, block, grid, strict=True)):
            return min(block[0], shape[0]), min(block[1], shape[1])
    if shape[0] % grid[0] or shape[1] % grid[1]:
        raise ValueError(f"{list(grid)} scales do not cover {list(shape)} values")
    return shape[0] // grid[0], shape[1] // grid[1]


def _order(stored: Stored, key: str, columns: int, group: int, groups: int) -> tuple[int, ...] | None:
    """GPTQ's activation order scatters the groups."""
    order = tuple(files.read(stored.pop(key)).tolist()) if key in stored else ()
    if not order or set(order) == {-1} or order == tuple(column // group for column in range(columns)):
        return None
    if len(order) != columns or min(order) < 0 or max(order) != groups - 1:
        raise ValueError("its g_idx does not match its groups")
    return order


def _scaled(
    codes: Readable,
    format: str,
    columns: int,
    scales: Readable,
    scheme: Scheme,
    zeros: Callable[[Index], Tensor] | None = None,
    factor: tuple[str, Readable] | None = None,
    order: Callable[[int, int], tuple[int, ...] | None] | None = None,
) -> QuantizedWeight:
    """Codes that run along the rows, under a grid of scales: by tensor, by channel, by group or by block."""
    *stack, rows, _ = codes.shape
    inner = scales.shape[len(stack) :]
    if (stack and scales.shape and list(scales.shape[: len(stack)]) != stack) or len(inner) > 2:
        raise ValueError(f"its scales have the shape {list(scales.shape)}")
    grid = (inner[0] if inner else 1), (inner[1] if len(inner) > 1 else 1)
    height, group = _cover((rows, columns), grid, scheme)
    kind = torch.float8_e8m0fnu if scales.dtype == torch.uint8 else scales.dtype  # bare exponents
    how, second = factor or ("", None)
    encoding = Encoding(format, columns, group, kind, how, order(group, grid[1]) if order else None)
    bits = encoding.format.bits
    flips = 128 if codes.dtype == torch.int8 and bits == 8 else 0  # from two's complement to an offset

    def open_matrix(index: Index) -> Callable[[slice], Parts]:
        read, every = rows_of(codes, index), matrix(scales, index if scales.shape else ()).reshape(-1)
        every = every.view(torch.uint8).view(grid[0], -1)
        points = zeros(index).reshape(grid) if zeros else None
        outer = None if second is None else matrix(second, index if second.shape else ()).float().view(1, 1)

        def parts(run: slice) -> Parts:
            at = torch.arange(run.start, run.stop, device="cpu") // height
            found = unpack_bits(read(run), bits)[:, :columns] ^ flips
            return Parts(found, every[at], None if points is None else points[at], outer)

        return parts

    def store(new: Tensor) -> Tensor:
        return pack_bits(new ^ flips, bits, codes.shape[-1] * codes.dtype.itemsize).view(codes.dtype)

    return replace(_weight((*stack, rows), encoding, open_matrix), store=store)


def with_scales(stored: Stored, scheme: Scheme) -> Iterator[tuple[str, QuantizedWeight]]:
    """Reads bytes beside scales: any tool's FP8, compressed-tensors' int8, and the FP4 of ModelOpt and DeepSeek."""
    for key, codes in list(stored.items()):
        layer = key.removesuffix("weight")
        names = (f"{key}_scale_inv", f"{key}_scale", f"{layer}scale", f"{layer}qscale_weight")
        scale = next((name for name in names if name in stored), None)
        if scale is None or len(codes.shape) < 2 or key not in stored:
            continue
        columns, zeros, factor = codes.shape[-1], None, None
        if codes.dtype in FP8:
            format = FP8[codes.dtype]
        elif codes.dtype == torch.int8 and scheme.method == "compressed-tensors":
            format = "int8"
            if points := stored.pop(f"{key}_zero_point", None):
                format, zeros = "int8_asym", lambda index, points=points: matrix(points, index).view(torch.uint8) ^ 128
        elif codes.dtype == torch.int8 and scheme.method == "fp8":
            format, columns = "fp4", 2 * columns
        elif codes.dtype == torch.uint8 and f"{key}_scale_2" in stored:
            format, columns, factor = "fp4", 2 * columns, ("mul", stored.pop(f"{key}_scale_2"))
        else:
            continue
        weight = _scaled(stored.pop(key), format, columns, stored.pop(scale), scheme, zeros, factor)
        yield key, replace(weight, key=key)


def compressed_tensors(stored: Stored, scheme: Scheme) -> Iterator[tuple[str, QuantizedWeight]]:
    """Reads compressed-tensors' packed formats: integers in int32, and FP4 or FP6 in bytes."""
    for key in [name.removesuffix("_packed") for name in stored if name.endswith("weight_packed")]:
        codes, scales = stored.pop(f"{key}_packed"), stored.pop(f"{key}_scale")
        if codes.dtype == torch.int32:
            weight = _packed_integers(stored, key, codes, scales, scheme)
        else:
            bits = 6 if scales.dtype == torch.uint8 and codes.shape[-1] == 24 * scales.shape[-1] else 4
            factor = ("div", stored.pop(f"{key}_global_scale")) if scales.dtype != torch.uint8 else None
            weight = _scaled(codes, f"fp{bits}", codes.shape[-1] * 8 // bits, scales, scheme, factor=factor)
        yield key, replace(weight, key=f"{key}_packed")


def _packed_integers(stored: Stored, key: str, codes: Readable, scales: Readable, scheme: Scheme) -> QuantizedWeight:
    columns, points = int(files.read(stored.pop(f"{key}_shape"))[-1]), stored.pop(f"{key}_zero_point", None)
    widths = (bits for bits in scheme.of_weights("num_bits") or (4, 8) if f"int{bits}" in FORMATS)
    fitting = [bits for bits in widths if -(-columns * bits // 32) == codes.shape[-1]]
    if not fitting or (points is None and scheme.of_weights("num_bits") and not scheme.of_weights("symmetric")):
        raise ValueError("its codes and zero points are not those that its config describes")
    bits = fitting[0]

    def zeros(index: Index) -> Tensor:
        found = matrix(points, index)  # type: ignore[arg-type]
        if found.dtype == torch.int32:
            return unpack_bits(found.T, bits).T[: scales.shape[-2]]
        return (found.int() + (1 << bits - 1)).to(torch.uint8)

    def order(group: int, groups: int) -> tuple[int, ...] | None:
        return _order(stored, f"{key}_g_idx", columns, group, groups)

    format = f"int{bits}_asym" if points else f"int{bits}"
    return _scaled(codes, format, columns, scales, scheme, zeros if points else None, order=order)


def mxfp4(stored: Stored, scheme: Scheme) -> Iterator[tuple[str, QuantizedWeight]]:
    """Reads gpt-oss's experts: (experts, outputs, groups, 16) bytes, for a weight of (experts, inputs, outputs)."""
    for key in [name.removesuffix("_blocks") for name in stored if name.endswith("_proj_blocks")]:
        codes, scales = stored.pop(f"{key}_blocks"), stored.pop(f"{key}_scales")
        if codes.shape != (*scales.shape, 16) or {codes.dtype, scales.dtype} != {torch.uint8}:
            raise ValueError("its blocks do not match its scales")
        columns = 32 * scales.shape[-1]
        flat = replace(codes, shape=torch.Size([*codes.shape[:-2], columns // 2]))  # type: ignore[type-var]
        yield key, replace(_scaled(flat, "fp4", columns, scales, Scheme()).turned(), key=f"{key}_blocks")


def gptq_and_awq(stored: Stored, scheme: Scheme) -> Iterator[tuple[str, QuantizedWeight]]:
    """Reads GPTQ and AWQ. Their tensors have the same names, so only the config tells them apart."""
    if scheme.method in ("gptq", "awq"):
        for layer in [name.removesuffix("qweight") for name in stored if name.endswith(".qweight")]:
            yield f"{layer}weight", replace(_by_inputs(stored, layer, scheme), is_linear=True, key=f"{layer}qweight")


def _by_inputs(stored: Stored, layer: str, scheme: Scheme) -> QuantizedWeight:
    """Each is (inputs, outputs). GPTQ packs a word with inputs, and AWQ with outputs."""
    codes, zeros, scales = (stored.pop(layer + name) for name in ("qweight", "qzeros", "scales"))
    (groups, rows), is_awq = scales.shape, scheme.method == "awq"
    bits = 8 * zeros.dtype.itemsize * zeros.shape[1] // rows
    columns = codes.shape[0] if is_awq else 8 * codes.dtype.itemsize * codes.shape[0] // bits
    if codes.shape[1] != (rows // 8 if is_awq else rows) or bits not in ((4,) if is_awq else (2, 3, 4, 8)):
        raise ValueError("its codes do not match its scales")
    group = _cover((rows, columns), (rows, groups), scheme)[1]
    order = _order(stored, f"{layer}g_idx", columns, group, groups)

    def by_output(words: Tensor) -> Tensor:
        found = unpack_bits(words, bits)
        return (found.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1) if is_awq else found).T

    def open_matrix(_: Index) -> Callable[[slice], Parts]:
        words, points, every = files.read(codes), by_output(files.read(zeros)), files.read(scales).T
        if not is_awq and scheme.format != "gptq_v2":  # the first version stores each zero point less one
            points = points + 1 & (1 << bits) - 1

        def parts(run: slice) -> Parts:
            if is_awq:
                found = by_output(words[:, run.start // 8 : -(-run.stop // 8)])[run.start % 8 :][: run.stop - run.start]
            else:
                found = unpack_bits(words[:, run].T, bits)
            return Parts(found, every[run], points[run])

        return parts

    def store(new: Tensor) -> Tensor:
        if is_awq:
            new = new.T.unflatten(1, (-1, 8))[..., list(map(AWQ_ORDER.index, range(8)))].flatten(1)
        words = pack_bits(new, bits, new.shape[1] * bits // 8).view(codes.dtype)
        return words if is_awq else words.T

    encoding = Encoding(f"int{bits}_asym", columns, group, scales.dtype, order=order)
    return replace(_weight((rows,), encoding, open_matrix), store=store)


def bitsandbytes(stored: Stored, scheme: Scheme) -> Iterator[tuple[str, QuantizedWeight]]:
    """Reads bitsandbytes' NF4, FP4 and int8."""
    for state in [name for name in stored if ".quant_state.bitsandbytes__" in name]:
        key = state.partition(".quant_state.")[0]
        weight = _four_bits(stored, key, json.loads(bytes(files.read(stored.pop(state)).tolist())))
        yield key, replace(weight, is_linear=True)
    for layer in [name.removesuffix("SCB") for name in stored if name.endswith(".SCB")]:
        codes, order = stored.pop(f"{layer}weight"), stored.pop(f"{layer}weight_format", None)
        if codes.dtype != torch.int8 or (order and files.read(order).any()):
            raise ValueError("its codes are in a GPU's own order")
        step = files.InMemory(torch.tensor(1 / 127, device="cpu"))
        weight = _scaled(codes, "int8", codes.shape[1], stored.pop(f"{layer}SCB"), Scheme(), factor=("mul", step))
        yield f"{layer}weight", replace(weight, is_linear=True)


def _four_bits(stored: Stored, key: str, state: dict) -> QuantizedWeight:
    """One run of codes, the higher half of a byte first. The scales may themselves be quantized."""
    codes, peaks, _ = (stored.pop(key + name) for name in ("", ".absmax", ".quant_map"))
    nested = [stored.pop(f"{key}.nested_{name}") for name in ("quant_map", "absmax") if "nested_offset" in state]
    (rows, columns), block = state["shape"], state["blocksize"]
    sizes = codes.shape.numel() * codes.dtype.itemsize, peaks.shape.numel()
    if state["quant_type"] not in BITSANDBYTES or sizes[0] < rows * columns / 2 or sizes[1] < rows * columns / block:
        raise ValueError("its codes do not match its state")

    def open_matrix(_: Index) -> Callable[[slice], Parts]:
        scales, read, size = files.read(peaks), rows_of(codes, ()), codes.dtype.itemsize
        if nested:
            levels, outer = map(files.read, nested)
            scales = levels[scales.long()] * outer.repeat_interleave(state["nested_blocksize"])[: len(scales)]
            scales += state["nested_offset"]

        def parts(run: slice) -> Parts:
            start, stop = run.start * columns, run.stop * columns
            data = read(slice(start // (2 * size), -(-stop // (2 * size)))).flatten().view(torch.uint8)
            found = torch.stack([data >> 4, data & 15], 1).flatten()[start % (2 * size) :][: stop - start]
            return Parts(found.view(-1, columns), in_flat_blocks(scales.float(), 0, run, columns, block))

        return parts

    encoding = Encoding(BITSANDBYTES[state["quant_type"]], columns, math.gcd(columns, block), torch.float32)
    return _weight((rows,), encoding, open_matrix)


READERS = (bitsandbytes, gptq_and_awq, mxfp4, compressed_tensors, with_scales)
