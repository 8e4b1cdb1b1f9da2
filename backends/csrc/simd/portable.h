// The operations that every instruction set provides, for any little-endian processor.
#pragma once

#include "simd/plain_shorts.h"
#include "simd/vector.h"

namespace lightshard::LEVEL {

using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using SignedBytes = std::int8_t __attribute__((vector_size(kLanes)));

INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }
// Both give `b` if it is a NaN.
INLINE F32 max(F32 a, F32 b) { return a > b ? a : b; }
INLINE F32 min(F32 a, F32 b) { return a < b ? a : b; }
INLINE float sum_lanes(F32 value) { return (value[0] + value[2]) + (value[1] + value[3]); }

INLINE float max_lane(F32 value) {
  return max(max(splat(value[0]), splat(value[1])), max(splat(value[2]), splat(value[3])))[0];
}

INLINE bool any_at_least(F32 a, F32 b) {
  const I32 found = a >= b;
  return found[0] | found[1] | found[2] | found[3];
}

INLINE F32 load_halves(const void* from) {
  const I32 halves = __builtin_convertvector(load<Halves>(from), I32), magnitude = halves & 0x7FFF;
  const I32 normal = (magnitude << 13) + ((127 - 15) << 23), tiny = I32(to_float(magnitude) * 0x1p-24f);
  const I32 bits = magnitude < 0x400 ? tiny : magnitude < 0x7C00 ? normal : normal | 0x7F800000;
  return F32(U32(bits) | U32(halves & 0x8000) << 16);
}

// For values within float16's range, and NaNs.
INLINE void store_halves(void* to, F32 value) {
  const U32 magnitude = U32(value) & 0x7FFFFFFF;
  const U32 normal = (magnitude - ((127 - 15) << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const U32 tiny = U32(F32(magnitude) + 0.5f) - U32(splat(0.5f));
  const U32 bits = F32(magnitude) < 0x1p-14f ? tiny : value == value ? normal : U32{} + 0x7E00;
  store(to, __builtin_convertvector(bits | (U32(value) >> 16 & 0x8000), Halves));
}

INLINE I32 load_signed_bytes(const void* from) { return __builtin_convertvector(load<SignedBytes>(from), I32); }
INLINE void store_low_bytes(void* to, I32 value) { store(to, __builtin_convertvector(value, SignedBytes)); }

// From a table of 16, the entry that each lane names, or that each byte does.
INLINE F32 look_up(const float* table, I32 at) { return F32{table[at[0]], table[at[1]], table[at[2]], table[at[3]]}; }
INLINE U32 look_up_bytes(const Byte* table, U32 at) {
  Byte bytes[kVectorBytes];
  store(bytes, at);
  for (Byte& byte : bytes) byte = table[byte];
  return load<U32>(bytes);
}

INLINE void transpose(F32 (&rows)[kLanes]) {
  const F32 a = rows[0], b = rows[1], c = rows[2], d = rows[3];
  UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = F32{a[i], b[i], c[i], d[i]};
}

// Whether `ByteDot<8>` takes 128 off each weight by itself.
constexpr bool kCentresBytes = false;

// Adds, in each lane, the products of four unsigned weights of `Bits` bits and one word of a block's activations.
// The weights pass through `ready` once, for any number of rows. Words come in order: all 8, or 4 for six bits.
template <int Bits>
struct ByteDot {
  I32 sum;

  static INLINE U32 ready(U32 weights) { return weights; }
  INLINE void add(U32 weights, const std::int8_t* block, int word) {
    const U32 x = splat_word(block + 4 * word);
    const I16 even = I16(weights & 0x00FF00FF) * (I16(x << 8) >> 8);
    const I16 odd = I16(weights >> 8 & 0x00FF00FF) * (I16(x) >> 8);
    sum += (I32(even) >> 16) + (I32(U32(even) << 16) >> 16) + (I32(odd) >> 16) + (I32(U32(odd) << 16) >> 16);
  }
  INLINE I32 total() const { return sum; }
};

}  // namespace lightshard::LEVEL
