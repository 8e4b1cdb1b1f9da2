"""The norm of each head, RoPE and the KV write, in one pass over the fused projection."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.ops.interface import HeadNorm, Heads, KvCache
from tgi_backends.ops.triton.kv_cache import CacheView, encode_vectors, view_cache
from tgi_backends.ops.triton.launch import ceil_div, fit_tile


class _NormView(NamedTuple):
    """`HeadNorm` as a kernel sees it."""

    query_weight: Tensor
    key_weight: Tensor
    eps: float
    CENTRED: tl.constexpr
    QUERY_STRIDE: tl.constexpr  # from one head's weight to the next; 0 if all have the same
    KEY_STRIDE: tl.constexpr


def _view_norm(norm: HeadNorm) -> _NormView:
    strides = (weight.stride(0) if weight.dim() == 2 else 0 for weight in (norm.query_weight, norm.key_weight))
    return _NormView(norm.query_weight, norm.key_weight, norm.eps, *map(tl.constexpr, (norm.centred, *strides)))


def rope_store(
    qkv: Tensor,
    rotation: Tensor | None,
    slots: Tensor,
    cache: KvCache,
    heads: Heads,
    norm: HeadNorm | None,
    interleaved: bool,
) -> None:
    count = qkv.shape[0]
    vectors, channels = fit_tile(ceil_div(heads.size, 2), 1024, 1024)
    _rope_store[(ceil_div(count * (heads.query + 2 * heads.kv), vectors),)](
        qkv,
        qkv.stride(0),
        rotation,
        0 if rotation is None else rotation.stride(0),
        slots,
        view_cache(cache, heads),
        None if norm is None else _view_norm(norm),
        count,
        heads.query,
        0 if rotation is None else rotation.shape[1] // 2,
        interleaved,
        vectors,
        channels,
    )


@triton.jit(do_not_specialize=["slots", "count"])
def _rope_store(
    qkv: tl.tensor,
    stride: tl.tensor,
    rotation: tl.tensor,
    rotation_stride: tl.tensor,
    slots: tl.tensor,
    cache: CacheView,
    norm: _NormView,
    count: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    ROTATED_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    VECTORS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Each program takes `VECTORS` heads, of whichever tokens and kinds, as pairs of channels."""
    HEADS: tl.constexpr = QUERY_HEADS + 2 * cache.KV_HEADS
    HALF: tl.constexpr = (cache.SIZE + 1) // 2
    vector = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS))[:, None]
    row, head = (vector // HEADS).to(tl.int64), vector % HEADS
    pair = tl.arange(0, CHANNELS)[None, :]
    first_channel, second_channel = _pair_channels(pair, HALF, ROTATED_PAIRS, INTERLEAVED)
    has_first, has_second = pair < HALF, pair < cache.SIZE - HALF
    in_first, in_second = (row < count) & has_first, (row < count) & has_second
    is_query, is_value = head < QUERY_HEADS, head >= QUERY_HEADS + cache.KV_HEADS

    source = qkv + row * stride + head * cache.SIZE
    first = tl.load(source + first_channel, in_first, 0.0).to(tl.float32)
    second = tl.load(source + second_channel, in_second, 0.0).to(tl.float32)
    if norm is not None:
        if norm.CENTRED:
            mean = tl.where(is_value, 0.0, tl.sum(first + second, 1)[:, None] / cache.SIZE)
            first, second = tl.where(has_first, first - mean, 0.0), tl.where(has_second, second - mean, 0.0)
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / cache.SIZE + norm.eps)
        first_gain = _gain(norm, head, first_channel, has_first, QUERY_HEADS, cache.KV_HEADS)
        second_gain = _gain(norm, head, second_channel, has_second, QUERY_HEADS, cache.KV_HEADS)
        first = tl.where(is_value, first, first * scale * first_gain)
        second = tl.where(is_value, second, second * scale * second_gain)
    if rotation is not None:
        angle, turns = rotation + row * rotation_stride + pair, (row < count) & (pair < ROTATED_PAIRS) & ~is_value
        cos, sin = tl.load(angle, turns, 1.0), tl.load(angle + ROTATED_PAIRS, turns, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
    tl.store(source + first_channel, first, in_first & is_query)
    tl.store(source + second_channel, second, in_second & is_query)

    cached = tl.load(slots + row, row < count, 0).to(tl.int64) * (2 * cache.KV_HEADS) + (head - QUERY_HEADS)
    if cache.FORMAT == "int8":
        largest = tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1)[:, None]
        unit = tl.maximum(largest, 1e-20) / 127
        tl.store(cache.scales + cached, unit, (row < count) & ~is_query)
        first, second = first / unit, second / unit
    target = cache.data + cached * cache.SIZE
    tl.store(target + first_channel, encode_vectors(first, cache.FORMAT), in_first & ~is_query)
    tl.store(target + second_channel, encode_vectors(second, cache.FORMAT), in_second & ~is_query)


@triton.jit
def _pair_channels(pair: tl.tensor, HALF: tl.constexpr, ROTATED: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tuple:
    """The two channels of each pair. Those past the rotated ones are paired too, and turn by an angle of zero."""
    if INTERLEAVED:
        first, second = 2 * pair, 2 * pair + 1
    elif ROTATED == 0 or ROTATED == HALF:
        first, second = pair, pair + HALF
    else:
        first, second = pair + tl.where(pair < ROTATED, 0, ROTATED), pair + tl.where(pair < ROTATED, ROTATED, HALF)
    return first, second


@triton.jit
def _gain(
    norm: _NormView,
    head: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
) -> tl.tensor:
    query_weight, key_weight = norm.query_weight + channel, norm.key_weight + channel
    if norm.QUERY_STRIDE:
        query_weight += tl.minimum(head, QUERY_HEADS - 1) * norm.QUERY_STRIDE
    if norm.KEY_STRIDE:
        key_weight += tl.maximum(head - QUERY_HEADS, 0) % KV_HEADS * norm.KEY_STRIDE
    return tl.where(head < QUERY_HEADS, tl.load(query_weight, inside, 0.0), tl.load(key_weight, inside, 0.0))
