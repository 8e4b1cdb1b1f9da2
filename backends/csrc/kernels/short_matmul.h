// Matmuls with 16-bit float weights that are held as scaled integers (see `shorts.h`). The activations are too.
//
// A block is [pairs of inputs, outputs], as for bfloat16.
#pragma once

#include "kernels/dense.h"
#include "kernels/shorts.h"

namespace lightshard::LEVEL {

struct ShortMatmul {
  static constexpr Layout kLayout = layout_of(Format::Int16);
  static constexpr int kSpan = kLayout.span, kPairBytes = 2 * kVectorBytes;

  struct Block {
    std::int16_t values[kBlock];
    float scale;  // of the span that begins here
  };

  static void prepare(const Rows& x, Byte* prepared) {
    for (Index row = 0; row < x.count; ++row) {
      auto* block = reinterpret_cast<Block*>(prepared) + row;
      for (Index first = 0; first < x.width; first += kSpan * kBlock) {
        const Index end = lesser(first + kSpan * kBlock, x.width);
        const float inverse = 1 / (block->scale = scale_for_shorts(x[row] + first, end - first));
        for (Index i = first; i < end; i += kBlock, block += x.count) {
          UNROLL for (int part = 0; part < kBlock; part += kLanes) {
            store_rounded_shorts(block->values + part, load_some(x[row] + i + part, end - i - part) * inverse);
          }
        }
      }
    }
  }

  static void widen(const Byte* panel, Index first_block, Index blocks, float* out) {
    for (Index block = first_block; block < first_block + blocks; ++block, out += kBlock * kPanel) {
      const Byte *scales = panel + kPanel * kLayout.head_start(block),
                 *pairs = panel + kPanel * kLayout.block_start(block);
      for (int i = 0; i < kBlock; ++i) {
        const U32 both = load<U32>(pairs + i * kVectorBytes);
        const F32 scale = load(scales + i % 2 * kVectorBytes);
        float* to = out + i / 2 * 2 * kPanel + i % 2 * kLanes;
        store(to, to_float(I32(both << 16) >> 16) * scale), store(to + kPanel, to_float(I32(both) >> 16) * scale);
      }
    }
  }

  template <int R, int Panels = 1>
  static void multiply(const Tile& tile, float* out) {
    UNROLL for (int i = 0; i < 2 * Panels * R; ++i) store(out + i * kLanes, F32{});
    const Index stride = tile.panel_stride;
    Prefetcher<kPairBytes> prefetcher(tile);
    const Byte* pair = tile.panel;
    const auto* x = reinterpret_cast<const Block*>(tile.x);
    for (Index left = tile.blocks; left > 0; left -= kSpan) {
      I32 dots[Panels * R][2];
      UNROLL for (auto& dot : dots) dot[0] = dot[1] = I32{};
      const Byte* scales = pair;
      const Block* first = x;
      pair += kPairBytes, prefetcher.advance();
      UNROLL for (int panel = 0; panel < Panels; ++panel) prefetcher.fetch(panel * stride);
      for (const Block* end = x + R * lesser(left, kSpan); x < end; x += R) {
        NO_UNROLL for (int i = 0; i < kBlock; i += 2, pair += kPairBytes) {
          prefetcher.advance();
          UNROLL for (int panel = 0; panel < Panels; ++panel) {
            prefetcher.fetch(panel * stride);
            const U32 weights[] = {load<U32>(pair + panel * stride), load<U32>(pair + panel * stride + kVectorBytes)};
            UNROLL for (int row = 0; row < R; ++row) {
              const U32 values = splat_word(x[row].values + i);
              UNROLL for (int v = 0; v < 2; ++v) dot_shorts(weights[v], values, dots[panel * R + row][v]);
            }
          }
        }
      }
      UNROLL for (int i = 0; i < Panels * R; ++i) {
        UNROLL for (int v = 0; v < 2; ++v) {
          float* to = out + (2 * i + v) * kLanes;
          const F32 scaled = to_float(dots[i][v]) * load(scales + i / R * stride + v * kVectorBytes);
          store(to, fma(scaled, splat(first[i % R].scale), load(to)));
        }
      }
    }
  }

  template <int... R>
  static constexpr MatmulKernel kernel(std::integer_sequence<int, R...>) {
    constexpr int kFew = kDenseRows / kMostTilePanels;
    return {kDenseRows,
            kFew,
            sizeof(Block),
            prepare,
            [](const Tile& tile, float* sums) {
              static constexpr decltype(MatmulKernel::multiply) kByShape[kMostTilePanels][kDenseRows] = {
                  {multiply<R + 1>...}, {multiply<R % kFew + 1, 2>...}, {multiply<R % kFew + 1, 3>...}};
              kByShape[tile.panels - 1][tile.rows - 1](tile, sums);
            },
            nullptr};
  }
};

}  // namespace lightshard::LEVEL
