// The vector types of the instruction set being compiled, which is called a level and names the namespace LEVEL.
// Arithmetic and comparisons are the compiler's own operators.
#pragma once

#include <cstdint>
#include <cstring>

#include "formats.h"

#define INLINE inline __attribute__((always_inline))
#define NO_INLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 32")
#define NO_UNROLL _Pragma("GCC unroll 1")

namespace lightshard::LEVEL {

#if defined(LEVEL_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(LEVEL_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(LEVEL_NEON)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

constexpr int kVectorBytes = 4 * kLanes;
constexpr int kPanel = 2 * kLanes;

using F32 = float __attribute__((vector_size(kVectorBytes)));
using I32 = std::int32_t __attribute__((vector_size(kVectorBytes)));
using U32 = std::uint32_t __attribute__((vector_size(kVectorBytes)));
using I16 = std::int16_t __attribute__((vector_size(kVectorBytes)));

// Where a compiler would split a `memcpy` into narrower moves, it keeps these whole.
template <class T>
struct __attribute__((packed, may_alias)) Unaligned {
  T value;
};

template <class T = F32>
INLINE T load(const void* from) {
  return static_cast<const Unaligned<T>*>(from)->value;
}

template <class T>
INLINE void store(void* to, T value) {
  static_cast<Unaligned<T>*>(to)->value = value;
}

// Subtracting zero changes no float, not even -0, so it compiles to nothing.
INLINE F32 splat(float value) { return value - F32{}; }
INLINE U32 splat_word(const void* from) { return load<std::uint32_t>(from) - U32{}; }
INLINE F32 to_float(I32 value) { return __builtin_convertvector(value, F32); }

}  // namespace lightshard::LEVEL
