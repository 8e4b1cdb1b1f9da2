// Attention's two products on a cache of scaled 16-bit integers (see `shorts.h`). Heads fill whole vectors of those.
#pragma once

#include "kernels/key_block.h"

namespace lightshard::LEVEL {

// A block of keys and values, and what is needed to multiply by it.
class ShortBlock {
 public:
  using Head = CachedHead<CacheFormat::Int16>;

  ShortBlock(const Attend& op, float* keys, float* values)
      : op_(op), pairs_(op.heads.size / 2), keys_(keys), values_(values) {}

  // Values that are used only once are not worth copying.
  void read(const KeyBlock& block, const KeyBlock& next, bool copies_values) {
    const Head keys = head(block.kv_head), values = head(op_.heads.value_head(block.kv_head));
    const Head next_keys = head(next.kv_head), next_values = head(op_.heads.value_head(next.kv_head));
    for (Index key = 0; key < kKeys; key += kLanes) {
      const std::int32_t* slots = block.slots + key;
      store(key_scales_ + key, keys.scales(slots)), store(value_scales_ + key, values.scales(slots));
      for (Index i = key; i < lesser(key + kLanes, next.count); ++i) next_keys.prefetch(next.slots[i]);
      for (Index pair = 0; key < block.count && pair < pairs_; pair += kLanes) {
        F32 square[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i) square[i] = F32(keys.raw(slots[i], 2 * pair));
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; ++i) store(keys_ + (pair + i) * kKeys + key, square[i]);
      }
      for (Index i = key; i < lesser(key + kLanes, next.count); ++i) next_values.prefetch(next.slots[i]);
    }
    if (next.count > 0) next_keys.prefetch_scales(next.slots, kKeys), next_values.prefetch_scales(next.slots, kKeys);
    copied_ = copies_values;
    for (Index key = 0; copied_ && key < block.count; key += 2) {
      for (Index channel = 0; channel < 2 * pairs_; channel += kPanel) {
        U32 columns[2];
        pair_values(values, block.slots + key, channel, columns);
        store(values_ + key * pairs_ + channel, columns[0]),
            store(values_ + key * pairs_ + channel + kLanes, columns[1]);
      }
    }
  }

  // Each query is its channels as integers, followed by their scale.
  template <int R>
  NO_INLINE void score(const float* queries, Index stride, float* scores) const {
    I32 dots[R][kKeyVectors];
    multiply(queries, stride, pairs_, dots, [keys = keys_](Index pair, auto& columns) {
      UNROLL for (int v = 0; v < kKeyVectors; ++v) columns[v] = load<U32>(keys + pair * kKeys + v * kLanes);
    });
    UNROLL for (int i = 0; i < R * kKeyVectors; ++i) {
      const int r = i / kKeyVectors, v = i % kKeyVectors;
      store(scores + i * kLanes, to_float(dots[r][v]) * load(key_scales_ + v * kLanes) * queries[r * stride + pairs_]);
    }
  }

  // outputs += weights @ values, for the first `depth` keys. The outputs' channels are in the order of `place_of`.
  template <int R>
  INLINE void add_values(const KeyBlock& block, float* weights, Index depth, float* outputs) const {
    float steps[R];
    UNROLL for (int r = 0; r < R; ++r) steps[r] = round_weights(weights + r * kKeys);
    Index channel = 0;
    for (; channel + kKeys <= 2 * pairs_; channel += kKeys)
      add_columns<R, kKeyVectors>(block, weights, steps, depth, channel, outputs);
    if (kKeyVectors > 2 && channel < 2 * pairs_) add_columns<R, 2>(block, weights, steps, depth, channel, outputs);
  }

  // Interleaving works within each 16 bytes, so channels come out in fours: of the first vector, then of the second.
  static Index place_of(Index channel) {
    return channel / kPanel * kPanel + channel % 8 / 4 * kLanes + channel % kPanel / 8 * 4;
  }

 private:
  Head head(Index index) const { return Head(op_.cache, index, 2 * pairs_); }

  static INLINE void pair_values(const Head& values, const std::int32_t* slots, Index channel, U32* columns) {
    const U32 first = values.raw(slots[0], channel), second = values.raw(slots[1], channel);
    columns[0] = interleave_low_shorts(first, second), columns[1] = interleave_high_shorts(first, second);
  }

  // In place. They take in the values' scales, and add up to the largest short, so that no weighted sum overflows.
  INLINE float round_weights(float* row) const {
    F32 weights[kKeyVectors], total{};
    UNROLL for (int v = 0; v < kKeyVectors; ++v) total += weights[v] =
        load(row + v * kLanes) * load(value_scales_ + v * kLanes);
    const float step = (sum_lanes(total) + 1e-30f) * (1 / kLargestShort), inverse = 1 / step;
    UNROLL for (int v = 0; v < kKeyVectors; ++v) store_rounded_shorts(row + v * kLanes / 2, weights[v] * inverse);
    return step;
  }

  template <int R, int V, class Read>
  static INLINE void multiply(const float* rows, Index stride, Index pairs, I32 (&dots)[R][V], Read read) {
    UNROLL for (int i = 0; i < R * V; ++i) dots[i / V][i % V] = I32{};
    if (pairs <= 0) __builtin_unreachable();  // or GCC would keep the sums in memory
    NO_UNROLL for (Index pair = 0; pair < pairs; ++pair) {
      U32 columns[V];
      read(pair, columns);
      UNROLL for (int r = 0; r < R; ++r) {
        const U32 both = splat_word(rows + r * stride + pair);
        UNROLL for (int v = 0; v < V; ++v) dot_shorts(columns[v], both, dots[r][v]);
      }
    }
  }

  template <int R, int V>
  NO_INLINE void add_columns(const KeyBlock& block, const float* weights, const float* steps, Index depth,
                             Index channel, float* outputs) const {
    const Index size = 2 * pairs_;
    I32 dots[R][V];
    if (copied_) {
      multiply(weights, kKeys, divide_up(depth, 2), dots, [from = values_ + channel, size](Index pair, auto& columns) {
        UNROLL for (int v = 0; v < V; ++v) columns[v] = load<U32>(from + pair * size + v * kLanes);
      });
    } else {
      const Head values = head(op_.heads.value_head(block.kv_head));
      multiply(weights, kKeys, divide_up(depth, 2), dots, [&](Index pair, auto& columns) {
        UNROLL for (int v = 0; v < V; v += 2)
            pair_values(values, block.slots + 2 * pair, channel + v * kLanes, columns + v);
      });
    }
    UNROLL for (int i = 0; i < R * V; ++i) {
      float* to = outputs + i / V * size + channel + i % V * kLanes;
      store(to, fma(to_float(dots[i / V][i % V]), splat(steps[i / V]), load(to)));
    }
  }

  const Attend& op_;
  const Index pairs_;                  // of channels in a head
  float *const keys_, *const values_;  // words of two shorts: [pairs of channels, keys] and [pairs of keys, channels]
  alignas(kCacheLine) float key_scales_[kKeys], value_scales_[kKeys];
  bool copied_ = false;
};

}  // namespace lightshard::LEVEL
