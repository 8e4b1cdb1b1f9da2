// `ByteDot` for x86 processors without VNNI, which add byte products in 16 bits.
#pragma once

#include "simd/vector.h"

namespace lightshard::LEVEL {

// Adds in 16 bits for as many steps as cannot overflow.
template <int Bits>
struct ByteDot {
  I32 sum;
  I16 run{};

  static INLINE U32 ready(U32 weights) { return weights; }
  INLINE void add(U32 weights, const std::int8_t* block, int word) {
    constexpr int kRun = 128 >> Bits;
    run += multiply_byte_pairs(weights, splat_word(block + 4 * word));
    if (word % kRun == kRun - 1) sum += add_short_pairs(run, 1), run = I16{};
  }
  INLINE I32 total() const { return sum; }
};

#ifdef LEVEL_AVX2
constexpr bool kCentresBytes = true;

// A signed weight hands its sign to the activation. Two products of what is left of it fit in 16 bits.
template <>
struct ByteDot<8> {
  I32 sum;

  static INLINE U32 ready(U32 weights) { return weights ^ 0x80808080; }
  INLINE void add(U32 weights, const std::int8_t* block, int word) {
    const __m256i x = _mm256_sign_epi8(__m256i(splat_word(block + 4 * word)), __m256i(weights));
    sum += add_short_pairs(multiply_byte_pairs(U32(_mm256_abs_epi8(__m256i(weights))), U32(x)), 1);
    asm("" : "+x"(sum));  // or GCC would make every product before it added any, and run out of registers
  }
  INLINE I32 total() const { return sum; }
};
#else
constexpr bool kCentresBytes = false;

// Even two products of whole bytes can overflow, so each nibble is multiplied apart.
template <>
struct ByteDot<8> {
  I32 sum;
  I16 low{}, high{};

  struct Nibbles {
    U32 low, high;
  };

  static INLINE Nibbles ready(U32 weights) { return {weights & 0x0F0F0F0F, weights >> 4 & 0x0F0F0F0F}; }
  INLINE void add(const Nibbles& weights, const std::int8_t* block, int word) {
    const U32 x = splat_word(block + 4 * word);
    low += multiply_byte_pairs(weights.low, x);
    high += multiply_byte_pairs(weights.high, x);
  }
  INLINE I32 total() const { return sum + add_short_pairs(low, 1) + add_short_pairs(high, 16); }
};
#endif

}  // namespace lightshard::LEVEL
