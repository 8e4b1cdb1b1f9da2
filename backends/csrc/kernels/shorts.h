// Floats as 16-bit integers with a shared scale. x86 multiplies those twice as fast as floats, and they keep more bits
// than float16 does.
//
// The scale limits a vector's norm, so the dot product of two such vectors fits in 32 bits (by Cauchy-Schwarz).
#pragma once

#include "simd/simd.h"

namespace lightshard::LEVEL {

// The square root of 2^31, less what rounding can add.
constexpr float kLargestNorm = 46300, kLargestShort = 32767;

// Writes whole vectors, padded with zeros.
INLINE void write_shorts(const float* x, Index count, float inverse, Byte* out) {
  for (Index i = 0; i < count; i += kLanes) store_rounded_shorts(out + 2 * i, load_some(x + i, count - i) * inverse);
}

// Not finite if one of the values is not.
INLINE float scale_for_shorts(const float* x, Index count) {
  F32 squares{}, largest = splat(1e-15f);
  for (Index i = 0; i < count; i += kLanes) {
    const F32 value = load_some(x + i, count - i);
    squares = fma(value, value, squares), largest = max(largest, abs(value));
  }
  const float by_norm = __builtin_sqrtf(sum_lanes(squares)) * (1 / kLargestNorm);
  const float by_peak = max_lane(largest) * (1 / kLargestShort);
  return by_norm < by_peak ? by_peak : by_norm;
}

inline float round_to_shorts(const float* x, Index count, Byte* out) {
  const float scale = scale_for_shorts(x, count);
  write_shorts(x, count, 1 / scale, out);
  return scale;
}

}  // namespace lightshard::LEVEL
