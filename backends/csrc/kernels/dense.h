// Matmuls with float weights. A few tokens' sums stay in registers while a panel (see `formats.h`) streams past.
//
// An F32 or F16 panel is [inputs, outputs]. In a BF16 panel each lane holds two consecutive inputs.
#pragma once

#include <utility>

#include "kernels/activations.h"
#include "kernels/prefetch.h"

namespace lightshard::LEVEL {

constexpr int kDenseRows = kRegisters == 32 ? 12 : 6;

template <Format F>
constexpr int kInputPairBytes = 2 * kPanel * layout_of(F).bits / 8;

// One vector of weights for the first or the second input of a pair.
template <Format F>
INLINE F32 load_weights(const Byte* pair, int input, int vector) {
  if constexpr (F == Format::F32) {
    return load(pair + (2 * input + vector) * kVectorBytes);
  } else if constexpr (F == Format::F16) {
    return load_halves(pair + (2 * input + vector) * kVectorBytes / 2);
  } else {
    const U32 both = load<U32>(pair + vector * kVectorBytes);
    return F32(input == 0 ? both << 16 : both & 0xFFFF0000);
  }
}

template <Format F>
void widen_dense(const Byte* panel, Index first_block, Index blocks, float* out) {
  const Byte* pair = panel + kPanel * layout_of(F).block_start(first_block);
  for (Index i = 0; i < blocks * kBlock / 2; ++i, pair += kInputPairBytes<F>) {
    UNROLL for (int part = 0; part < 4; ++part, out += kLanes) store(out, load_weights<F>(pair, part / 2, part % 2));
  }
}

// Adds both vectors times the float at `x`. AVX-512 can broadcast a float within the multiplication, which saves an
// instruction and costs a load. Doing so for every other row balances the two.
INLINE void add_products(F32 left, F32 right, const Byte* x, [[maybe_unused]] bool broadcasts_within, F32 (&sums)[2]) {
#ifdef LEVEL_AVX512
  const float& value = *reinterpret_cast<const float*>(x);
  if (broadcasts_within) {
    fma_from_memory(left, value, sums[0]), fma_from_memory(right, value, sums[1]);
  } else {
    fma_in_place(left, splat(value), sums[0]), fma_in_place(right, splat(value), sums[1]);
  }
#else
  const float value = load<float>(x);
  sums[0] = fma(left, value, sums[0]), sums[1] = fma(right, value, sums[1]);
#endif
}

template <Format F>
struct WidenedMatmul {
  static constexpr int kValueBytes = 4;
  static constexpr int kPairBytes = kInputPairBytes<F>;
  static constexpr auto remainder = nullptr;

  static INLINE void write_block(const float* values, Index count, Byte* to) {
    UNROLL for (int i = 0; i < kBlock; i += kLanes) store(to + 4 * i, load_some(values + i, count - i));
  }

  template <int R>
  static INLINE void add_pair(const Byte* pair, const Byte* x, F32 (&sums)[R][2]) {
    UNROLL for (int input = 0; input < 2; ++input) {
      const F32 left = load_weights<F>(pair, input, 0), right = load_weights<F>(pair, input, 1);
      UNROLL for (int row = 0; row < R; ++row) {
        add_products(left, right, x + (row * kBlock + input) * kValueBytes, row % 2, sums[row]);
      }
    }
  }
};

#ifdef LEVEL_BF16
// Rounds the activations to bfloat16, for twice the arithmetic in each instruction.
struct Bfloat16Matmul {
  static constexpr int kValueBytes = 2;
  static constexpr int kPairBytes = kInputPairBytes<Format::BF16>;

  static INLINE void write_block(const float* values, Index count, Byte* to) {
    store(to, to_bfloat16(load_some(values, count), load_some(values + kLanes, count - kLanes)));
  }

  static void remainder(const float* x, Index count, float* out) {
    for (Index i = 0; i < count; i += kLanes) {
      const F32 value = load_some(x + i, count - i);
      const U32 nearest = (U32(value) + 0x7FFF + (U32(value) >> 16 & 1)) & 0xFFFF0000;
      store_some(out + i, count - i, value - F32(nearest));
    }
  }

  template <int R>
  static INLINE void add_pair(const Byte* pair, const Byte* x, F32 (&sums)[R][2]) {
    const U32 left = load<U32>(pair), right = load<U32>(pair + kVectorBytes);
    UNROLL for (int row = 0; row < R; ++row) {
      const U32 values = splat_word(x + row * kBlock * kValueBytes);
      sums[row][0] = dot_bfloat16(sums[row][0], left, values);
      sums[row][1] = dot_bfloat16(sums[row][1], right, values);
    }
  }
};
#else
using Bfloat16Matmul = WidenedMatmul<Format::BF16>;
#endif

template <class Matmul>
void prepare_dense(const Rows& x, Byte* prepared) {
  constexpr int kBytes = kBlock * Matmul::kValueBytes;
  for (Index row = 0; row < x.count; ++row) {
    Byte* to = prepared + row * kBytes;
    for (Index i = 0; i < x.width; i += kBlock, to += x.count * kBytes) {
      Matmul::write_block(x[row] + i, x.width - i, to);
    }
  }
}

template <class Matmul, int R, int Panels = 1>
void multiply_rows(const Tile& tile, float* out) {
  F32 sums[Panels][R][2];
  UNROLL for (int i = 0; i < Panels * R; ++i) sums[i / R][i % R][0] = sums[i / R][i % R][1] = F32{};
  const Index stride = tile.panel_stride;
  Prefetcher<Matmul::kPairBytes> prefetcher(tile);
  const Byte *pair = tile.panel, *x = tile.x;
  for (Index block = tile.blocks; block > 0; --block, x += (R - 1) * kBlock * Matmul::kValueBytes) {
    NO_UNROLL for (int i = 0; i < kBlock / 2; ++i) {
      UNROLL for (int panel = 0; panel < Panels; ++panel) {
        prefetcher.fetch(panel * stride);
        Matmul::add_pair(pair + panel * stride, x, sums[panel]);
      }
      prefetcher.advance();
      pair += Matmul::kPairBytes;
      x += 2 * Matmul::kValueBytes;
    }
  }
  UNROLL for (int i = 0; i < 2 * Panels * R; ++i) store(out + i * kLanes, sums[i / 2 / R][i / 2 % R][i % 2]);
}

template <class Matmul, int... R>
constexpr MatmulKernel dense_kernel(std::integer_sequence<int, R...>) {
  return {kDenseRows,
          2,
          kBlock * Matmul::kValueBytes,
          prepare_dense<Matmul>,
          [](const Tile& tile, float* sums) {
            static constexpr decltype(MatmulKernel::multiply) kByRows[] = {multiply_rows<Matmul, R + 1>...};
            static constexpr decltype(MatmulKernel::multiply) kByPanels[kMostTilePanels - 1][2] = {
                {multiply_rows<Matmul, 1, 2>, multiply_rows<Matmul, 2, 2>},
                {multiply_rows<Matmul, 1, 3>, multiply_rows<Matmul, 2, 3>}};
            (tile.panels == 1 ? kByRows : kByPanels[tile.panels - 2])[tile.rows - 1](tile, sums);
          },
          Matmul::remainder};
}

template <class Matmul>
constexpr MatmulKernel dense_kernel() {
  return dense_kernel<Matmul>(std::make_integer_sequence<int, kDenseRows>());
}

inline void finish(const float* sums, const Panels& panels, const float* bias, const Rows& out) {
  const F32 left_bias = bias ? load(bias) : F32{}, right_bias = bias ? load(bias + kLanes) : F32{};
  const Index width = out.width;
  const Ending ending = panels.ending;
  with_activation(panels.activation, [&](auto activation) __attribute__((always_inline)) {
    for (Index row = 0; row < out.count; ++row, sums += kPanel) {
      F32 left = activation(load(sums) + left_bias), right = load(sums + kLanes) + right_bias;
      float* to = out[row];
      if (ending == Ending::GatedPair) {
        left *= right;
      } else if (ending == Ending::GatedByOut) {
        left *= load_some(to, width);
        right *= load_some(to + kLanes, width - kLanes);
      } else {
        right = activation(right);
      }
      store_some(to, width, left);
      store_some(to + kLanes, width - kLanes, right);
    }
  });
}

}  // namespace lightshard::LEVEL
