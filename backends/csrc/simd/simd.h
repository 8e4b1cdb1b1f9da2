// The vector operations of the instruction set being compiled, which `portable.h` documents, and those built on them.
#pragma once

#if defined(LEVEL_AVX512)
#include "simd/avx512.h"
#elif defined(LEVEL_AVX2)
#include "simd/avx2.h"
#elif defined(LEVEL_NEON)
#include "simd/neon.h"
#else
#include "simd/portable.h"
#endif

namespace lightshard::LEVEL {

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269504f;
// Adding this leaves the nearest integer in a float's low bits.
constexpr float kRounder = 0x1.8p23f;

INLINE Index lesser(Index a, Index b) { return a < b ? a : b; }
INLINE Index greater(Index a, Index b) { return a > b ? a : b; }

INLINE F32 fma(F32 a, float b, F32 c) {
#ifdef LEVEL_NEON
  // GCC would spend an instruction on spreading `b` over a vector.
  asm("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(c) : "w"(a), "w"(b));
  return c;
#else
  return fma(a, splat(b), c);
#endif
}

INLINE F32 abs(F32 value) { return F32(U32(value) & 0x7FFFFFFF); }
INLINE F32 clamp(F32 value, float limit) { return min(splat(limit), max(splat(-limit), value)); }
INLINE F32 round_to_integer(F32 value) { return (value + kRounder) - kRounder; }
INLINE I32 to_int(F32 value) { return __builtin_convertvector(value, I32); }

INLINE I32 lane_numbers() {
  static constexpr std::int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<I32>(kNumbers);
}

// The first `count` floats, or a whole vector if there are that many.
INLINE F32 load_some(const float* from, Index count, float filler = 0) {
  if (count >= kLanes) return load(from);
  F32 value = splat(filler);
  for (Index lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}

INLINE void store_some(float* to, Index count, F32 value) {
  if (count >= kLanes) return store(to, value);
  for (Index lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

// The coefficient of the highest power comes first.
template <int N>
INLINE F32 polynomial(F32 x, const float (&coefficients)[N]) {
  F32 sum = splat(coefficients[0]);
  UNROLL for (int i = 1; i < N; ++i) sum = fma(sum, x, splat(coefficients[i]));
  return sum;
}

// For x up to 127. Tiny results become zero, since arithmetic on subnormal numbers can be very slow.
INLINE F32 exp2(F32 x) {
  const F32 shifted = x + (kRounder + 127), fraction = x - (shifted - (kRounder + 127));
  const F32 power = polynomial(
      fraction, {1.54035304e-4f, 1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f, 2.40226507e-1f, 6.93147181e-1f, 1});
  return x < -110.f ? F32{} : power * F32(U32(shifted) << 23);
}

INLINE F32 exp(F32 x) { return exp2(x * kLog2E); }

}  // namespace lightshard::LEVEL
