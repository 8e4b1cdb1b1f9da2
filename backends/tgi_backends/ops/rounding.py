"""Quantising float weights while they load, a few rows at a time."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tgi_backends.checkpoints.sources.stored import SIZES
from tgi_backends.ops.interface import Ops, WeightRows

_WEIGHTS_PER_PASS = 1 << 18  # on a CPU, so that the many passes over them stay in its cache
_LARGEST_E4M3 = 448
# The candidates of the search for scales: how far beyond the first and last codes a block's least and greatest weights
# fall. Each is under a half, so that they still round to a code.
_MARGINS = ((0.25, 0.25), (0.25, -0.25), (-0.25, 0.25), (-0.25, -0.25))
_SCALE_MARGINS = (0.4, 0.0, -0.4, -0.9)  # the same for the largest weight alone, in formats with no minimum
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


def _packed(codes: Tensor, run: int, bits: int) -> Tensor:
    """Bytes `[blocks, n]` from the lowest `bits` of each code, laid out as `widening` reads them."""
    first, *others = (codes & 2**bits - 1).unflatten(0, (-1, 8 // bits, run)).unbind(1)
    for place, other in enumerate(others, 1):
        first.add_(other, alpha=1 << place * bits)
    return first.flatten(0, 1).T


def _nearest(columns: Tensor, scales: Tensor, minima: Tensor, top: int) -> Tensor:
    """Codes from 0 to `top`. A block is a column, so that sums over it are plain vector additions."""
    return (columns - minima).mul_(_inverse(scales)).round_().clamp_(0, top).to(torch.uint8)


def _by_superblock(codes: Tensor) -> Tensor:
    """Join the columns of each 256 weights."""
    return codes.unflatten(1, (-1, 256 // len(codes))).permute(2, 0, 1).reshape(256, -1)


def _code_sums(ticks: Tensor, candidates: Sequence[tuple[float, float]], most: int | None = None) -> Tensor:
    """For each (slope, offset) that turns ticks into codes, the sums of the codes, codes x ticks, and their squares."""
    codes, products = torch.empty_like(ticks), torch.empty_like(ticks)
    sums = ticks.new_empty(3, len(candidates), ticks.shape[1])
    for index, (slope, offset) in enumerate(candidates):
        torch.add(torch.tensor(offset), ticks, alpha=slope / _TICKS, out=codes).round_()
        if most:
            codes.clamp_max_(most)
        torch.sum(codes, 0, out=sums[0, index])
        torch.sum(torch.mul(codes, ticks, out=products), 0, out=sums[1, index])
        torch.sum(codes.mul_(codes), 0, out=sums[2, index])
    return sums


def _fit_line(columns: Tensor) -> tuple[Tensor, Tensor]:
    """Each block's scale and minimum: of several ways to round it, the one whose least-squares line fits best."""
    count, least = len(columns), columns.amin(0)
    tick = (columns.amax(0) - least) / _TICKS
    ticks = (columns - least).mul_(_inverse(tick)).round_()
    sums = _code_sums(ticks, [(15 + below + above, -below) for below, above in _MARGINS])
    mean, middles = ticks.sum(0) / count, sums[0] / count
    covariances = sums[1] - sums[0] * mean
    slopes = covariances / (sums[2] - sums[0] * middles).clamp_min_(1e-3)
    best = (slopes * covariances).max(0, keepdim=True).indices  # by what each line takes off the squared error
    slope, middle = slopes.gather(0, best)[0], middles.gather(0, best)[0]
    return slope * tick, least + (mean - slope * middle) * tick


def _extremes(values: Tensor, dim: int) -> Tensor:
    least, greatest = values.amin(dim), values.amax(dim)
    return least.where(-least > greatest, greatest)


def _fit_scale(columns: Tensor, zero: int) -> Tensor:
    """The same with no minimum, for values from `-zero` to `zero - 1`. The largest weight takes the longer side."""
    tick = _extremes(columns, 0) / -_TICKS
    ticks = (columns * _inverse(tick)).round_()
    _, products, squares = _code_sums(ticks, [(zero + margin, 0.0) for margin in _SCALE_MARGINS], zero - 1)
    slopes = products / squares.clamp_min_(1)
    return slopes.gather(0, (slopes * products).max(0, keepdim=True).indices)[0] * tick


def _q5_0(blocks: Tensor) -> Tensor:
    columns = blocks.T.contiguous()
    scales = _fit_scale(columns, 16).half()
    codes = _nearest(columns, scales, -16 * scales.float(), 31)
    return _join(scales, _packed(codes >> 4, 1, 1), _packed(codes, 16, 4))


def _six_bits(values: Tensor) -> tuple[Tensor, Tensor]:
    """Eight values as multiples of one float16."""
    factors = (values.amax(1, keepdim=True) / 63).half()
    return factors, (values * _inverse(factors)).round_().clamp_(0, 63)


def _q4_k(blocks: Tensor) -> Tensor:
    columns = blocks.view(-1, 32).T.contiguous()
    scales, minima = _fit_line(columns)
    # The format has no minimum above zero, so such a block's codes must reach further.
    fitted_middle = minima + 7.5 * scales
    scale_factors, scale_steps = _six_bits((scales + minima.clamp_min(0) / 15).view(-1, 8))
    scales = (scale_factors * scale_steps).flatten()
    depth_factors, depth_steps = _six_bits(
        (7.5 * scales - fitted_middle).where(minima < 0, 0).clamp_min_(0).view(-1, 8)
    )
    codes = _by_superblock(_nearest(columns, scales, -(depth_factors * depth_steps).flatten(), 15))
    (a, b), (c, d) = (steps.to(torch.uint8).chunk(2, dim=1) for steps in (scale_steps, depth_steps))
    steps = a | b >> 4 << 6, c | d >> 4 << 6, b & 15 | d << 4
    return _join(scale_factors, depth_factors, *steps, _packed(codes, 32, 4))


def _q6_k(blocks: Tensor) -> Tensor:
    columns = blocks.view(-1, 16).T.contiguous()
    fitted = _fit_scale(columns, 32).view(-1, 16)
    factors = (_extremes(fitted, 1)[:, None] / -128).half()
    steps = (fitted * _inverse(factors)).round_().clamp_(-128, 127)
    scales = (factors * steps).flatten()
    codes = _by_superblock(_nearest(columns, scales, -32 * scales, 63))
    return _join(_packed(codes, 64, 4), _packed(codes >> 4, 32, 2), steps.to(torch.int8), factors)


_ROUNDERS: dict[str, Callable[[Tensor], Tensor]] = {
    "Q8_0": _q8_0,
    "Q5_0": _q5_0,
    "Q4_K": _q4_k,
    "Q6_K": _q6_k,
    "FP8_G32": _fp8,
    "FP8_G128": _fp8,
}
