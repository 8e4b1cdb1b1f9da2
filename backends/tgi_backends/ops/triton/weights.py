"""Weights as kernels see them. Blocks stay quantised, with each field in an aligned plane of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.checkpoints.sources.stored import GROUP_FORMATS
from tgi_backends.ops.interface import WeightRows
from tgi_backends.ops.reference import stack_dense
from tgi_backends.ops.triton.block_formats import BLOCK_FORMATS, BlockFormat


class Weight(NamedTuple):
    """Contiguous planes with one row for each of the matrix's. See `block_formats` for their meaning."""

    data: Tensor  # floats, int8 codes, the bytes of E4M3, or the low four bits of eight codes in each int32
    high_bits: Tensor | None = None  # the other bits of those eight codes
    scales: Tensor | None = None
    offsets: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None  # `WeightRows.order` of each part that was stacked
    BITS: tl.constexpr = tl.constexpr(0)  # 0 for floats
    GROUP: tl.constexpr = tl.constexpr(0)  # the columns that are unpacked together, which no tile is narrower than
    SPAN: tl.constexpr = tl.constexpr(1)  # this many of those share a scale
    TINY_FLOATS: tl.constexpr = tl.constexpr(False)


def stack_weight(parts: Sequence[WeightRows], dtype: torch.dtype, device: torch.device) -> Weight:
    """Stack `parts`, which stay quantised if they share one of `BLOCK_FORMATS`."""
    name = parts[0].block_format
    if name not in BLOCK_FORMATS or any(part.block_format != name for part in parts):
        return Weight(stack_dense(parts, dtype, device))
    layout = BLOCK_FORMATS[name]
    rows, width = sum(part.rows for part in parts), max(part.held_columns for part in parts)
    # The product of a K-quant's two scales is rounded to float16, which is no worse than 16-bit arithmetic does anyway.
    scale_dtype = torch.float32 if dtype == torch.float32 or name in GROUP_FORMATS else torch.float16
    dtypes = {"scales": scale_dtype, "offsets": scale_dtype, "zeros": torch.float16}
    planes: dict[str, Tensor] = {}
    done = 0
    for part in parts:
        for _, piece in part.pieces():
            for field, plane in _split_planes(piece.to(device), layout).items():
                if field not in planes:
                    columns = plane.shape[1] * width // part.held_columns
                    planes[field] = plane.new_zeros(rows, columns, dtype=dtypes.get(field))
                planes[field][done : done + len(piece), : plane.shape[1]] = plane
            done += len(piece)
    if any(part.order is not None for part in parts):
        planes["order"] = _stack_orders(parts, width).to(device)
    group = min(layout.group, 32)
    sizes = {"BITS": layout.bits, "GROUP": group, "SPAN": layout.group // group, "TINY_FLOATS": name.startswith("FP8")}
    return Weight(**planes, **{key: tl.constexpr(value) for key, value in sizes.items()})


def _stack_orders(parts: Sequence[WeightRows], width: int) -> Tensor:
    """Each expert has an order of its own, and so perhaps less padding than the widest."""
    orders = torch.full((len(parts), width), -1, dtype=torch.int32)
    for order, part in zip(orders, parts, strict=True):
        order[: part.held_columns] = torch.arange(part.columns) if part.order is None else part.order
    return orders


def _split_planes(raw: Tensor, layout: BlockFormat) -> dict[str, Tensor]:
    fields = layout.split(raw.reshape(-1, layout.block_bytes))._asdict()
    planes = {name: field.reshape(len(raw), -1) for name, field in fields.items() if field is not None}
    codes = planes.pop("codes")
    planes["data"] = codes if layout.bits == 8 else _join_bits(codes & 15, 4).view(torch.int32)
    if layout.bits in (5, 6):
        high_bits = _join_bits(codes >> 4, layout.bits - 4)
        planes["high_bits"] = high_bits if layout.bits == 5 else high_bits.view(torch.int16)
    return planes


def _join_bits(codes: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
    return (codes.unflatten(1, (-1, len(shifts))) << shifts).sum(-1, dtype=torch.uint8)


@triton.jit
def load_weights(
    weight: Weight, row: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """`COLUMNS` columns from `first` on, of the existing int64 rows `row`. Those past `WIDTH` are 0."""
    if weight.BITS == 0:
        column = (first + tl.arange(0, COLUMNS))[None, :]
        address = weight.data + row[:, None] * WIDTH + column
        tile = tl.load(address) if WIDTH % COLUMNS == 0 else tl.load(address, column < WIDTH, 0.0)
    else:
        tile = tl.reshape(_dequantise(weight, row, first, WIDTH, COLUMNS), (row.shape[0], COLUMNS))
    return tile


@triton.jit
def _dequantise(
    weight: Weight, row: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    GROUPS: tl.constexpr = WIDTH // weight.GROUP
    column_group = (tl.arange(0, COLUMNS // weight.GROUP) + first // weight.GROUP)[None, :, None]
    inside = (column_group < GROUPS) | (WIDTH % COLUMNS == 0)
    group = row[:, None, None] * GROUPS + column_group
    scale = tl.load(weight.scales + group // weight.SPAN, inside, 0.0).to(tl.float32)
    offset = 0.0  # or with `zeros`, the zero point
    if weight.offsets is not None:
        offset = tl.load(weight.offsets + group, inside, 0.0).to(tl.float32)
    if weight.zeros is not None:
        offset = tl.load(weight.zeros + group // weight.SPAN, inside, 0.0).to(tl.float32)

    if weight.BITS == 8:
        member = tl.arange(0, weight.GROUP)[None, None, :]
        codes = tl.load(weight.data + group * weight.GROUP + member, inside, 0)
        if weight.TINY_FLOATS:
            # Cards before Ada cannot convert E4M3. These bits are the float16 that is 256 times smaller.
            wide = codes.to(tl.int32)
            halves = ((wide + (wide & 0x80)) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
            tile = halves.to(tl.float32) * (256 * scale)
        else:
            tile = (codes.to(tl.float32) - offset) * scale
    else:
        word = group * (weight.GROUP // 8) + tl.arange(0, weight.GROUP // 8)[None, None, :]
        words = tl.load(weight.data + word, inside, 0)
        high_bits = words if weight.BITS == 4 else tl.load(weight.high_bits + word, inside, 0).to(tl.int32) << 4
        tile = _unpack(weight, words, high_bits, scale, offset, 0, 1)
    return tile


@triton.jit
def _unpack(
    weight: Weight,
    words: tl.tensor,
    high_bits: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    PLACE: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Every `STEP`th weight of each word from `PLACE` on, along new axes.

    Joining keeps a word's weights in the thread that holds it. Broadcasting would scatter them through shared memory.
    """
    if STEP < 8:
        even = _unpack(weight, words, high_bits, scale, offset, PLACE, 2 * STEP)
        weights = tl.join(even, _unpack(weight, words, high_bits, scale, offset, PLACE + STEP, 2 * STEP))
    else:
        codes = (words >> (4 * PLACE)) & 15
        if weight.BITS > 4:
            codes |= (high_bits >> ((weight.BITS - 4) * PLACE)) & (2**weight.BITS - 16)
        # The code becomes the low bits of the float 2^23, which is cheaper than a conversion.
        raised = (codes | 0x4B000000).to(tl.float32, bitcast=True)
        if weight.zeros is not None:
            weights = (raised - (2**23 + offset)) * scale
        elif weight.offsets is None:
            weights = (raised - (2**23 + 2 ** (weight.BITS - 1))) * scale
        else:
            weights = tl.fma(raised - 2**23, scale, offset)
    return weights
