#pragma once

#include "kernels.h"
#include "simd/simd.h"

namespace lightshard::LEVEL {

// Keeps a tile's prefetches in step with its reads of `Bytes` at a time.
template <int Bytes>
class Prefetcher {
 public:
  INLINE explicit Prefetcher(const Tile& tile) : next_(tile.ahead), step_(divide_up(Bytes, kLines * tile.sharers)) {}

  INLINE void advance() {
    UNROLL for (int line = 0; line < kLines; ++line) {
      __builtin_prefetch(next_, 0, 2);
      next_ += step_;
    }
  }

 private:
  static constexpr int kLines = divide_up(Bytes, kCacheLine);
  const Byte* next_;
  Index step_;
};

}  // namespace lightshard::LEVEL
