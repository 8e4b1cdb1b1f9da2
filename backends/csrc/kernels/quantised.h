// Matmuls with quantised weights, on activations rounded to 8 bits in blocks of 32.
//
// A block of weights is unpacked into registers once, and the tile's tokens stream past it.
#pragma once

#include "kernels/prefetch.h"

namespace lightshard::LEVEL {

constexpr int kWords = kBlock / 4;

struct RoundedBlock {
  std::int8_t values[kBlock];
  float scale;
  float sum;                    // of the rounded activations, for the weights' minimum
  std::int32_t corrections[2];  // for the weights' zero: where each integer dot product starts
};

// The largest magnitude in a block, which is rounded to 127.
INLINE float block_peak(const float* block) {
  F32 largest = splat(1e-30f);
  UNROLL for (int i = 0; i < kBlock; i += kLanes) largest = max(largest, abs(load(block + i)));
  return max_lane(largest);
}

inline void rounding_remainder(const float* x, Index count, float* out) {
  for (Index first = 0; first < count; first += kBlock) {
    const float peak = block_peak(x + first), inverse = 127 / peak, scale = peak * (1.f / 127);
    for (Index i = first; i < first + kBlock; i += kLanes) {
      store(out + i, load(x + i) - round_to_integer(load(x + i) * inverse) * scale);
    }
  }
}

template <Format F>
void prepare_rounded(const Rows& x, Byte* prepared) {
  constexpr Layout kLayout = layout_of(F);
  constexpr int kVectors = kBlock / kLanes, kScales = kLayout.scales_per_block;
  constexpr int kZero = kLayout.dot_bits() == 8 && kCentresBytes ? 0 : kLayout.zero;
  // Undoing a table's multiplier here saves doing so for every block of weights.
  constexpr float kStep = 1.f / 127 / code_table(kLayout.table).multiplier;
  const Index rows = x.count, width = x.width;
  for (Index row = 0; row < rows; ++row) {
    auto* block = reinterpret_cast<RoundedBlock*>(prepared) + row;
    for (const float *from = x[row], *end = from + width; from < end; from += kBlock, block += rows) {
      const float peak = block_peak(from), inverse = 127 / peak;
      F32 sums[kScales] = {};
      UNROLL for (int i = 0; i < kVectors; ++i) {
        const F32 rounded = round_to_integer(load(from + i * kLanes) * inverse);
        store_low_bytes(block->values + i * kLanes, to_int(rounded));
        sums[i * kScales / kVectors] += rounded;
      }
      block->scale = peak * kStep;
      if constexpr (kLayout.has_minimum) block->sum = sum_lanes(sums[0]) * block->scale;
      UNROLL for (int i = 0; i < kScales; ++i) {
        block->corrections[i] = kZero ? to_int(splat(sum_lanes(sums[i]) * -kZero))[0] : 0;
      }
    }
  }
}

// One block of weights for one vector of outputs.
template <Format F>
struct WeightBlock {
  static constexpr Layout kLayout = layout_of(F);
  static constexpr CodeTable kTable = code_table(kLayout.table);
  static constexpr RoundedTable kRounded = rounded(kTable);
  using Dot = ByteDot<kLayout.dot_bits()>;

  U32 words[kWords];
  decltype(Dot::ready(U32{})) ready[kWords];
  F32 scales[kLayout.scales_per_block];
  F32 minimum, zero_point;

  INLINE void read(const Byte* panel, Index index, int vector) {
    const Byte* block = panel + kPanel * kLayout.block_start(index);
    if constexpr (kLayout.span > 0) {
      const Byte* head = panel + kPanel * kLayout.head_start(index);
      scales[0] = load(head + vector * kVectorBytes);
      if constexpr (kLayout.has_minimum) {
        zero_point = load_halves(head + 4 * kPanel + 2 * kLanes * vector);
        minimum = -scales[0] * zero_point;
      }
    } else if constexpr (kLayout.grouped) {
      const Byte* head = panel + kPanel * kLayout.head_start(index) + 2 * kLanes * vector;
      const Byte* small = block + kLanes * vector;
      const F32 second = to_float(load_signed_bytes(small + kPanel));
      scales[0] = load_halves(head) * to_float(load_signed_bytes(small));
      if constexpr (kLayout.has_minimum) {
        minimum = load_halves(head + 2 * kPanel) * second;
      } else {
        scales[1] = load_halves(head) * second;
      }
    } else {
      scales[0] = load_halves(block + 2 * kLanes * vector);
      if constexpr (kLayout.has_minimum) minimum = load_halves(block + 2 * kPanel + 2 * kLanes * vector);
    }
    const Byte* packed = block + kPanel * kLayout.scale_bytes() + vector * kLayout.bits * kVectorBytes;
    UNROLL for (int j = 0; j < kWords; ++j) {
      words[j] = unpack(packed, j);
      ready[j] = Dot::ready(kLayout.looks_up() ? look_up_bytes(kRounded.bytes, words[j]) : words[j]);
    }
  }

 private:
  static INLINE U32 unpack(const Byte* packed, int j) {
    if constexpr (kLayout.bits == 8) return load<U32>(packed + j * kVectorBytes);
    const U32 low = load<U32>(packed + j % 4 * kVectorBytes) >> (j / 4 * 4) & 0x0F0F0F0F;
    if constexpr (kLayout.bits == 4) return low;
    constexpr int kUpperBits = kLayout.bits == 5 ? 1 : 2;
    const U32 upper = load<U32>(packed + (4 + j * kUpperBits / 8) * kVectorBytes);
    const int place = j * kUpperBits % 8;
    return low |
           ((place < 4 ? upper << (4 - place) : upper >> (place - 4)) & (kUpperBits == 1 ? 0x10101010 : 0x30303030));
  }
};

template <Format F>
void widen_quantised(const Byte* panel, Index first_block, Index blocks, float* out) {
  constexpr Layout kLayout = layout_of(F);
  for (Index i = 0; i < 2 * blocks; ++i) {
    WeightBlock<F> block;
    block.read(panel, first_block + i / 2, i % 2);
    float* to = out + i / 2 * kBlock * kPanel + i % 2 * kLanes;
    NO_UNROLL for (int j = 0; j < kWords; ++j) {
      const F32 scale = block.scales[j * kLayout.scales_per_block / kWords];
      UNROLL for (int byte = 0; byte < 4; ++byte, to += kPanel) {
        const I32 stored = I32(block.words[j] >> 8 * byte & 0xFF);
        const F32 code = kLayout.looks_up() ? look_up(block.kTable.values, stored) : to_float(stored - kLayout.zero);
        if constexpr (kLayout.span > 0 && kLayout.has_minimum) {
          store(to, scale * (code - block.zero_point));
        } else {
          store(to, kLayout.has_minimum ? scale * code + block.minimum : scale * code);
        }
      }
    }
  }
}

// Adds `R` rows times `V` vectors of one block to `sums`. The dot products are interleaved to hide their latency.
template <Format F, int R, int V>
INLINE void add_block(const WeightBlock<F> (&weights)[V], const RoundedBlock* x, float* sums) {
  constexpr Layout kLayout = layout_of(F);
  constexpr int kSteps = kWords / kLayout.scales_per_block;
  F32 products[R * V];
  UNROLL for (int part = 0; part < kLayout.scales_per_block; ++part) {
    typename WeightBlock<F>::Dot dots[R * V];
    UNROLL for (int i = 0; i < R * V; ++i) {
      dots[i].sum = kLayout.zero ? I32(splat_word(x[i / V].corrections + part)) : I32{};
    }
    UNROLL for (int j = part * kSteps; j < (part + 1) * kSteps; ++j) {
      UNROLL for (int i = 0; i < R * V; ++i) dots[i].add(weights[i % V].ready[j], x[i / V].values, j);
    }
    UNROLL for (int i = 0; i < R * V; ++i) {
      const F32 dot = to_float(dots[i].total()), scale = weights[i % V].scales[part];
      products[i] = part == 0 ? dot * scale : fma(dot, scale, products[i]);
    }
  }
  UNROLL for (int i = 0; i < R * V; ++i) {
    float* to = sums + i / V * kPanel + i % V * kLanes;
    F32 sum = fma(products[i], splat(x[i / V].scale), load(to));
    if constexpr (kLayout.has_minimum) sum = fma(weights[i % V].minimum, splat(x[i / V].sum), sum);
    store(to, sum);
  }
}

// A single token uses each word of weights as soon as it is unpacked, so none has to wait in a register.
template <Format F>
void multiply_one_row(const Tile& tile, float* __restrict sums) {
  Prefetcher<kPanel * layout_of(F).bytes(kBlocksPerGroup) / kBlocksPerGroup> prefetcher(tile);
  const auto* x = reinterpret_cast<const RoundedBlock*>(tile.x);
  const Index panels = tile.panels, stride = tile.panel_stride;
  for (Index i = 0; i < 2 * panels; ++i) store(sums + i * kLanes, F32{});
  for (Index block = 0; block < tile.blocks; ++block, prefetcher.advance()) {
    for (Index panel = 0; panel < panels; ++panel) {
      prefetcher.fetch(panel * stride);
      NO_UNROLL for (int vector = 0; vector < 2; ++vector) {
        WeightBlock<F> weights[1];
        weights[0].read(tile.panel + panel * stride, block, vector);
        add_block<F, 1>(weights, x + block, sums + panel * kPanel + vector * kLanes);
      }
    }
  }
}

template <Format F>
void multiply_quantised(const Tile& tile, float* __restrict sums) {
  if (tile.rows == 1) return multiply_one_row<F>(tile, sums);
  constexpr Layout kLayout = layout_of(F);
  using Dot = typename WeightBlock<F>::Dot;
  constexpr int kHeld = kRegisters == 32 && sizeof(Dot) <= 2 * kVectorBytes ? 2 : 1;
  constexpr int kTogether = sizeof(Dot) == kVectorBytes ? 2 : 1;
  const Index rows = tile.rows, blocks = tile.blocks;
  const Index panels = tile.panels, stride = tile.panel_stride;
  for (Index i = 0; i < 2 * rows * panels; ++i) store(sums + i * kLanes, F32{});
  Prefetcher<kPanel * kLayout.bytes(kBlocksPerGroup) / kBlocksPerGroup> prefetcher(tile);
  const auto* x = reinterpret_cast<const RoundedBlock*>(tile.x);
  for (Index block = 0; block < blocks; ++block, x += rows, prefetcher.advance()) {
    for (Index panel = 0; panel < panels; ++panel) {
      prefetcher.fetch(panel * stride);
      for (int vector = 0; vector < 2; vector += kHeld) {
        WeightBlock<F> weights[kHeld];
        UNROLL for (int i = 0; i < kHeld; ++i) weights[i].read(tile.panel + panel * stride, block, vector + i);
        float* to = sums + panel * rows * kPanel + vector * kLanes;
        Index row = 0;
        for (; row + kTogether <= rows; row += kTogether) add_block<F, kTogether>(weights, x + row, to + row * kPanel);
        if (kTogether > 1 && row < rows) add_block<F, 1>(weights, x + row, to + row * kPanel);
      }
    }
  }
}

template <Format F>
constexpr MatmulKernel quantised_kernel() {
  return {kMostTileRows,      kMostTileRows / kMostTilePanels, sizeof(RoundedBlock),
          prepare_rounded<F>, multiply_quantised<F>,           rounding_remainder};
}

}  // namespace lightshard::LEVEL
