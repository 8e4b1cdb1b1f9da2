#pragma once

#include <immintrin.h>

#include "simd/vector.h"

namespace lightshard::LEVEL {

INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
INLINE F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
INLINE F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
INLINE bool any_at_least(F32 a, F32 b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ)); }

INLINE float sum_lanes(F32 value) {
  value += _mm256_permute2f128_ps(value, value, 1);
  value += _mm256_permute_ps(value, 0x4E);
  return value[0] + value[1];
}

INLINE float max_lane(F32 value) {
  value = max(value, _mm256_permute2f128_ps(value, value, 1));
  value = max(value, _mm256_permute_ps(value, 0x4E));
  return max(value, _mm256_permute_ps(value, 0xB1))[0];
}

INLINE F32 load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE void store_halves(void* to, F32 value) { store(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
INLINE I32 load_signed_bytes(const void* from) { return I32(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }

INLINE void store_low_bytes(void* to, I32 value) {
  const I32 gathered = I32(_mm256_shuffle_epi8(__m256i(value), _mm256_set1_epi32(0x0C080400)));
  store(to, gathered[0]);
  store(static_cast<Byte*>(to) + 4, gathered[4]);
}

INLINE F32 look_up(const float* table, I32 at) {
  const F32 low = _mm256_permutevar8x32_ps(load(table), __m256i(at));
  const F32 high = _mm256_permutevar8x32_ps(load(table + kLanes), __m256i(at));
  return at < kLanes ? low : high;
}

INLINE U32 look_up_bytes(const Byte* table, U32 at) {
  return U32(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(at)));
}

INLINE void transpose(F32 (&rows)[kLanes]) {
  F32 turned[kLanes];
  UNROLL for (int i = 0; i < kLanes; i += 4) {
    const F32 a = _mm256_unpacklo_ps(rows[i], rows[i + 1]), b = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]);
    const F32 c = _mm256_unpackhi_ps(rows[i], rows[i + 1]), d = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
    turned[i] = _mm256_shuffle_ps(a, b, 0x44), turned[i + 1] = _mm256_shuffle_ps(a, b, 0xEE);
    turned[i + 2] = _mm256_shuffle_ps(c, d, 0x44), turned[i + 3] = _mm256_shuffle_ps(c, d, 0xEE);
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(turned[i], turned[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(turned[i], turned[i + 4], 0x31);
  }
}

INLINE void dot_shorts(U32 a, U32 b, I32& sum) {
  sum = I32(U32(sum) + U32(_mm256_madd_epi16(__m256i(a), __m256i(b))));
  asm("" : "+x"(sum));  // or GCC would make every product before it added any, and run out of registers
}
INLINE void store_rounded_shorts(void* to, F32 value) {
  const __m256i rounded = _mm256_cvtps_epi32(value);
  store(to, _mm_packs_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1)));
}
INLINE U32 interleave_low_shorts(U32 a, U32 b) { return U32(_mm256_unpacklo_epi16(__m256i(a), __m256i(b))); }
INLINE U32 interleave_high_shorts(U32 a, U32 b) { return U32(_mm256_unpackhi_epi16(__m256i(a), __m256i(b))); }

INLINE I16 multiply_byte_pairs(U32 weights, U32 x) { return I16(_mm256_maddubs_epi16(__m256i(weights), __m256i(x))); }
INLINE I32 add_short_pairs(I16 value, short factor) {
  return I32(_mm256_madd_epi16(__m256i(value), _mm256_set1_epi16(factor)));
}

}  // namespace lightshard::LEVEL

#include "simd/short_dot.h"
