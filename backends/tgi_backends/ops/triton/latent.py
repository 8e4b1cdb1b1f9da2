"""What latent attention does differently: writing its cache, and multiplying queries by what that holds."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.ops.interface import Heads, KvCache
from tgi_backends.ops.triton.kv_cache import CacheView, decode_vectors, encode_vectors, view_cache
from tgi_backends.ops.triton.launch import power_of_two


def store_latents(
    qkv: Tensor, rotation: Tensor, slots: Tensor, cache: KvCache, heads: Heads, interleaved: bool
) -> None:
    _store_latent[(len(qkv),)](
        qkv[:, heads.query * heads.size :],
        qkv.stride(0),
        rotation,
        rotation.stride(0),
        slots,
        view_cache(cache, heads),
        interleaved,
        heads.query + 1,
        power_of_two(heads.query + 1),
        power_of_two(heads.size),
    )


@triton.jit(do_not_specialize=["slots"])
def _store_latent(
    latents: tl.tensor,
    stride: tl.tensor,
    rotation: tl.tensor,
    rotation_stride: tl.tensor,
    slots: tl.tensor,
    cache: CacheView,
    INTERLEAVED: tl.constexpr,
    ROTATED: tl.constexpr,
    VECTORS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A program takes one token. `ROTATED` vectors follow its latent: the rotary key, then each query's part."""
    PAIRS: tl.constexpr = cache.ROTARY // 2
    APART: tl.constexpr = 1 if INTERLEAVED else PAIRS
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    source, target = latents + row * stride, cache.data + slot * (cache.SIZE + cache.ROTARY)

    vector, pair = tl.arange(0, VECTORS)[:, None], tl.arange(0, cache.ROTARY_CHANNELS // 2)[None, :]
    inside = (vector < ROTATED) & (pair < PAIRS)
    place = cache.SIZE + vector * cache.ROTARY + (2 * pair if INTERLEAVED else pair)
    angle = rotation + row * rotation_stride + pair
    cos, sin = tl.load(angle, pair < PAIRS, 0.0), tl.load(angle + PAIRS, pair < PAIRS, 0.0)
    first = tl.load(source + place, inside, 0.0).to(tl.float32)
    second = tl.load(source + place + APART, inside, 0.0).to(tl.float32)
    first, second = first * cos - second * sin, second * cos + first * sin
    tl.store(source + place, first, inside & (vector > 0))
    tl.store(source + place + APART, second, inside & (vector > 0))

    channel = tl.arange(0, CHANNELS)
    latent = tl.load(source + channel, channel < cache.SIZE, 0.0).to(tl.float32)
    if cache.FORMAT == "int8":
        latent_unit = tl.maximum(tl.max(tl.abs(latent)), 1e-20) / 127
        key_unit = (
            tl.maximum(tl.max(tl.where(vector == 0, tl.maximum(tl.abs(first), tl.abs(second)), 0.0)), 1e-20) / 127
        )
        tl.store(cache.scales + 2 * slot, latent_unit)
        tl.store(cache.scales + 2 * slot + 1, key_unit)
        latent, first, second = latent / latent_unit, first / key_unit, second / key_unit
    tl.store(target + channel, encode_vectors(latent, cache.FORMAT), channel < cache.SIZE)
    tl.store(target + place, encode_vectors(first, cache.FORMAT), inside & (vector == 0))
    tl.store(target + place + APART, encode_vectors(second, cache.FORMAT), inside & (vector == 0))


@triton.jit
def load_rotary_queries(
    rows: tl.tensor, head: tl.tensor, exists: tl.tensor, cache: CacheView, HEADS: tl.constexpr
) -> tl.tensor:
    """`rows` point at each query's row of `qkv`."""
    channel = tl.arange(0, cache.ROTARY_CHANNELS)[None, :]
    address = rows + (HEADS + 1) * cache.SIZE + (head + 1) * cache.ROTARY + channel
    return tl.load(address, exists & (channel < cache.ROTARY), 0.0)


@triton.jit
def multiply_latents(queries: tl.tensor, rotary_queries: tl.tensor, cache: CacheView, slot: tl.tensor) -> tl.tuple:
    """The query-key products, and the latents, which are the values too. Those are left unscaled if int8."""
    start = cache.data + slot[:, None] * (cache.SIZE + cache.ROTARY)
    latents = _load_like(queries, start, cache.SIZE, cache.FORMAT)
    rotary_keys = _load_like(rotary_queries, start + cache.SIZE, cache.ROTARY, cache.FORMAT)
    products = tl.dot(queries, tl.trans(latents), input_precision="ieee")
    rotary = tl.dot(rotary_queries, tl.trans(rotary_keys), input_precision="ieee")
    if cache.FORMAT == "int8":
        products *= tl.load(cache.scales + 2 * slot)[None, :]
        rotary *= tl.load(cache.scales + 2 * slot + 1)[None, :]
    return products + rotary, latents


@triton.jit
def _load_like(queries: tl.tensor, start: tl.tensor, SIZE: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, queries.shape[1])[None, :]
    stored = tl.load(start + channel) if queries.shape[1] == SIZE else tl.load(start + channel, channel < SIZE, 0)
    return decode_vectors(stored, FORMAT, queries.dtype)
