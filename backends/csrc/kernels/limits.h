// Loops that do nothing but read or multiply, to measure the machine's peak bandwidth and arithmetic.
#pragma once

#include "simd/simd.h"

namespace lightshard::LEVEL {

inline float read_through(const Byte* data, Index bytes) {
  constexpr int kStreams = 4;
  U32 seen{};
  const Index length = bytes / kStreams;
  for (Index i = 0; i < length; i += kCacheLine) {
    UNROLL for (int stream = 0; stream < kStreams; ++stream) {
      const Byte* line = data + stream * length + i;
      __builtin_prefetch(line + 1024, 0, 2);
      UNROLL for (int part = 0; part < kCacheLine; part += kVectorBytes) seen |= load<U32>(line + part);
    }
  }
  return sum_lanes(F32(seen));
}

// Repeats `step`, which does `products` multiplications and as many additions in each lane, on independent sums.
template <class Step>
INLINE double spin(Index rounds, int products, Step step) {
  constexpr int kChains = 12;
  volatile float unknown = 0;
  F32 sums[kChains];
  UNROLL for (F32& sum : sums) sum = splat(unknown);
  const F32 factor = splat(unknown);
  for (Index round = 0; round < rounds; ++round) {
    UNROLL for (F32& sum : sums) sum = step(sum, factor);
  }
  UNROLL for (F32 sum : sums) unknown = sum_lanes(sum);
  return 2.0 * products * kLanes * kChains * rounds;
}

inline double spin_float32(Index rounds) {
  return spin(rounds, 1, [](F32 sum, F32 factor) { return fma(sum, factor, factor); });
}

#if defined(LEVEL_AVX2) || defined(LEVEL_AVX512)
inline double spin_int16(Index rounds) {
  return spin(rounds, 2, [](F32 sum, F32 factor) {
    I32 dot = I32(sum);
    asm volatile("" : "+x"(factor));  // or the product would be computed only once
    dot_shorts(U32(factor), U32(factor), dot);
    return F32(dot);
  });
}
#else
constexpr auto spin_int16 = nullptr;
#endif

#ifdef LEVEL_BF16
inline double spin_bfloat16(Index rounds) {
  return spin(rounds, 2, [](F32 sum, F32 factor) { return dot_bfloat16(sum, U32(factor), U32(factor)); });
}
#else
constexpr auto spin_bfloat16 = nullptr;
#endif

#if defined(LEVEL_VNNI) || defined(LEVEL_DOTPROD)
inline double spin_int8(Index rounds) {
  static constexpr std::int8_t kActivations[kBlock] = {1, 2, 3, 4};
  return spin(rounds, 4, [](F32 sum, F32 factor) {
    ByteDot<4> dot{I32(sum)};
    dot.add(U32(factor), kActivations, 0);
    return F32(dot.total());
  });
}
#else
constexpr auto spin_int8 = nullptr;
#endif

}  // namespace lightshard::LEVEL
