// Operations on 16-bit integers, for the levels that have no faster use for them than for floats.
#pragma once

#include "simd/vector.h"

namespace lightshard::LEVEL {

// Adds, in each lane, the products of its two halves. At every level the sum wraps around, since lanes that are masked
// later, or whose scale is NaN, may hold anything.
INLINE void dot_shorts(U32 a, U32 b, I32& sum) {
  sum = I32(U32(sum) + U32((I32(a << 16) >> 16) * (I32(b << 16) >> 16)) + U32((I32(a) >> 16) * (I32(b) >> 16)));
}

INLINE void store_rounded_shorts(void* to, F32 value) {
  using Shorts = std::uint16_t __attribute__((vector_size(2 * kLanes)));
  store(to, __builtin_convertvector(U32(value + 0x1.8p23f), Shorts));  // the sum's low bits are the nearest integer
}

// The first four, or the last four, of each vector's every eight.
INLINE U32 interleave_low_shorts(U32 first, U32 second) {
  const I16 a = I16(first), b = I16(second);
  return U32(I16{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]});
}

INLINE U32 interleave_high_shorts(U32 first, U32 second) {
  const I16 a = I16(first), b = I16(second);
  return U32(I16{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]});
}

}  // namespace lightshard::LEVEL
