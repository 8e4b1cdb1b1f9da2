"""Quantising float weights while they load, a few rows at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tgi_backends.checkpoints.sources.stored import SIZES
from tgi_backends.ops.interface import Ops, WeightRows

_WEIGHTS_PER_PASS = 1 << 18  # on a CPU, so that the many passes over them stay in its cache
_LARGEST_E4M3 = 448
# The candidates of the 4-bit search: how far beyond the values 0 and 15 a block's least and greatest weights fall.
# Each is under a half, so that they still round to 0 and 15.
_MARGINS = ((0.25, 0.25), (0.25, -0.25), (-0.25, 0.25), (-0.25, -0.25))
# The search first rounds a block's range to this many steps. Its sums are then exact, and the same on any shards.
_TICKS = 4096


def rounded(weight: WeightRows, block_format: str, ops: Ops[Any, Any]) -> WeightRows:
    """Quantise a float weight as it is read. Its rows need not fill their last block."""
    size, round_blocks = SIZES[block_format][0], _ROUNDERS[block_format]

    def convert(rows: Tensor) -> Tensor:
        rows = rows.to(ops.device).float()
        if missing := weight.held_columns - rows.shape[1]:
            rows = functional.pad(rows, (0, missing))
        return round_blocks(rows.reshape(-1, size)).view(len(rows), -1)

    def read(start: int, stop: int) -> Tensor:
        rows = weight.read(start, stop)
        if ops.device.type != "cpu":
            return convert(rows)
        with ThreadPoolExecutor(ops.threads) as pool:
            return torch.cat(list(pool.map(convert, rows.split(max(_WEIGHTS_PER_PASS // weight.held_columns, 1)))))

    return WeightRows(weight.rows, weight.columns, read, block_format, weight.order)


def _join(*fields: Tensor) -> Tensor:
    return torch.cat([field.contiguous().flatten().view(torch.uint8).view(len(field), -1) for field in fields], dim=1)


def _inverse(scales: Tensor) -> Tensor:
    return scales.float().reciprocal().nan_to_num_(posinf=0)


def _q8_0(blocks: Tensor) -> Tensor:
    scales = (blocks.abs().amax(1, keepdim=True) / 127).half()
    return _join(scales, (blocks * _inverse(scales)).round_().clamp_(-127, 127).to(torch.int8))


def _fp8(blocks: Tensor) -> Tensor:
    scales = blocks.abs().amax(1, keepdim=True) / _LARGEST_E4M3
    codes = (blocks * _inverse(scales)).clamp_(-_LARGEST_E4M3, _LARGEST_E4M3)
    return _join(scales, codes.to(torch.float8_e4m3fn))


def _nibbles(columns: Tensor, scales: Tensor, minima: Tensor) -> Tensor:
    """The nearest 4-bit values, as floats. A block is a column, so that sums over it are plain vector additions."""
    return (columns - minima).mul_(_inverse(scales)).round_().clamp_(0, 15)


def _fit_nibbles(columns: Tensor) -> tuple[Tensor, Tensor]:
    """Each block's scale and minimum: of several ways to round it, the one whose least-squares line fits best."""
    count, least = len(columns), columns.amin(0)
    tick = (columns.amax(0) - least) / _TICKS
    ticks = (columns - least).mul_(_inverse(tick)).round_()
    codes, products = torch.empty_like(ticks), torch.empty_like(ticks)
    sums = ticks.new_empty(3, len(_MARGINS), ticks.shape[1])
    for index, (below, above) in enumerate(_MARGINS):
        torch.add(torch.tensor(-below), ticks, alpha=(15 + below + above) / _TICKS, out=codes).round_()
        torch.sum(codes, 0, out=sums[0, index])
        torch.sum(torch.mul(codes, ticks, out=products), 0, out=sums[1, index])
        torch.sum(codes.mul_(codes), 0, out=sums[2, index])
    mean, middles = ticks.sum(0) / count, sums[0] / count
    covariances = sums[1] - sums[0] * mean
    slopes = covariances / (sums[2] - sums[0] * middles).clamp_min_(1e-3)
    best = (slopes * covariances).max(0, keepdim=True).indices  # by what each line takes off the squared error
    slope, middle = slopes.gather(0, best)[0], middles.gather(0, best)[0]
    return slope * tick, least + (mean - slope * middle) * tick


def _q4_1(blocks: Tensor) -> Tensor:
    columns = blocks.T.contiguous()
    scales, minima = (factors.half() for factors in _fit_nibbles(columns))
    codes = _nibbles(columns, scales, minima.float())
    return _join(scales, minima, codes[:16].add(codes[16:], alpha=16).to(torch.uint8).T)


def _six_bits(values: Tensor) -> tuple[Tensor, Tensor]:
    """Eight values as multiples of one float16."""
    factors = (values.amax(1, keepdim=True) / 63).half()
    return factors, (values * _inverse(factors)).round_().clamp_(0, 63)


def _q4_k(blocks: Tensor) -> Tensor:
    columns = blocks.view(-1, 32).T.contiguous()
    scales, minima = _fit_nibbles(columns)
    # The format has no minimum above zero, so such a block's codes must reach further.
    fitted_middle = minima + 7.5 * scales
    scale_factors, scale_steps = _six_bits((scales + minima.clamp_min(0) / 15).view(-1, 8))
    scales = (scale_factors * scale_steps).flatten()
    depth_factors, depth_steps = _six_bits(
        (7.5 * scales - fitted_middle).where(minima < 0, 0).clamp_min_(0).view(-1, 8)
    )
    codes = _nibbles(columns, scales, -(depth_factors * depth_steps).flatten()).view(32, -1, 2)
    pairs = codes[..., 0].add(codes[..., 1], alpha=16).to(torch.uint8).T.reshape(len(blocks), -1)
    (a, b), (c, d) = (steps.to(torch.uint8).chunk(2, dim=1) for steps in (scale_steps, depth_steps))
    return _join(scale_factors, depth_factors, a | b >> 4 << 6, c | d >> 4 << 6, b & 15 | d << 4, pairs)


_ROUNDERS: dict[str, Callable[[Tensor], Tensor]] = {
    "Q8_0": _q8_0,
    "Q4_1": _q4_1,
    "Q4_K": _q4_k,
    "FP8_G32": _fp8,
    "FP8_G128": _fp8,
}
