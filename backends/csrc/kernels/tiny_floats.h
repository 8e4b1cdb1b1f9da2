// Matmuls with FP8 (E4M3) weights, on float32 activations.
//
// A block is [pairs of inputs, outputs] of 16 bits. Moving a byte one bit down from the top of those gives the float16
// that is 256 times smaller, even if it is subnormal, and the processor converts that.
#pragma once

#include "kernels/dense.h"

namespace lightshard::LEVEL {

template <Format F>
struct TinyFloatMatmul : WidenedMatmul<Format::F32> {
  static constexpr Layout kLayout = layout_of(F);

  static INLINE void load_weights(const Byte* pair, int input, F32 (&weights)[2]) {
    const U32 both = load<U32>(pair);
    const U32 halves = U32(I16(input == 0 ? both << 8 : both) >> 1) & 0xBF80BF80;
    weights[0] = load_halves(&halves);
    weights[1] = load_halves(reinterpret_cast<const Byte*>(&halves) + kVectorBytes / 2);
  }

  static INLINE F32 load_scales(const Byte* panel, Index block, int vector) {
    return load(panel + kPanel * kLayout.head_start(block) + vector * kVectorBytes) * 256;
  }

  static void widen(const Byte* panel, Index first_block, Index blocks, float* out) {
    for (Index block = first_block; block < first_block + blocks; ++block) {
      const Byte* pairs = panel + kPanel * kLayout.block_start(block);
      for (int input = 0; input < kBlock; ++input, out += kPanel) {
        F32 weights[2];
        load_weights(pairs + input / 2 * kVectorBytes, input % 2, weights);
        UNROLL for (int i = 0; i < 2; ++i) store(out + i * kLanes, weights[i] * load_scales(panel, block, i));
      }
    }
  }

  template <int R>
  static void multiply(const Tile& tile, float* out) {
    UNROLL for (int i = 0; i < 2 * R; ++i) store(out + i * kLanes, F32{});
    Prefetcher<kPanel * kLayout.bytes(kLayout.span) / kLayout.span> prefetcher(tile);
    const float* x = reinterpret_cast<const float*>(tile.x);
    for (Index first = 0; first < tile.blocks; first += kLayout.span) {
      F32 sums[R][2];
      UNROLL for (int row = 0; row < R; ++row) sums[row][0] = sums[row][1] = F32{};
      const Byte* pair = tile.panel + kPanel * kLayout.block_start(first);
      NO_UNROLL for (int block = 0; block < kLayout.span; ++block, x += (R - 1) * kBlock) {
        prefetcher.fetch();
        prefetcher.advance();
        NO_UNROLL for (int i = 0; i < kBlock / 2; ++i, pair += kVectorBytes, x += 2) add_pair(pair, x, sums);
      }
      UNROLL for (int i = 0; i < 2 * R; ++i) {
        float* to = out + i * kLanes;
        store(to, fma(sums[i / 2][i % 2], load_scales(tile.panel, first, i % 2), load(to)));
      }
    }
  }

 private:
  template <int R>
  static INLINE void add_pair(const Byte* pair, const float* x, F32 (&sums)[R][2]) {
    UNROLL for (int input = 0; input < 2; ++input) {
      F32 weights[2];
      load_weights(pair, input, weights);
      UNROLL for (int i = 0; i < 2 * R; ++i) {
        sums[i / 2][i % 2] = fma(weights[i % 2], x[i / 2 * kBlock + input], sums[i / 2][i % 2]);
      }
    }
  }
};

template <Format F, int... R>
constexpr MatmulKernel tiny_float_kernel(std::integer_sequence<int, R...>) {
  using Matmul = TinyFloatMatmul<F>;
  return {sizeof...(R),
          0,
          kBlock * Matmul::kValueBytes,
          prepare_dense<WidenedMatmul<Format::F32>>,
          [](const Tile& tile, float* sums) {
            static constexpr decltype(MatmulKernel::multiply) kByRows[] = {Matmul::template multiply<R + 1>...};
            kByRows[tile.rows - 1](tile, sums);
          },
          nullptr};
}

// One row fewer than a dense tile, which leaves registers for the conversion.
template <Format F>
constexpr MatmulKernel tiny_float_kernel() {
  return tiny_float_kernel<F>(std::make_integer_sequence<int, kDenseRows - 1>());
}

}  // namespace lightshard::LEVEL
