"""Attention's inner loop: a tile of queries over a stretch of one KV head's cached tokens."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.ops.interface import Scores
from tgi_backends.ops.triton.activations import soft_capped
from tgi_backends.ops.triton.kv_cache import CacheView, load_vectors
from tgi_backends.ops.triton.latent import multiply_latents

_LOG2_E = tl.constexpr(1.4426950408889634)


class Scoring(NamedTuple):
    """`Scores` as a kernel sees it. Scores are in base 2 there, so the scale and the cap are multiplied by log2(e)."""

    scale: float  # not a constant, or a model that scales each layer differently would compile for each
    slopes: Tensor | None
    sinks: Tensor | None
    temperature: tuple[int, float] | None  # its period and its rate
    relative_bias: Tensor | None
    visible: Tensor | None
    VISIBLE_STRIDE: tl.constexpr
    REACH: tl.constexpr  # of the relative bias
    CAP: tl.constexpr  # 0 for none
    CHUNK: tl.constexpr  # likewise


def view_scores(scores: Scores) -> Scoring:
    return Scoring(
        scores.scale * _LOG2_E.value,
        scores.slopes,
        scores.sinks,
        scores.temperature and (scores.temperature.period, float(scores.temperature.rate)),
        scores.relative_bias,
        scores.visible,
        tl.constexpr(0 if scores.visible is None else scores.visible.stride(0)),
        tl.constexpr(0 if scores.relative_bias is None else scores.relative_bias.shape[1] // 2),
        tl.constexpr((scores.soft_cap or 0) * _LOG2_E.value),
        tl.constexpr(scores.chunk or 0),
    )


class Queries(NamedTuple):
    """Queries that share a sequence and a KV head."""

    vectors: tl.tensor  # [queries, channels]
    positions: tl.tensor  # [queries, 1] among the sequence's cached tokens
    heads: tl.tensor  # [queries, 1]
    kv_head: tl.tensor
    slots: tl.tensor  # points at the sequence's row of the slot table
    rotary: tl.tensor  # [queries, channels] in latent attention, and otherwise unused
    first_keys: tl.tensor  # [queries, 1] if the scores say what is visible, and otherwise unused
    end_keys: tl.tensor


@triton.jit
def start_softmax(QUERIES: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    """The weighted values, the best score and the sum of weights. A finite best keeps masked blocks from giving NaN."""
    return (
        tl.full((QUERIES, CHANNELS), 0.0, tl.float32),
        tl.full((QUERIES,), -1e30, tl.float32),
        tl.full((QUERIES,), 0.0, tl.float32),
    )


@triton.jit
def add_sinks(state: tl.tuple, queries: Queries, scoring: Scoring, counts: tl.tensor) -> tl.tuple:
    """If it `counts`, begin a fresh softmax with one key that has no value. As the best so far, its weight is one."""
    weighted, best, total = state
    sinks = tl.load(scoring.sinks + tl.reshape(queries.heads, best.shape)) * _LOG2_E
    return weighted, tl.where(counts, tl.maximum(best, sinks), best), tl.where(counts, 1.0, total)


@triton.jit
def accumulate(
    state: tl.tuple,
    queries: Queries,
    cache: CacheView,
    scoring: Scoring,
    begin: tl.tensor,
    end: tl.tensor,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Add the cached tokens `begin` to `end`. Unless `MASKED`, they are whole blocks that every query can see."""
    weighted, best, total = state
    DTYPE: tl.constexpr = queries.vectors.dtype
    channel = tl.arange(0, queries.vectors.shape[1])[None, :]
    if scoring.slopes is not None:
        slope = tl.load(scoring.slopes + queries.heads) * _LOG2_E
    scale = scoring.scale
    if scoring.temperature is not None:
        periods = (queries.positions + 1) // scoring.temperature[0]
        scale *= 1 + scoring.temperature[1] * tl.log(1 + periods.to(tl.float32))
    seen = queries.positions % scoring.CHUNK + 1 if scoring.CHUNK else WINDOW
    for first in range(begin, end, KEYS):
        position = first + tl.arange(0, KEYS)
        # Past the end, read the last token again: other slots may hold NaN, which no weight of zero would hide.
        slot = tl.load(queries.slots + (tl.minimum(position, end - 1) if MASKED else position))
        key_index = slot.to(tl.int64) * (2 * cache.KV_HEADS) + queries.kv_head
        value_index = key_index if cache.ROTARY else key_index + cache.KV_HEADS
        if cache.ROTARY:
            scores, values = multiply_latents(queries.vectors, queries.rotary, cache, slot.to(tl.int64))
        else:
            keys = load_vectors(cache, key_index, channel, DTYPE)
            scores = tl.dot(queries.vectors, tl.trans(keys), input_precision="ieee")
            if cache.FORMAT == "int8":
                scores *= tl.load(cache.scales + key_index)[None, :]
        scores *= scale
        scores = soft_capped(scores, scoring.CAP)
        distance = queries.positions - position[None, :]
        if scoring.slopes is not None:
            scores -= slope * distance.to(tl.float32)
        if scoring.relative_bias is not None:
            REACH: tl.constexpr = scoring.REACH
            index = queries.heads * (2 * REACH + 1) + REACH - tl.minimum(tl.maximum(distance, -REACH), REACH)
            scores += tl.load(scoring.relative_bias + index) * _LOG2_E
        if MASKED:
            if scoring.visible is None:
                visible = distance >= 0
            else:
                visible = (position[None, :] >= queries.first_keys) & (position[None, :] < queries.end_keys)
            if WINDOW:
                visible &= distance < seen
            scores = tl.where(visible, scores, float("-inf"))

        new_best = tl.maximum(best, tl.max(scores, 1))
        weights = tl.exp2(scores - new_best[:, None])
        decay = tl.exp2(best - new_best)
        best, total = new_best, total * decay + tl.sum(weights, 1)
        if cache.FORMAT == "int8":
            # Times 127, undone in `finish_softmax`, so that the products do not underflow float16.
            weights *= tl.load(cache.scales + value_index)[None, :] * 127
        if not cache.ROTARY:
            values = load_vectors(cache, value_index, channel, DTYPE)
        weighted = tl.dot(weights.to(DTYPE), values, weighted * decay[:, None], input_precision="ieee")
    return weighted, best, total


@triton.jit
def finish_softmax(state: tl.tuple, cache: CacheView) -> tl.tuple:
    """The result, and the base-2 logarithm of the sum of weights. A query that saw nothing gets no weight."""
    weighted, best, total = state
    total = tl.maximum(total, 1e-30)
    return weighted * (1 / (total * (127 if cache.FORMAT == "int8" else 1)))[:, None], best + tl.log2(total)
