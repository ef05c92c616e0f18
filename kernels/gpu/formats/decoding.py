"""From codes to operands and scales, for every kernel that reads a matrix.

`FORM` is the text that `Coding` writes, or `None` for bf16.
"""

from typing import Any

import triton
import triton.language as tl

from lockstep.kernels.gpu.functions import Decorator, float_of, inline
from lockstep.kernels.gpu.grids import GROUP, exact_dot
from lockstep.kernels.gpu.tiles import operand

_at_compile_time: Decorator = triton.constexpr_function
NAN_BITS = tl.constexpr(0x7FC00000)


@_at_compile_time
def field(form: str | None, name: str) -> Any:
    if form is None:
        return None
    words = form.split()
    value = words[words.index(name) + 1]
    return int(value) if value.isdigit() else value


@inline
def e4m3(byte: tl.tensor) -> tl.tensor:
    """Its NaN comes out as 480. Small values pass through float32's subnormals."""
    return float_of((byte & 127) << 20 | (byte & 128) << 24) * 2.0**120


@inline
def _bytes_from(
    words: tl.tensor,
    stride: tl.tensor,
    held: tl.tensor,
    group: tl.tensor,
    at: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Of a group's words: byte `at`, with the rest of its word above it."""
    word = field(FORM, "first") + group * field(FORM, "words") + at // 4
    return tl.load(words + tl.cast(stride, tl.int64) * word, held, 0) >> at % 4 * 8


@inline
def _scale(
    words: tl.tensor,
    stride: tl.tensor,
    held: tl.tensor,
    group: tl.tensor,
    nth: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    KIND: tl.constexpr = field(FORM, "scales")
    bits = _bytes_from(words, stride, held, group, nth * field(FORM, "scale_bytes"), FORM)
    if KIND == "float16":
        scale = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif KIND == "bfloat16":
        scale = float_of(bits << 16)
    elif KIND == "e8m0":
        bits &= 255
        scale = float_of(tl.where(bits == 255, NAN_BITS, tl.maximum(bits << 23, 1 << 22)))
    elif KIND == "e4m3":
        factor = tl.where(bits & 127 == 127, NAN_BITS, tl.load(words, held, 0))
        scale = e4m3(bits) * float_of(factor)
    else:
        scale = float_of(bits)
    return scale


@inline
def _values(
    codes: tl.tensor,
    words: tl.tensor,
    stride: tl.tensor,
    held: tl.tensor,
    group: tl.tensor,
    nth: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """`value - zero`, as float32."""
    KIND: tl.constexpr = field(FORM, "values")
    if KIND == "fp4":
        values = float_of((codes & 7) << 22 | (codes & 8) << 28) * 2.0**126
    elif KIND == "fp8":
        values = e4m3(codes)
    else:
        # A small integer in the low bits of 2^23 is added to it, which spares a conversion.
        if field(FORM, "zeros"):
            at = field(FORM, "blocks") * field(FORM, "scale_bytes") + nth
            zero = float_of(_bytes_from(words, stride, held, group, at, FORM) & 255 | 0x4B000000)
        else:
            zero = 2.0**23 + (8 if KIND == "int4" else 128)
        values = float_of(codes | 0x4B000000) - zero
    return values


@inline
def _block_in_group(column: tl.tensor, begin: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    PHASE: tl.constexpr = field(FORM, "phase")
    return (column + PHASE) // field(FORM, "block") - (begin + PHASE) // field(FORM, "block")


@inline
def add_blocks(
    total: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    codes: tl.tensor,
    words: tl.tensor,
    stride: tl.tensor,
    line: tl.tensor,
    held: tl.tensor,
    inputs: tl.tensor,
    group: tl.tensor,
    begin: tl.tensor,
    width: tl.tensor,
    FORM: tl.constexpr,
    RAGGED: tl.constexpr,
    DEPTH: tl.constexpr,
    TENSOR_CORES: tl.constexpr,
) -> tl.tensor:
    """Add one group's blocks to `total`, each one's exact sum times its scale.

    `rows` point to the step's rows, of which some are `real`. `line` are rows of the matrix, of
    which some are `held`. The group has `width` inputs from `begin` on.
    """
    BLOCKS: tl.constexpr = field(FORM, "blocks")
    PER_BYTE: tl.constexpr = field(FORM, "per_byte")
    # Blocks that lie unevenly in their groups each take the whole group, with the others masked.
    MASKED: tl.constexpr = field(FORM, "masked")
    SIZE: tl.constexpr = DEPTH if MASKED else DEPTH // BLOCKS
    codes += line.to(tl.int64) * (inputs // PER_BYTE) + begin // PER_BYTE
    words += line
    for nth in tl.static_range(BLOCKS):
        depth = tl.arange(0, SIZE) + (0 if MASKED else nth * SIZE)
        byte = tl.arange(0, SIZE // PER_BYTE)[None, :] + (0 if MASKED else nth * SIZE // PER_BYTE)
        tokens = operand(rows + begin + depth[:, None], real, depth[:, None] < width, RAGGED)
        own = operand(codes + byte, held, byte < width // PER_BYTE, RAGGED).to(tl.int32)
        if PER_BYTE == 2:
            own = tl.reshape(tl.join(own & 15, own >> 4), (own.shape[0], SIZE))
        w = _values(own, words, stride, held, group, nth, FORM)
        if MASKED:
            w = tl.where(_block_in_group(begin + depth[None, :], begin, FORM) == nth, w, 0.0)
        sums = exact_dot(w.to(tl.bfloat16), tokens, TENSOR_CORES)
        total = tl.fma(sums, _scale(words, stride, held, group, nth, FORM), total)
    return total


@inline
def multiplied_out(
    codes: tl.tensor,
    words: tl.tensor,
    stride: tl.tensor,
    line: tl.tensor,
    column: tl.tensor,
    held: tl.tensor,
    inputs: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Weights of a matrix that has one slice, as float32."""
    PER_BYTE: tl.constexpr = field(FORM, "per_byte")
    own = tl.load(codes + (line * inputs + column) // PER_BYTE, held, 0).to(tl.int32)
    if PER_BYTE == 2:
        own = own >> column % 2 * 4 & 15
    group, nth = column // GROUP, 0
    if field(FORM, "blocks") > 1:
        nth = _block_in_group(column, group * GROUP, FORM)
    words += line + tl.zeros_like(column)
    values = _values(own, words, stride, held, group, nth, FORM)
    return values * _scale(words, stride, held, group, nth, FORM) + 0.0
