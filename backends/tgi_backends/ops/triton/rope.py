"""Per-head RMSNorm, RoPE and the KV write, in one pass over the fused projection."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.ops.interface import HeadNorm, Heads, KvCache
from tgi_backends.ops.triton.kv_cache import CacheView, encode_vectors, view_cache
from tgi_backends.ops.triton.launch import ceil_div, fit_tile


def rope_store(
    qkv: Tensor, rotation: Tensor | None, slots: Tensor, cache: KvCache, heads: Heads, norm: HeadNorm | None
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
        None if norm is None else (norm.query_weight, norm.key_weight, norm.eps),
        count,
        heads.query,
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
    norm: tl.tuple,
    count: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    VECTORS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Each program takes `VECTORS` heads, of whichever tokens and kinds, as their two halves."""
    HEADS: tl.constexpr = QUERY_HEADS + 2 * cache.KV_HEADS
    HALF: tl.constexpr = (cache.SIZE + 1) // 2
    vector = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS))[:, None]
    row, head = (vector // HEADS).to(tl.int64), vector % HEADS
    channel = tl.arange(0, CHANNELS)[None, :]
    in_first = (row < count) & (channel < HALF)
    in_second = (row < count) & (channel < cache.SIZE - HALF)
    is_query, is_value = head < QUERY_HEADS, head >= QUERY_HEADS + cache.KV_HEADS

    source = qkv + row * stride + head * cache.SIZE + channel
    first = tl.load(source, in_first, 0.0).to(tl.float32)
    second = tl.load(source + HALF, in_second, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / cache.SIZE + norm[2])
        first = tl.where(is_value, first, first * scale * _gain(norm, is_query, channel, HALF))
        second = tl.where(is_value, second, second * scale * _gain(norm, is_query, HALF + channel, cache.SIZE))
    if rotation is not None:
        angle = rotation + row * rotation_stride + channel
        cos = tl.load(angle, in_first & ~is_value, 1.0)
        sin = tl.load(angle + HALF, in_first & ~is_value, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
    tl.store(source, first, in_first & is_query)
    tl.store(source + HALF, second, in_second & is_query)

    cached = tl.load(slots + row, row < count, 0).to(tl.int64) * (2 * cache.KV_HEADS) + (head - QUERY_HEADS)
    if cache.FORMAT == "int8":
        largest = tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1)[:, None]
        unit = tl.maximum(largest, 1e-20) / 127
        tl.store(cache.scales + cached, unit, (row < count) & ~is_query)
        first, second = first / unit, second / unit
    target = cache.data + cached * cache.SIZE + channel
    tl.store(target, encode_vectors(first, cache.FORMAT), in_first & ~is_query)
    tl.store(target + HALF, encode_vectors(second, cache.FORMAT), in_second & ~is_query)


@triton.jit
def _gain(norm: tl.tuple, is_query: tl.tensor, channel: tl.tensor, END: tl.constexpr) -> tl.tensor:
    inside = channel < END
    return tl.where(is_query, tl.load(norm[0] + channel, inside, 0.0), tl.load(norm[1] + channel, inside, 0.0))
