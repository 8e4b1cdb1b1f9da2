// LoRA: two thin matmuls, for a few tokens that share an adapter.
#pragma once

#include "kernels.h"
#include "simd/simd.h"

namespace lightshard::LEVEL {

template <bool Halves>
INLINE F32 load_factor(const Byte* weights, Index index) {
  return Halves ? load_halves(weights + 2 * index) : load(weights + 4 * index);
}

// thin = x @ down.T, as [rank, R].
template <bool Halves, int R>
void shrink(const AddLowRank& op, const Update& update, const Index* rows, float* thin) {
  const Index inputs = op.x.width, padded = round_up(inputs, kUpdateColumns);
  const float* x[R];
  UNROLL for (int row = 0; row < R; ++row) x[row] = op.x[rows[row]];
  for (Index k = 0; k < update.rank; k += 2) {
    const Index first = update.down + k * padded;
    F32 sums[2 * R] = {};
    const auto add = [&](Index i, Index left) __attribute__((always_inline)) {
      const F32 even = load_factor<Halves>(op.weights, first + i);
      const F32 odd = load_factor<Halves>(op.weights, first + padded + i);
      UNROLL for (int row = 0; row < R; ++row) {
        const F32 value = load_some(x[row] + i, left);
        sums[row] = fma(even, value, sums[row]);
        sums[R + row] = fma(odd, value, sums[R + row]);
      }
    };
    Index i = 0;
    for (; i + kLanes <= inputs; i += kLanes) add(i, kLanes);
    if (i < inputs) add(i, inputs - i);
    UNROLL for (int j = 0; j < 2 * R; ++j) thin[k * R + j] = sum_lanes(sums[j]);
  }
}

// out += thin @ up.T.
template <bool Halves, int R>
void expand(const AddLowRank& op, const Update& update, const Index* rows, const float* thin) {
  for (Index column = 0; column < update.outputs; column += kPanel) {
    const Index first = update.up + column / kUpdateColumns * update.rank * kUpdateColumns + column % kUpdateColumns;
    F32 sums[R][2] = {};
    for (Index k = 0; k < update.rank; ++k) {
      const F32 left = load_factor<Halves>(op.weights, first + k * kUpdateColumns);
      const F32 right = load_factor<Halves>(op.weights, first + k * kUpdateColumns + kLanes);
      UNROLL for (int row = 0; row < R; ++row) {
        sums[row][0] = fma(left, thin[k * R + row], sums[row][0]);
        sums[row][1] = fma(right, thin[k * R + row], sums[row][1]);
      }
    }
    UNROLL for (int i = 0; i < 2 * R; ++i) {
      const Index at = column + i % 2 * kLanes, room = update.outputs - at;
      float* to = op.out[rows[i / 2]] + update.first_output + at;
      store_some(to, room, load_some(to, room) + sums[i / 2][i % 2]);
    }
  }
}

template <bool Halves, int R = kUpdateRows>
void add_update(const AddLowRank& op, const Update& update, const Index* rows, Index count, float* thin) {
  if constexpr (R > 1) {
    if (count < R) return add_update<Halves, R - 1>(op, update, rows, count, thin);
  }
  shrink<Halves, R>(op, update, rows, thin);
  expand<Halves, R>(op, update, rows, thin);
}

inline void add_low_rank(const AddLowRank& op, const Update& update, const Index* rows, Index count, float* thin) {
  (op.halves ? add_update<true> : add_update<false>)(op, update, rows, count, thin);
}

}  // namespace lightshard::LEVEL
