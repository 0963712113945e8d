"""Dequantizes rows of bytes as `formats.encoding` lays them out, for any number format that has a table of values.

A program takes UNITS runs of SPAN columns in one row, and the columns of a run share their scale.
"""

import triton
import triton.language as tl


@triton.jit
def _number(first: tl.tensor, inside: tl.tensor, table: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Reads a float byte by byte, since it may have any alignment. One of a single byte is looked up."""
    bits = tl.load(first, inside, 0).to(tl.uint32)
    if TYPE == "byte":
        value = tl.load(table + bits)
    else:
        bits |= tl.load(first + 1, inside, 0).to(tl.uint32) << 8
        if TYPE == "float16":
            value = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        elif TYPE == "bfloat16":
            value = (bits << 16).to(tl.float32, bitcast=True)
        else:
            bits |= tl.load(first + 2, inside, 0).to(tl.uint32) << 16
            bits |= tl.load(first + 3, inside, 0).to(tl.uint32) << 24
            value = bits.to(tl.float32, bitcast=True)
    return value


@triton.jit
def decode(
    data: tl.tensor,
    values: tl.tensor,
    scale_values: tl.tensor,
    groups: tl.tensor,
    out: tl.tensor,
    data_stride: tl.tensor,
    out_stride: tl.tensor,
    C: tl.constexpr,
    GROUP: tl.constexpr,
    NIBBLES: tl.constexpr,
    SCALES_AT: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
    ZEROS_AT: tl.constexpr,
    FACTOR_AT: tl.constexpr,
    FACTOR: tl.constexpr,
    UNITS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """`groups` has each column's group, where they are not even runs of GROUP."""
    row = tl.program_id(0).to(tl.int64)
    data += row * data_stride
    first = (tl.program_id(1) * UNITS + tl.arange(0, UNITS)[:, None]) * SPAN
    column, is_real = first + tl.arange(0, SPAN)[None, :], first < C
    group = first // GROUP
    if groups is not None:
        group = tl.load(groups + first, is_real, 0)
    scale = _number(data + SCALES_AT + group * SCALE_BYTES, is_real, scale_values, SCALE_TYPE)
    if FACTOR != "":
        factor = _number(data + FACTOR_AT + 0 * first, is_real, None, "float32")
        scale = scale * factor if FACTOR == "mul" else tl.div_rn(scale, tl.where(is_real, factor, 1))
    if NIBBLES:
        code = tl.load(data + column // 2, column < C, 0).to(tl.int32) >> column % 2 * 4 & 15
    else:
        code = tl.load(data + column, column < C, 0).to(tl.int32)
    value = tl.load(values + code)
    if ZEROS_AT is not None:
        value -= tl.load(values + tl.load(data + ZEROS_AT + group, is_real, 0).to(tl.int32))
    tl.store(out + row * out_stride + column, value * scale, column < C)
