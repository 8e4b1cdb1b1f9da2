"""Dequantises blocks to float32, in plain PyTorch on their own device. Nothing is read on the host."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from tgi_backends.checkpoints.sources.stored import CODE_TABLES, GROUP_FORMATS, SIZES


def widen(raw: Tensor, block_format: str) -> Tensor:
    """`raw` is uint8 `[rows, bytes]`."""
    kind = GROUP_FORMATS[block_format][0] if block_format in GROUP_FORMATS else block_format
    return _DECODERS[kind](raw.reshape(-1, SIZES[block_format][1])).reshape(len(raw), -1)


def _field(blocks: Tensor, start: int, stop: int | None, dtype: torch.dtype = torch.float16) -> Tensor:
    return blocks[:, start:stop].clone(memory_format=torch.contiguous_format).view(dtype).float()


def _codes(packed: Tensor, run: int, bits: int) -> Tensor:
    """Each `run` bytes hold `run` codes in their lowest `bits`, the next `run` codes above those, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    return ((packed.unflatten(1, (-1, 1, run)) >> shifts) & (2**bits - 1)).flatten(1)


def _five_bit_codes(packed: Tensor) -> Tensor:
    return _codes(packed[:, :4], 1, 1) << 4 | _codes(packed[:, 4:], 16, 4)


def _k_quant(blocks: Tensor, bits: int) -> Tensor:
    """Eight runs of 32 weights, each with a six-bit scale and a six-bit minimum."""
    scales, minima, rest = blocks[:, 4:16].chunk(3, dim=1)
    scales = torch.cat([scales & 63, scales >> 6 << 4 | rest & 15], dim=1) * _field(blocks, 0, 2)
    minima = torch.cat([minima & 63, minima >> 6 << 4 | rest >> 4], dim=1) * _field(blocks, 2, 4)
    codes = _codes(blocks[:, -128:], 32, 4)
    if bits == 5:
        codes = codes | _codes(blocks[:, 16:48], 32, 1) << 4
    return codes.unflatten(1, (8, 32)) * scales[..., None] - minima[..., None]


def _q6_k(blocks: Tensor) -> Tensor:
    codes = _codes(blocks[:, :128], 64, 4) | _codes(blocks[:, 128:192], 32, 2) << 4
    scales = _field(blocks, 192, 208, torch.int8) * _field(blocks, 208, 210)
    return (codes.unflatten(1, (16, 16)) - 32.0) * scales[..., None]


@cache
def code_table(kind: str, device: torch.device) -> Tensor:
    """Kept, since a copy to the GPU could not be captured in a graph."""
    return torch.tensor(CODE_TABLES[kind], dtype=torch.float32, device=device)


def _looked_up(blocks: Tensor, kind: str) -> Tensor:
    return _field(blocks, 0, 4, torch.float32) * code_table(kind, blocks.device)[_codes(blocks[:, 4:], 16, 4).int()]


_DECODERS: dict[str, Callable[[Tensor], Tensor]] = {
    "Q8_0": lambda blocks: _field(blocks, 0, 2) * _field(blocks, 2, None, torch.int8),
    "Q4_0": lambda blocks: _field(blocks, 0, 2) * (_codes(blocks[:, 2:], 16, 4) - 8.0),
    "Q4_1": lambda blocks: _field(blocks, 0, 2) * _codes(blocks[:, 4:], 16, 4) + _field(blocks, 2, 4),
    "Q5_0": lambda blocks: _field(blocks, 0, 2) * (_five_bit_codes(blocks[:, 2:]) - 16.0),
    "Q5_1": lambda blocks: _field(blocks, 0, 2) * _five_bit_codes(blocks[:, 4:]) + _field(blocks, 2, 4),
    "Q4_K": partial(_k_quant, bits=4),
    "Q5_K": partial(_k_quant, bits=5),
    "Q6_K": _q6_k,
    "INT4": lambda blocks: _field(blocks, 0, 4, torch.float32) * (_codes(blocks[:, 6:], 16, 4) - _field(blocks, 4, 6)),
    "INT8": lambda blocks: (
        _field(blocks, 0, 4, torch.float32) * (_field(blocks, 6, None, torch.int8) - _field(blocks, 4, 6))
    ),
    "FP8": lambda blocks: _field(blocks, 0, 4, torch.float32) * _field(blocks, 4, None, torch.float8_e4m3fn),
    **{kind: partial(_looked_up, kind=kind) for kind in CODE_TABLES},
}
