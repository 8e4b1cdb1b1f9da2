// Reading and writing one head's key or value in each format of the cache.
#pragma once

#include "kernels.h"
#include "kernels/shorts.h"

namespace lightshard::LEVEL {

constexpr int value_bytes(CacheFormat format) {
  return format == CacheFormat::F32 ? 4 : format == CacheFormat::F16 || format == CacheFormat::Int16 ? 2 : 1;
}

// An 8-bit float with a sign, an exponent, and `Mantissa` bits.
template <int Mantissa>
struct TinyFloat {
  static constexpr int kBias = (1 << (6 - Mantissa)) - 1, kDropped = 23 - Mantissa;
  static constexpr float kLargest = Mantissa == 3 ? 448 : 57344;
  static constexpr float kLeastNormal = 1.f / (1 << (kBias - 1)), kLeast = kLeastNormal / (1 << Mantissa);

  static INLINE F32 decode(I32 bytes) {
    const I32 magnitude = bytes & 0x7F;
    const I32 normal = (magnitude << kDropped) + ((127 - kBias) << 23);
    const I32 bits = magnitude < (1 << Mantissa) ? I32(to_float(magnitude) * kLeast) : normal;
    return F32(U32(bits) | (U32(bytes) & 0x80000000));
  }

  static INLINE I32 encode(F32 value) {
    const F32 magnitude = abs(clamp(value, kLargest));
    const U32 bits = U32(magnitude), to_even = (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
    const I32 normal = I32((bits - ((127 - kBias) << 23) + to_even) >> kDropped);
    const I32 tiny = to_int(round_to_integer(magnitude * (1 / kLeast)));
    return (magnitude < kLeastNormal ? tiny : normal) | I32(U32(value) >> 24 & 0x80);
  }
};

template <CacheFormat C>
class CachedHead {
 public:
  static constexpr int kBytes = value_bytes(C);

  INLINE CachedHead(const Cache& cache, Index head, Index size)
      : data_(cache.data + head * cache.head_stride * kBytes),
        scales_(C == CacheFormat::Int8 || C == CacheFormat::Int16 ? cache.scales + head * cache.slots : nullptr),
        size_(size),
        stride_(cache.slot_stride) {}

  INLINE void prefetch(Index slot) const {
    const Byte* vector = at(slot, 0);
    __builtin_prefetch(vector, 0, 2);
    __builtin_prefetch(vector + kCacheLine, 0, 2);
    for (Index i = 2 * kCacheLine; i < size_ * kBytes; i += kCacheLine) __builtin_prefetch(vector + i, 0, 2);
  }

  template <int Channels>
  INLINE void prefetch_channels(Index slot, Index first) const {
    UNROLL for (int i = 0; i < Channels * kBytes; i += kCacheLine) __builtin_prefetch(at(slot, first) + i, 0, 2);
  }

  INLINE void prefetch_scales(const std::int32_t* slots, Index count) const {
    for (Index i = 0; i < count; i += kLanes / 2) __builtin_prefetch(scales_ + slots[i], 0, 2);
  }

  // Of a vector of slots, which mostly follow each other.
  INLINE F32 scales(const std::int32_t* slots) const {
    if (!any_at_least(abs(to_float(load<I32>(slots) - lane_numbers() - *slots)), splat(1)))
      return load(scales_ + *slots);
    F32 gathered;
    UNROLL for (int i = 0; i < kLanes; ++i) gathered[i] = scales_[slots[i]];
    return gathered;
  }

  INLINE U32 raw(Index slot, Index channel) const { return load<U32>(at(slot, channel)); }

  // A whole vector of channels.
  INLINE F32 read(Index slot, Index channel) const { return decode(at(slot, channel), slot); }

  // The head's last channels, followed by zeros.
  F32 read_rest(Index slot, Index channel) const {
    Byte padded[kLanes * kBytes] = {};
    std::memcpy(padded, at(slot, channel), (size_ - channel) * kBytes);
    return decode(padded, slot);
  }

  void write(Index slot, const float* values) const {
    if constexpr (C == CacheFormat::Int16) return void(scales_[slot] = round_to_shorts(values, size_, at(slot, 0)));
    float scale = 1;
    if constexpr (C == CacheFormat::Int8) {
      F32 largest = splat(1e-20f);
      for (Index i = 0; i < size_; i += kLanes) largest = max(largest, abs(load_some(values + i, size_ - i)));
      scales_[slot] = scale = max_lane(largest) / 127;
    }
    Index i = 0;
    for (; i + kLanes <= size_; i += kLanes) encode(load(values + i), scale, at(slot, i));
    if (i == size_) return;
    Byte padded[kLanes * kBytes];
    encode(load_some(values + i, size_ - i), scale, padded);
    std::memcpy(at(slot, i), padded, (size_ - i) * kBytes);
  }

 private:
  using Tiny = TinyFloat<C == CacheFormat::E4M3 ? 3 : 2>;

  INLINE Byte* at(Index slot, Index channel) const { return data_ + (slot * stride_ + channel) * kBytes; }

  INLINE F32 decode(const Byte* from, Index slot) const {
    if constexpr (C == CacheFormat::F32) return load(from);
    if constexpr (C == CacheFormat::F16) return load_halves(from);
    if constexpr (C == CacheFormat::Int8) return to_float(load_signed_bytes(from)) * scales_[slot];
    return Tiny::decode(load_signed_bytes(from));
  }

  static INLINE void encode(F32 value, float scale, Byte* to) {
    if constexpr (C == CacheFormat::F32) return store(to, value);
    if constexpr (C == CacheFormat::F16) return store_halves(to, clamp(value, 65504));
    store_low_bytes(to, C == CacheFormat::Int8 ? to_int(round_to_integer(value / scale)) : Tiny::encode(value));
  }

  Byte* data_;
  float* scales_;
  Index size_, stride_;
};

// Calls `use` with the `CachedHead` of the cache's format, unless that is Int16, which is never read as floats.
template <class Use>
INLINE void with_head(const Cache& cache, Index head, Index size, Use use) {
  switch (cache.format) {
    case CacheFormat::F32:
      return use(CachedHead<CacheFormat::F32>(cache, head, size));
    case CacheFormat::F16:
      return use(CachedHead<CacheFormat::F16>(cache, head, size));
    case CacheFormat::Int8:
      return use(CachedHead<CacheFormat::Int8>(cache, head, size));
    case CacheFormat::E4M3:
      return use(CachedHead<CacheFormat::E4M3>(cache, head, size));
    case CacheFormat::E5M2:
      return use(CachedHead<CacheFormat::E5M2>(cache, head, size));
    case CacheFormat::Int16:
      return;
  }
}

}  // namespace lightshard::LEVEL
