"""Dequantises a tile of a `Weight` inside a kernel. A plane is one of its tensors, and a code a quantised value."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.checkpoints.sources.stored import CODE_TABLES
from tgi_backends.ops.triton.rowwise import locate_tile, tile_over
from tgi_backends.ops.triton.weights import Weight

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# (a & b) | c. The last operand of `lop3` is its truth table: the same function of 0xF0, 0xCC and 0xAA.
_AND_OR = tl.constexpr(f"lop3.b32 $0, $1, $2, $3, {(0xF0 & 0xCC) | 0xAA};")
_FMA = "{ .reg .b32 b, c; mov.b32 b, {$2, $2}; mov.b32 c, {$3, $3}; fma.rn.%s $0, $1, b, c; }"
_FMA_FLOAT16, _FMA_BFLOAT16 = tl.constexpr(_FMA % "f16x2"), tl.constexpr(_FMA % "bf16x2")


def widen(weight: Weight, out: Tensor) -> None:
    """Dequantise the weight into the contiguous `out`, leaving its columns in their stored order."""
    grid, shape = tile_over(out, 4096)
    _widen[grid](weight, out, *shape)


@triton.jit(do_not_specialize=["count"])
def _widen(
    weight: Weight, out: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row, column, inside = locate_tile(count, WIDTH, ROWS, COLUMNS)
    source = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), count - 1).to(tl.int64)
    tl.store(out + row * WIDTH + column, load_weights(weight, source, tl.program_id(1), WIDTH, COLUMNS), inside)


@triton.jit
def load_weights(
    weight: Weight, row: tl.tensor, step: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The `step`th run of `COLUMNS` columns, at least 32, of the existing int64 rows `row`. Past `WIDTH` all are 0."""
    if weight.BITS == 0:
        tile = load_plane(weight.data, row, step, WIDTH, COLUMNS)
    else:
        scales, offsets = _load_scales(weight, row, step, WIDTH, COLUMNS)
        if weight.BITS == 8:
            codes = _centre_bytes(load_plane(weight.data, row, step, WIDTH, COLUMNS), weight.FP8)
            tile = tl.fma(codes, _repeat(scales.to(tl.float32), COLUMNS), _repeat(offsets.to(tl.float32), COLUMNS))
        elif weight.TABLE != "":
            pairs = _load_pairs(weight.data, row, step, WIDTH, COLUMNS, 4, 4)
            tile = _look_up(pairs, weight.TABLE) * _repeat(scales, COLUMNS)
        else:
            tile = _unpack(weight, row, step, scales, offsets, WIDTH, COLUMNS)
    return tile


@triton.jit
def load_plane(
    plane: tl.tensor, row: tl.tensor, step: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    column = (tl.arange(0, COLUMNS) + step * COLUMNS)[None, :]
    address = plane + row[:, None] * WIDTH + column
    # The interpreter has no `int % constexpr`.
    return tl.load(address) if WIDTH // COLUMNS * COLUMNS == WIDTH else tl.load(address, column < WIDTH, 0.0)


@triton.jit
def _repeat(groups: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    spread = tl.broadcast_to(groups[:, :, None], (groups.shape[0], groups.shape[1], COLUMNS // groups.shape[1]))
    return tl.reshape(spread, (groups.shape[0], COLUMNS))


@triton.jit
def _load_scales(
    weight: Weight, row: tl.tensor, step: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """The scales and the offsets of the groups that a tile touches."""
    GROUPS: tl.constexpr = (COLUMNS + weight.GROUP - 1) // weight.GROUP
    step //= (weight.GROUP + COLUMNS - 1) // COLUMNS
    if weight.OFFSETS:
        both = load_plane(weight.scales, row, step, WIDTH // weight.GROUP * 2, GROUPS * 2)
        scales, offsets = tl.split(tl.reshape(both, (row.shape[0], GROUPS, 2)))
    else:
        scales = load_plane(weight.scales, row, step, WIDTH // weight.GROUP, GROUPS)
        offsets = tl.full(scales.shape, 0, tl.float32).to(scales.dtype)
    return scales, offsets


@triton.jit
def _centre_bytes(raw: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    if not FP8:
        # The code becomes the low bits of the float 2^23, which is cheaper than a conversion.
        codes = (raw.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (2**23 + 128)
    elif raw.dtype == tl.uint8:
        # GPUs before Ada cannot convert E4M3. These bits are the float16 that is 256 times smaller.
        wide = raw.to(tl.int32)
        codes = ((wide + (wide & 0x80)) << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        codes = raw.to(tl.float16).to(tl.float32)
    return codes


@triton.constexpr_function
def _entry(table: str, code: int) -> float:
    return CODE_TABLES[table][code]


@triton.jit
def _look_up(pairs: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """The float32 values of pairs of 4-bit codes. Choosing among constants needs no load for each weight."""
    if TABLE == "MXFP4":
        # These bits are the float16 that is 2^14 times smaller.
        values = _halves(((pairs & 0x70007) << 9) | ((pairs & 0x80008) << 12), tl.float16).to(tl.float32) * 16384
    else:
        codes = _halves(pairs & 0xF000F, tl.int16)
        is_odd, is_upper = (codes & 1) != 0, (codes & 2) != 0
        values = tl.full(codes.shape, 0, tl.float32)
        for first in tl.static_range(0, 16, 4):
            lower = tl.where(is_odd, _entry(TABLE, first + 1), _entry(TABLE, first))
            upper = tl.where(is_odd, _entry(TABLE, first + 3), _entry(TABLE, first + 2))
            values = tl.where(codes >= first, tl.where(is_upper, upper, lower), values)
    return values


@triton.jit
def _unpack(
    weight: Weight,
    row: tl.tensor,
    step: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Codes of 4 to 6 bits, two at a time. Each becomes the low bits of a 16-bit float whose last bit is worth 1."""
    CENTRE: tl.constexpr = (128 if scales.dtype == tl.bfloat16 else 1024) + 2 ** (weight.BITS - 1)
    pairs = tl.full((row.shape[0], COLUMNS // 2), 0x43004300 if scales.dtype == tl.bfloat16 else 0x64006400, tl.int32)
    pairs = _insert(pairs, _load_pairs(weight.data, row, step, WIDTH, COLUMNS, 4, 4), 15)
    if weight.BITS > 4:
        high_bits = _load_pairs(weight.high_bits, row, step, WIDTH, COLUMNS, weight.BITS - 4, 1)
        pairs = _insert(pairs, high_bits << 4, 2**weight.BITS - 16)
    if scales.dtype == tl.float32:
        codes = _halves(pairs, tl.float16).to(tl.float32) - CENTRE
        tile = tl.fma(codes, _repeat(scales, COLUMNS), _repeat(offsets, COLUMNS))
    else:
        ones = tl.full(pairs.shape, 1, tl.float32)
        codes = _fma_pairs(pairs, ones.to(scales.dtype), (ones * -CENTRE).to(scales.dtype))
        tile = _halves(_fma_pairs(codes, _repeat(scales, COLUMNS // 2), _repeat(offsets, COLUMNS // 2)), scales.dtype)
    return tile


@triton.jit
def _load_pairs(
    plane: tl.tensor,
    row: tl.tensor,
    step: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """An int32 for each two columns, with their codes at the bottom of its halves. See `weights._pack_words`."""
    WORDS: tl.constexpr = COLUMNS * BITS // 32
    words = tl.reshape(load_plane(plane, row, step, WIDTH * BITS // 32, WORDS), (row.shape[0], WORDS // RUN, RUN))
    shifts = (tl.arange(0, 16 // BITS) * BITS)[None, None, :, None]
    return tl.reshape(words[:, :, None, :] >> shifts, (row.shape[0], COLUMNS // 2))


@triton.jit
def _insert(pairs: tl.tensor, bits: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """Set `bits & MASK` in both halves, in one instruction. Triton's own code takes two."""
    mask = tl.full(pairs.shape, MASK * 0x10001, tl.int32)
    if _INTERPRETED:
        result = (bits & mask) | pairs
    else:
        result = tl.inline_asm_elementwise(_AND_OR, "=r,r,r,r", [bits, mask, pairs], tl.int32, is_pure=True, pack=1)
    return result


@triton.jit
def _fma_pairs(pairs: tl.tensor, factor: tl.tensor, term: tl.tensor) -> tl.tensor:
    """`half x factor + term` for both halves of each int32, in one instruction. Triton's own code takes three."""
    if _INTERPRETED:
        halves = tl.reshape(_halves(pairs, factor.dtype), (pairs.shape[0], pairs.shape[1], 2)).to(tl.float32)
        halves = halves * factor.to(tl.float32)[:, :, None] + term.to(tl.float32)[:, :, None]
        low, high = tl.split(halves.to(factor.dtype).to(tl.uint16, bitcast=True).to(tl.int32))
        result = low | (high << 16)
    else:
        ASSEMBLY: tl.constexpr = _FMA_BFLOAT16 if factor.dtype == tl.bfloat16 else _FMA_FLOAT16
        operands = [pairs, factor.to(tl.int16, bitcast=True), term.to(tl.int16, bitcast=True)]
        result = tl.inline_asm_elementwise(ASSEMBLY, "=r,r,h,h", operands, tl.int32, is_pure=True, pack=1)
    return result


@triton.jit
def _halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
    return tl.reshape(halves, (pairs.shape[0], 2 * pairs.shape[1]))
