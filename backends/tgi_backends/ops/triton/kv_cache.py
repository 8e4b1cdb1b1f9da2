"""The KV cache as kernels see it, and the conversions to and from its 8-bit formats.

8-bit floats are converted with integer arithmetic: GPUs before sm_89 have no instruction for it, and this way every
GPU runs the code that the interpreter tests.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.ops.interface import Heads, KvCache
from tgi_backends.ops.triton.launch import power_of_two

_FORMATS = {torch.int8: "int8", torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


class CacheView(NamedTuple):
    """A contiguous `KvCache`."""

    data: Tensor
    scales: Tensor | None
    FORMAT: tl.constexpr
    KV_HEADS: tl.constexpr
    SIZE: tl.constexpr
    ROTARY: tl.constexpr  # 0 unless it holds latents
    ROTARY_CHANNELS: tl.constexpr  # that, padded for `tl.dot`


def view_cache(cache: KvCache, heads: Heads) -> CacheView:
    kv_format = _FORMATS.get(cache.data.dtype, "plain")
    data = cache.data if kv_format == "plain" else cache.data.view(torch.int8)
    constants = (kv_format, heads.kv, heads.size, heads.rotary, max(power_of_two(heads.rotary), 16))
    return CacheView(data, cache.scales, *map(tl.constexpr, constants))


@triton.jit
def load_vectors(cache: CacheView, index: tl.tensor, channel: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Read and widen the keys or values at `index`, which is `slot * 2 * KV_HEADS + head`. int8 is left unscaled."""
    address = cache.data + index[:, None] * cache.SIZE + channel
    stored = tl.load(address) if channel.shape[1] == cache.SIZE else tl.load(address, channel < cache.SIZE, 0)
    return decode_vectors(stored, cache.FORMAT, DTYPE)


@triton.jit
def decode_vectors(stored: tl.tensor, FORMAT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    if FORMAT == "e5m2":
        wide = (stored.to(tl.int16) << 8).to(tl.float16, bitcast=True)
    elif FORMAT == "e4m3":
        # Clear the copy of the sign that lands on float16's fifth exponent bit, then make up the two biases' gap.
        wide = ((stored.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True) * 256.0
    else:
        wide = stored
    return wide.to(DTYPE)


@triton.jit
def encode_vectors(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Round float32 values to the nearest that the cache can hold. Those for int8 come already scaled."""
    if FORMAT == "int8":
        stored = _nearest_integer(x).to(tl.int8)
    elif FORMAT == "e4m3":
        stored = _to_float8(x, 3, 7, 448.0)
    elif FORMAT == "e5m2":
        stored = _to_float8(x, 2, 15, 57344.0)
    else:
        stored = x
    return stored


@triton.jit
def _nearest_integer(x: tl.tensor) -> tl.tensor:
    """Floats near 1.5 x 2^23 are one apart, so the sum rounds, ties to even, and its low bits hold the result."""
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def _to_float8(x: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr) -> tl.tensor:
    DROPPED: tl.constexpr = 23 - MANTISSA
    magnitude = tl.minimum(tl.abs(x), LARGEST)
    bits = magnitude.to(tl.int32, bitcast=True)
    rounded = (bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED
    normal = rounded - ((127 - BIAS) << MANTISSA)
    subnormal = _nearest_integer(magnitude * (1 << (BIAS - 1 + MANTISSA)))
    code = tl.where(bits >> 23 > 127 - BIAS, normal, subnormal)
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.int8)
