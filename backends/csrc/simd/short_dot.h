// `ByteDot` for x86 processors without VNNI, which add byte products in 16 bits.
#pragma once

#include "simd/vector.h"

namespace lightshard::LEVEL {

constexpr bool kCentresBytes = false;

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

}  // namespace lightshard::LEVEL
