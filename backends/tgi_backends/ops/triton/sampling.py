"""Filters and the random draw without sorting: each filter's threshold is found by bisection over the row."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.ops.interface import SamplingTensors
from tgi_backends.ops.triton.launch import fit_tile

_INFINITY = tl.constexpr(float("inf"))
_LARGEST = tl.constexpr(3.4028234663852886e38)


def sample(logits: Tensor, params: SamplingTensors, token_ids: Tensor, logprobs: Tensor) -> None:
    count, vocabulary = logits.shape
    _, block = fit_tile(vocabulary, 4096, 4096)
    _sample[(count,)](
        logits,
        logits.stride(0),
        params.settings,
        params.settings.stride(0),
        params.noise_keys,
        params.noise_keys.stride(0),
        int(params.any_sampled),
        token_ids,
        logprobs,
        vocabulary,
        block,
        num_warps=min(max(block // 256, 1), 16),
    )


@triton.jit(
    do_not_specialize=["settings", "settings_stride", "keys", "keys_stride", "any_sampled", "token_ids", "logprobs"]
)
def _sample(
    logits: tl.tensor,
    stride: tl.tensor,
    settings: tl.tensor,
    settings_stride: tl.tensor,
    keys: tl.tensor,
    keys_stride: tl.tensor,
    any_sampled: tl.tensor,
    token_ids: tl.tensor,
    logprobs: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * stride
    token, best, total = _find_best(row, SIZE, BLOCK)
    logprob = tl.where(total > 0, -tl.log(total), float("nan"))
    setting = settings + index * settings_stride
    temperature = tl.load(setting, any_sampled != 0, 0.0)
    if (temperature > 0) & (total > 0):
        lowest = _rescale(row, best, temperature, SIZE, BLOCK)
        floor, centre, radius = _apply_filters(row, setting, lowest, SIZE, BLOCK)
        token, logprob = _draw(row, keys + index * keys_stride, floor, centre, radius, SIZE, BLOCK)
    tl.store(token_ids + index, token)
    tl.store(logprobs + index, logprob)


@triton.jit
def _find_best(row: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """The first best token, its logit, and the sum of exp(logit - best), which a NaN in the row makes NaN."""
    best = tl.full((BLOCK,), -_LARGEST, tl.float32)
    holder = tl.full((BLOCK,), 0, tl.int32)
    total = tl.full((BLOCK,), 0.0, tl.float32)
    for first in tl.range(0, SIZE, BLOCK, num_stages=3):
        token = first + tl.arange(0, BLOCK)
        logit = tl.load(row + token, token < SIZE, -_INFINITY)
        better = logit > best
        ratio = tl.exp(-tl.abs(logit - best))
        total = tl.where(better, total * ratio + 1, total + ratio)
        best, holder = tl.where(better, logit, best), tl.where(better, token, holder)
    overall = tl.max(best)
    return tl.min(tl.where(best == overall, holder, SIZE - 1)), overall, tl.sum(total * tl.exp(best - overall))


@triton.jit
def _rescale(
    row: tl.tensor, best: tl.tensor, temperature: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Turn the logits into scores, of which the best is 0, and give the lowest finite one."""
    lowest = tl.full((BLOCK,), 0.0, tl.float32)
    for first in range(0, SIZE, BLOCK):
        token = first + tl.arange(0, BLOCK)
        score = tl.div_rn(tl.load(row + token, token < SIZE, -_INFINITY) - best, temperature)
        tl.store(row + token, score, token < SIZE)
        lowest = tl.where(score >= -_LARGEST, tl.minimum(lowest, score), lowest)
    # Later passes may give a score to another thread than the one that wrote it.
    tl.debug_barrier()
    return tl.min(lowest)


@triton.jit
def _apply_filters(
    row: tl.tensor, setting: tl.tensor, floor: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """The scores that remain are those from `floor` up that lie within `radius` of `centre`."""
    top_k, top_p = tl.load(setting + 1), tl.load(setting + 2)
    typical_p, min_p = tl.load(setting + 3), tl.load(setting + 4)
    if (top_k > 0) & (top_k < SIZE):
        floor = -_find_radius(row, floor, 0.0, top_k, False, SIZE, BLOCK)
    if top_p < 1:
        total, _ = _weigh(row, floor, SIZE, BLOCK)
        floor = -_find_radius(row, floor, 0.0, top_p * total, True, SIZE, BLOCK)
    if min_p > 0:
        floor = tl.maximum(floor, tl.minimum(tl.log(min_p), 0.0))
    centre, radius = tl.full((), 0.0, tl.float32), -floor
    if typical_p < 1:
        # A token's surprise minus the entropy is the mean score minus its own.
        total, centre = _weigh(row, floor, SIZE, BLOCK)
        radius = _find_radius(row, floor, centre, typical_p * total, True, SIZE, BLOCK)
    return floor, centre, radius


@triton.jit
def _weigh(row: tl.tensor, floor: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """The total weight of the scores from `floor` up, and their weighted mean."""
    total = tl.full((BLOCK,), 0.0, tl.float32)
    moment = tl.full((BLOCK,), 0.0, tl.float32)
    for first in tl.range(0, SIZE, BLOCK, num_stages=3):
        token = first + tl.arange(0, BLOCK)
        score = tl.load(row + token, token < SIZE, -_INFINITY)
        weight = tl.where(score >= floor, tl.exp(score), 0.0)
        total += weight
        moment += weight * tl.maximum(score, floor)
    overall = tl.sum(total)
    return overall, tl.sum(moment) / overall


@triton.jit
def _find_radius(
    row: tl.tensor,
    floor: tl.tensor,
    centre: tl.tensor,
    wanted: tl.tensor,
    WEIGHTED: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The least distance from `centre` that takes in the `wanted` number, or weight, of the scores from `floor` up.

    Each pass moves one bound to a distance that occurs, so the search is exact and ends when the bounds meet.
    """
    low, high = tl.full((), 0.0, tl.float32), -floor
    while low < high:
        middle = low + (high - low) * 0.5
        middle = tl.where(middle < high, middle, low)
        found = tl.full((BLOCK,), 0.0, tl.float32)
        below = tl.full((BLOCK,), -1.0, tl.float32)
        above = tl.full((BLOCK,), _INFINITY, tl.float32)
        for first in tl.range(0, SIZE, BLOCK, num_stages=3):
            token = first + tl.arange(0, BLOCK)
            score = tl.load(row + token, token < SIZE, -_INFINITY)
            distance = tl.where(score >= floor, tl.abs(score - centre), _INFINITY)
            within = distance <= middle
            found += tl.where(within, tl.exp(score) if WEIGHTED else 1.0, 0.0)
            below = tl.where(within, tl.maximum(below, distance), below)
            above = tl.where(within, above, tl.minimum(above, distance))
        inner = tl.max(below)
        enough = (tl.sum(found) >= wanted) & (inner >= 0)
        low, high = tl.where(enough, low, tl.min(above)), tl.where(enough, inner, high)
    return high


@triton.jit
def _draw(
    row: tl.tensor,
    key: tl.tensor,
    floor: tl.tensor,
    centre: tl.tensor,
    radius: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Strike out the filtered scores, and give the token that wins the race of the others, with its logprob."""
    first_key, second_key = tl.load(key).to(tl.uint32, bitcast=True), tl.load(key + 1).to(tl.uint32, bitcast=True)
    best = tl.full((BLOCK,), -_INFINITY, tl.float32)
    holder = tl.full((BLOCK,), 0, tl.int32)
    total = tl.full((BLOCK,), 0.0, tl.float32)
    for first in range(0, SIZE, BLOCK):
        token = first + tl.arange(0, BLOCK)
        score = tl.load(row + token, token < SIZE, -_INFINITY)
        score = tl.where((score >= floor) & (tl.abs(score - centre) <= radius), score, -_INFINITY)
        tl.store(row + token, score, token < SIZE)
        total += tl.exp(score)
        rank = score - tl.log(_exponential_noise(token, first_key, second_key))
        best, holder = tl.maximum(rank, best), tl.where(rank > best, token, holder)
    winner = tl.min(tl.where(best == tl.max(best), holder, SIZE - 1))
    return winner, tl.load(row + winner) - tl.log(tl.sum(total))


@triton.jit
def _exponential_noise(token: tl.tensor, first_key: tl.tensor, second_key: tl.tensor) -> tl.tensor:
    """The draws of `reference_sampling.exponential_noise`."""
    bits = _scramble(_scramble(token.to(tl.uint32) ^ first_key) + second_key)
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # The series stands in for log1p, since 1 - uniform loses the digits of the small draws, which are those that win.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
    return tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform))


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits ^ (bits >> 15)
