#pragma once

#include <immintrin.h>

#include "simd/vector.h"

namespace lightshard::LEVEL {

INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
// Left to itself, GCC moves sums from register to register, and broadcasts a float that is used twice beforehand.
INLINE void fma_in_place(F32 a, F32 b, F32& sum) { asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); }
INLINE void fma_from_memory(F32 a, const float& b, F32& sum) {
  asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(a), "m"(b));
}
INLINE F32 max(F32 a, F32 b) { return _mm512_max_ps(a, b); }
INLINE F32 min(F32 a, F32 b) { return _mm512_min_ps(a, b); }
INLINE float sum_lanes(F32 value) { return _mm512_reduce_add_ps(value); }
INLINE float max_lane(F32 value) { return _mm512_reduce_max_ps(value); }
INLINE bool any_at_least(F32 a, F32 b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }

INLINE F32 load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void store_halves(void* to, F32 value) { store(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
INLINE I32 load_signed_bytes(const void* from) { return I32(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
INLINE void store_low_bytes(void* to, I32 value) { store(to, _mm512_cvtepi32_epi8(__m512i(value))); }

INLINE F32 look_up(const float* table, I32 at) { return _mm512_permutexvar_ps(__m512i(at), load(table)); }
INLINE U32 look_up_bytes(const Byte* table, U32 at) {
  return U32(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(at)));
}

INLINE void transpose(F32 (&rows)[kLanes]) {
  F32 turned[kLanes];
  UNROLL for (int i = 0; i < kLanes; i += 4) {
    const F32 a = _mm512_unpacklo_ps(rows[i], rows[i + 1]), b = _mm512_unpacklo_ps(rows[i + 2], rows[i + 3]);
    const F32 c = _mm512_unpackhi_ps(rows[i], rows[i + 1]), d = _mm512_unpackhi_ps(rows[i + 2], rows[i + 3]);
    turned[i] = _mm512_shuffle_ps(a, b, 0x44), turned[i + 1] = _mm512_shuffle_ps(a, b, 0xEE);
    turned[i + 2] = _mm512_shuffle_ps(c, d, 0x44), turned[i + 3] = _mm512_shuffle_ps(c, d, 0xEE);
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    const F32 a = _mm512_shuffle_f32x4(turned[i], turned[i + 4], 0x88);
    const F32 b = _mm512_shuffle_f32x4(turned[i + 8], turned[i + 12], 0x88);
    const F32 c = _mm512_shuffle_f32x4(turned[i], turned[i + 4], 0xDD);
    const F32 d = _mm512_shuffle_f32x4(turned[i + 8], turned[i + 12], 0xDD);
    rows[i] = _mm512_shuffle_f32x4(a, b, 0x88), rows[i + 8] = _mm512_shuffle_f32x4(a, b, 0xDD);
    rows[i + 4] = _mm512_shuffle_f32x4(c, d, 0x88), rows[i + 12] = _mm512_shuffle_f32x4(c, d, 0xDD);
  }
}

INLINE void dot_shorts(U32 a, U32 b, I32& sum) {
#ifdef LEVEL_VNNI
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = I32(U32(sum) + U32(_mm512_madd_epi16(__m512i(a), __m512i(b))));
  asm("" : "+v"(sum));
#endif
}
INLINE void store_rounded_shorts(void* to, F32 value) { store(to, _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(value))); }
INLINE U32 interleave_low_shorts(U32 a, U32 b) { return U32(_mm512_unpacklo_epi16(__m512i(a), __m512i(b))); }
INLINE U32 interleave_high_shorts(U32 a, U32 b) { return U32(_mm512_unpackhi_epi16(__m512i(a), __m512i(b))); }

INLINE I16 multiply_byte_pairs(U32 weights, U32 x) { return I16(_mm512_maddubs_epi16(__m512i(weights), __m512i(x))); }
INLINE I32 add_short_pairs(I16 value, short factor) {
  return I32(_mm512_madd_epi16(__m512i(value), _mm512_set1_epi16(factor)));
}

#ifdef LEVEL_BF16
INLINE F32 dot_bfloat16(F32 sum, U32 a, U32 b) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }
INLINE U32 to_bfloat16(F32 first, F32 second) { return U32(_mm512_cvtne2ps_pbh(second, first)); }
#endif

#ifdef LEVEL_VNNI
constexpr bool kCentresBytes = false;

template <int Bits>
struct ByteDot {
  I32 sum;

  static INLINE U32 ready(U32 weights) { return weights; }
  INLINE void add(U32 weights, const std::int8_t* block, int word) {
    const U32 x = splat_word(block + 4 * word);
    sum = I32(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(x)));
  }
  INLINE I32 total() const { return sum; }
};
#endif

}  // namespace lightshard::LEVEL

#ifndef LEVEL_VNNI
#include "simd/short_dot.h"
#endif
