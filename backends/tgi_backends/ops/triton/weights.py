"""Weights as kernels see them. They stay quantised, with codes and scales in separate aligned tensors: the planes.

A weight is `scale x (code - middle) + offset`, where `middle` is half of the codes' range, or `scale x table[code]`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tgi_backends.checkpoints.sources.stored import CODE_TABLES, GROUP_FORMATS
from tgi_backends.ops.interface import WeightRows
from tgi_backends.ops.reference import stack_dense
from tgi_backends.ops.triton.block_formats import BLOCK_FORMATS, BlockFormat
from tgi_backends.ops.widening import code_table
from tgi_backends.specs.model import Activation


class Weight(NamedTuple):
    """Contiguous planes with one row for each of the matrix's."""

    data: Tensor  # floats, E4M3, 8-bit codes, or the low four bits of codes as `_pack_words` lays them out
    high_bits: Tensor | None = None  # the other bits of 5-bit and 6-bit codes
    scales: Tensor | None = None  # of each group, and with `OFFSETS` its offset beside it
    row_scales: Tensor | None = None  # a copy of those, if FP8 weights have only one scale in each row
    order: Tensor | None = None  # `WeightRows.order` of each part that was stacked
    BITS: tl.constexpr = tl.constexpr(0)  # 0 for floats
    GROUP: tl.constexpr = tl.constexpr(0)  # the columns that share a scale
    OFFSETS: tl.constexpr = tl.constexpr(False)
    FP8: tl.constexpr = tl.constexpr(False)
    TABLE: tl.constexpr = tl.constexpr("")  # one of `CODE_TABLES`, if the codes are looked up

    def take_rows(self, start: int, stop: int) -> "Weight":
        planes = {name: getattr(self, name) for name in ("data", "high_bits", "scales", "row_scales")}
        return self._replace(**{name: plane[start:stop] for name, plane in planes.items() if plane is not None})


class Factor(NamedTuple):
    """A matmul's weights. It gives activation(x @ weight.T + bias), times (x @ up.T + up_bias) if `GATED`.

    `weight` and `up` have the same `order`.
    """

    weight: Weight
    bias: Tensor | None = None
    up: Weight | None = None
    up_bias: Tensor | None = None
    GATED: tl.constexpr = tl.constexpr(False)  # Triton 3.6 cannot compare `up` with None
    ACTIVATION: tl.constexpr = tl.constexpr("")
    # With a `LIMIT`, the halves make a `ClampedSwiglu` instead. Only experts have one.
    ALPHA: tl.constexpr = tl.constexpr(0.0)
    LIMIT: tl.constexpr = tl.constexpr(0.0)

    def halves(self) -> list[tuple[Weight, Tensor | None]]:
        """The weight with its bias, and if gated, `up` with its own."""
        return [(self.weight, self.bias)] + ([] if self.up is None else [(self.up, self.up_bias)])


def plain(weight: Weight, bias: Tensor | None, activation: Activation | None) -> Factor:
    return Factor(weight, bias, ACTIVATION=tl.constexpr(activation or ""))


def gated(
    gate: Weight, up: Weight, activation: Activation, gate_bias: Tensor | None = None, up_bias: Tensor | None = None
) -> Factor:
    return Factor(gate, gate_bias, up, up_bias, tl.constexpr(True), tl.constexpr(activation))


def stack_weight(parts: Sequence[WeightRows], dtype: torch.dtype, device: torch.device, has_fp8: bool) -> Weight:
    """Stack `parts`, which stay quantised if they share one of `BLOCK_FORMATS`. Unless `has_fp8`, E4M3 is bytes."""
    name = parts[0].block_format
    if name not in BLOCK_FORMATS or any(part.block_format != name for part in parts):
        return Weight(stack_dense(parts, dtype, device))
    layout, is_fp8 = BLOCK_FORMATS[name], name.startswith("FP8")
    rows, width = sum(part.rows for part in parts), max(part.held_columns for part in parts)
    table = next((kind for kind in CODE_TABLES if name.startswith(f"{kind}_G")), "")
    # Narrow integers are scaled in the model's type, two at a time. The scales of other codes keep every digit.
    scale_dtype = dtype if layout.bits < 8 and not table else torch.float32 if name in GROUP_FORMATS else torch.float16
    planes: dict[str, Tensor] = {}
    done = 0
    for part in parts:
        for _, piece in part.pieces():
            for field, plane in _split_planes(piece.to(device), layout).items():
                if field not in planes:
                    columns = plane.shape[1] * width // part.held_columns
                    planes[field] = plane.new_zeros(rows, columns, dtype=scale_dtype if field == "scales" else None)
                planes[field][done : done + len(piece), : plane.shape[1]] = plane
            done += len(piece)
    scales = planes["scales"]
    if is_fp8 and has_fp8:
        planes["data"] = planes["data"].view(torch.float8_e4m3fn)
        if not scales.is_meta and (scales == scales[:, :1]).all():
            planes["row_scales"] = scales[:, 0].clone(memory_format=torch.contiguous_format)
    if any(part.order is not None for part in parts):
        planes["order"] = _stack_orders(parts, width).to(device)
    has_offsets = scales.shape[1] > width // layout.group
    sizes = {"BITS": layout.bits, "GROUP": layout.group, "OFFSETS": has_offsets, "FP8": is_fp8, "TABLE": table}
    return Weight(**planes, **{key: tl.constexpr(value) for key, value in sizes.items()})


def as_float32(weight: Weight) -> Tensor:
    """What the planes hold, in plain PyTorch, to check kernels against. The columns stay in `order`."""
    if weight.scales is None:
        return weight.data.float()
    bits = weight.BITS.value
    if weight.FP8.value:
        codes = weight.data.view(torch.float8_e4m3fn).float()
    elif weight.TABLE.value:
        codes = code_table(weight.TABLE.value, weight.data.device)[_unpack_words(weight.data, 4, 4).int()]
    else:
        codes = weight.data if bits == 8 else _unpack_words(weight.data, 4, 4)
        if weight.high_bits is not None:
            codes |= _unpack_words(weight.high_bits, bits - 4, 1) << 4
        codes = codes.float() - 2 ** (bits - 1)
    groups = codes.unflatten(1, (-1, weight.GROUP.value))
    fields = weight.scales.float().view(*groups.shape[:2], -1)
    return (groups * fields[..., :1] + (fields[..., 1:] if weight.OFFSETS.value else 0)).flatten(1)


def _stack_orders(parts: Sequence[WeightRows], width: int) -> Tensor:
    """Each expert has an order of its own, and so perhaps less padding than the widest."""
    orders = torch.full((len(parts), width), -1, dtype=torch.int32)
    for order, part in zip(orders, parts, strict=True):
        order[: part.held_columns] = torch.arange(part.columns) if part.order is None else part.order
    return orders


def _split_planes(raw: Tensor, layout: BlockFormat) -> dict[str, Tensor]:
    codes, scales, offsets, zeros = layout.split(raw.reshape(-1, layout.block_bytes))
    # Signed bytes have their middle at 0 until the top bit is flipped.
    is_signed = codes.dtype == torch.int8
    middle = 0 if is_signed else 2 ** (layout.bits - 1)
    codes = (codes.view(torch.uint8) ^ 0x80 if is_signed else codes).reshape(len(raw), -1)
    if zeros is not None:
        scales = torch.stack([scales, (middle - zeros) * scales], dim=-1)
    elif offsets is not None:
        scales = torch.stack([scales, offsets + middle * scales], dim=-1)
    planes = {"data": codes if layout.bits == 8 else _pack_words(codes & 15, 4, 4)}
    if layout.bits in (5, 6):
        planes["high_bits"] = _pack_words(codes >> 4, layout.bits - 4, 1)
    return planes | {"scales": scales.reshape(len(raw), -1)}


def _pack_words(codes: Tensor, bits: int, run: int) -> Tensor:
    """Two neighbouring codes lie at the same place in the halves of an int32, so that one mask takes out both.

    Such pairs are dealt in turn to `run` words. With a run of four, a word holds what tensor cores want of one thread.
    """
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)[:, None]
    places = codes.unflatten(1, (-1, 2, len(shifts), 2 * run))  # [rows, runs, byte of a half, place in it, half]
    return (places << shifts).sum(3, dtype=torch.uint8).transpose(2, 3).flatten(1).view(torch.int32)


def _unpack_words(words: Tensor, bits: int, run: int) -> Tensor:
    shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=words.device)[:, None]
    return ((words.view(torch.int16).unflatten(1, (-1, 1, 2 * run)) >> shifts) & (2**bits - 1)).flatten(1)
