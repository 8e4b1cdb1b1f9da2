"""The block formats, GGUF's and our own, taken apart into the fields that they have in common.

In each, a weight is `scale x (code - zero) + offset`, with one scale and offset for a group of 16 to 128 weights.
A code is one weight's quantised value. In the formats of `CODE_TABLES` a weight is `scale x table[code]`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_backends.checkpoints.sources.stored import CODE_TABLES, GROUP_FORMATS, SIZES


class Fields(NamedTuple):
    """Each is `[blocks, any]`."""

    codes: Tensor  # one byte for each weight, in order
    scales: Tensor  # float32, one for each group
    offsets: Tensor | None = None
    zeros: Tensor | None = None  # with neither, unsigned codes have their zero half way up


class BlockFormat(NamedTuple):
    bits: int
    group: int
    block_bytes: int
    split: Callable[[Tensor], Fields]


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _spread(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold `run` values in their lowest `bits`, the next `run` in the bits above, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    return ((packed.unflatten(1, (-1, 1, run)) >> shifts) & ((1 << bits) - 1)).flatten(1)


def _five_bits(tail: Tensor) -> Tensor:
    return _spread(tail[:, 4:], 4, 16) | _spread(tail[:, :4], 1, 1) << 4


def _with_six_bit_scales(blocks: Tensor, codes: Tensor) -> Fields:
    scales, minimums, rest = blocks[:, 4:16].chunk(3, dim=1)
    sub_scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], dim=1)
    sub_offsets = torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], dim=1)
    return Fields(codes, _half(blocks, 0) * sub_scales, -_half(blocks, 2) * sub_offsets)


def _q4_k(blocks: Tensor) -> Fields:
    return _with_six_bit_scales(blocks, _spread(blocks[:, 16:], 4, 32))


def _q5_k(blocks: Tensor) -> Fields:
    return _with_six_bit_scales(blocks, _spread(blocks[:, 48:], 4, 32) | _spread(blocks[:, 16:48], 1, 32) << 4)


def _q6_k(blocks: Tensor) -> Fields:
    codes = _spread(blocks[:, :128], 4, 64) | _spread(blocks[:, 128:192], 2, 32) << 4
    return Fields(codes, _half(blocks, 208) * blocks[:, 192:208].view(torch.int8))


def _single(blocks: Tensor) -> Tensor:
    return blocks[:, :4].clone(memory_format=torch.contiguous_format).view(torch.float32)


_GROUP_SPLITS: dict[str, Callable[[Tensor], Fields]] = {
    "INT4": lambda b: Fields(_spread(b[:, 6:], 4, 16), _single(b), zeros=_half(b, 4)),
    "INT8": lambda b: Fields(b[:, 6:].view(torch.int8), _single(b), zeros=_half(b, 4)),
    "FP8": lambda b: Fields(b[:, 4:], _single(b)),
    **dict.fromkeys(CODE_TABLES, lambda b: Fields(_spread(b[:, 4:], 4, 16), _single(b))),
}
BLOCK_FORMATS = {
    "Q8_0": BlockFormat(8, 32, 34, lambda b: Fields(b[:, 2:].view(torch.int8), _half(b, 0))),
    "Q4_0": BlockFormat(4, 32, 18, lambda b: Fields(_spread(b[:, 2:], 4, 16), _half(b, 0))),
    "Q4_1": BlockFormat(4, 32, 20, lambda b: Fields(_spread(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2))),
    "Q5_0": BlockFormat(5, 32, 22, lambda b: Fields(_five_bits(b[:, 2:]), _half(b, 0))),
    "Q5_1": BlockFormat(5, 32, 24, lambda b: Fields(_five_bits(b[:, 4:]), _half(b, 0), _half(b, 2))),
    "Q4_K": BlockFormat(4, 32, 144, _q4_k),
    "Q5_K": BlockFormat(5, 32, 176, _q5_k),
    "Q6_K": BlockFormat(6, 16, 210, _q6_k),
    **{
        name: BlockFormat(int(kind[-1]), *SIZES[name], _GROUP_SPLITS[kind]) for name, (kind, _) in GROUP_FORMATS.items()
    },
}
