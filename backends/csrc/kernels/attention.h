// Attention with a running softmax, one block of cache entries at a time.
//
// Prompts and single tokens take the same path, and blocks start at fixed entries. A query's result is therefore the
// same to the last bit however its sequence was cut into steps.
#pragma once

#include "kernels/cache.h"

namespace lightshard::LEVEL {

constexpr int kKeyVectors = kRegisters == 32 ? 4 : 2;
constexpr int kKeys = kKeyVectors * kLanes;
constexpr int kQueries = 6;

// sums += a @ b, for `R` rows of a and `V` vectors of b's columns.
template <int R, int V>
INLINE void accumulate(const float* a, Index a_stride, const float* b, Index b_stride, Index depth, F32 (&sums)[R][V]) {
  _Pragma("GCC unroll 1") for (Index k = 0; k < depth; ++k, b += b_stride) {
    F32 columns[V];
    UNROLL for (int v = 0; v < V; ++v) columns[v] = load(b + v * kLanes);
    UNROLL for (int r = 0; r < R; ++r) {
      const F32 value = splat(a[r * a_stride + k]);
      UNROLL for (int v = 0; v < V; ++v) sums[r][v] = fma(value, columns[v], sums[r][v]);
    }
  }
}

class Attention {
 public:
  static Index scratch_floats(Index head_size, Index queries) {
    const Index padded = round_up(head_size, kLanes);
    return (2 * padded + kQueries) * kKeys + queries * (2 * padded + kLanes + kStateFloats);
  }

  static void run(const Attend& op, const AttentionTask& task, float* scratch) { Attention(op, task, scratch).run(); }

 private:
  struct Query {
    float reference;  // scores are weighted by 2 ^ (score - reference)
    float slope;
    std::int32_t entry;
  };
  static constexpr int kStateFloats = sizeof(Query) / sizeof(float);
  // Floats have range to spare, so the reference follows the best score only when it has fallen this far behind.
  static constexpr float kSlack = 10;

  Attention(const Attend& op, const AttentionTask& task, float* scratch)
      : op_(op),
        task_(task),
        size_(op.heads.size),
        padded_(round_up(size_, kLanes)),
        count_(task.rows * task.heads),
        end_(task.first_entry + task.rows),
        window_(op.window ? lesser(op.window, end_) : end_),
        begin_(greater(task.first_entry - window_ + 1, 0)),
        keys_(scratch),
        values_(keys_ + padded_ * kKeys),
        weights_(values_ + padded_ * kKeys),
        queries_(weights_ + kQueries * kKeys),
        outputs_(queries_ + count_ * padded_),
        totals_(outputs_ + count_ * padded_),
        states_(reinterpret_cast<Query*>(totals_ + count_ * kLanes)) {}

  void run() {
    read_queries();
    for (Index first = begin_ - begin_ % kKeys; first < end_; first += kKeys) {
      with_head(op_.cache, task_.kv_head, size_, [&](auto head) { read_keys(head, first); });
      with_head(op_.cache, op_.heads.kv + task_.kv_head, size_, [&](auto head) { read_values(head, first); });
      for (Index query = 0; query < count_; query += kQueries) {
        const Index last = lesser(query + kQueries, count_) - 1;
        if (states_[last].entry < first || states_[query].entry - window_ + 1 >= first + kKeys) continue;
        add_tile<kQueries>(query, last - query + 1, first);
      }
    }
    write_outputs();
  }

  void read_queries() {
    const float scale = kLog2E / __builtin_sqrtf(size_);
    for (Index row = 0, query = 0; row < task_.rows; ++row) {
      for (Index head = task_.first_head; head < task_.first_head + task_.heads; ++head, ++query) {
        const float* from = op_.qkv[task_.first_row + row] + head * size_;
        for (Index i = 0; i < size_; i += kLanes) {
          store(queries_ + query * padded_ + i, load_some(from + i, size_ - i) * scale);
          store(outputs_ + query * padded_ + i, F32{});
        }
        store(totals_ + query * kLanes, F32{});
        const float slope = op_.slopes ? op_.slopes[head] * kLog2E : 0;
        states_[query] = {-1e30f, slope, static_cast<std::int32_t>(task_.first_entry + row)};
      }
    }
  }

  void write_outputs() const {
    for (Index row = 0, query = 0; row < task_.rows; ++row) {
      for (Index head = task_.first_head; head < task_.first_head + task_.heads; ++head, ++query) {
        float* to = op_.out[task_.first_row + row] + head * size_;
        const float inverse = 1 / sum_lanes(load(totals_ + query * kLanes));
        for (Index i = 0; i < size_; i += kLanes) {
          store_some(to + i, size_ - i, load(outputs_ + query * padded_ + i) * inverse);
        }
      }
    }
  }

  // Entries that no query sees may hold anything, so a visible one stands in for them.
  INLINE Index slot_of(Index entry) const { return task_.slots[greater(lesser(entry, end_ - 1), begin_)]; }

  // To [channels, keys].
  template <class Head>
  void read_keys(const Head head, Index first) const {
    for (Index key = 0; key < kKeys && first + key < end_; key += kLanes) {
      Index slots[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        slots[i] = slot_of(first + key + i);
        head.prefetch(slot_of(first + key + i + kKeys));
      }
      for (Index channel = 0; channel < size_; channel += kLanes) {
        float* to = keys_ + channel * kKeys + key;
        if (channel + kLanes > size_) {
          for (int i = 0; i < kLanes; ++i) {
            const F32 rest = head.read_rest(slots[i], channel);
            for (Index lane = 0; lane < size_ - channel; ++lane) to[lane * kKeys + i] = rest[lane];
          }
          break;
        }
        F32 square[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i) square[i] = head.read(slots[i], channel);
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; ++i) store(to + i * kKeys, square[i]);
      }
    }
  }

  // To [keys, channels].
  template <class Head>
  void read_values(const Head head, Index first) const {
    const Index size = size_, padded = padded_, end = lesser(first + kKeys, end_);
    float* to = values_;
    for (Index entry = first; entry < end; ++entry, to += padded) {
      const Index slot = slot_of(entry);
      head.prefetch(slot_of(entry + kKeys));
      Index channel = 0;
      for (; channel + kLanes <= size; channel += kLanes) store(to + channel, head.read(slot, channel));
      if (channel < size) store(to + channel, head.read_rest(slot, channel));
    }
  }

  template <int R>
  void add_tile(Index query, Index count, Index first) const {
    if constexpr (R > 1) {
      if (count < R) return add_tile<R - 1>(query, count, first);
    }
    score<R>(query);
    for (int r = 0; r < R; ++r) weigh(query + r, first, weights_ + r * kKeys);
    const Index depth = lesser(kKeys, states_[query + R - 1].entry - first + 1);
    Index channel = 0;
    for (; channel + kKeys <= padded_; channel += kKeys) add_values<R, kKeyVectors>(query, channel, depth);
    for (; channel < padded_; channel += kLanes) add_values<R, 1>(query, channel, depth);
  }

  template <int R>
  INLINE void score(Index query) const {
    F32 scores[R][kKeyVectors];
    UNROLL for (int i = 0; i < R * kKeyVectors; ++i) scores[i / kKeyVectors][i % kKeyVectors] = F32{};
    accumulate(queries_ + query * padded_, padded_, keys_, kKeys, size_, scores);
    float* to = weights_;
    UNROLL for (int i = 0; i < R * kKeyVectors; ++i) store(to + i * kLanes, scores[i / kKeyVectors][i % kKeyVectors]);
  }

  // Turns one query's scores into weights, in place.
  INLINE void weigh(Index query, Index first, float* row) const {
    Query& state = states_[query];
    F32 scores[kKeyVectors];
    UNROLL for (int v = 0; v < kKeyVectors; ++v) scores[v] = load(row + v * kLanes);
    const std::int32_t furthest = state.entry - first, window = window_;
    if (op_.slopes || furthest < kKeys - 1 || furthest >= window) {
      UNROLL for (int v = 0; v < kKeyVectors; ++v) {
        const I32 distance = furthest - v * kLanes - lane_numbers();
        const F32 biased = fma(to_float(distance), splat(-state.slope), scores[v]);
        scores[v] = U32(distance) < static_cast<std::uint32_t>(window) ? biased : splat(-kInfinity);
      }
    }
    F32 best = scores[0], total = load(totals_ + query * kLanes);
    UNROLL for (int v = 1; v < kKeyVectors; ++v) best = max(best, scores[v]);
    if (any_at_least(best, splat(state.reference + kSlack))) {
      const float reference = max_lane(best);
      const F32 shrink = exp2(splat(state.reference - reference));
      state.reference = reference;
      total *= shrink;
      float* output = outputs_ + query * padded_;
      for (Index i = 0; i < padded_; i += kLanes) store(output + i, load(output + i) * shrink);
    }
    const float reference = state.reference;
    UNROLL for (int v = 0; v < kKeyVectors; ++v) {
      const F32 weight = exp2(scores[v] - reference);
      total += weight;
      store(row + v * kLanes, weight);
    }
    store(totals_ + query * kLanes, total);
  }

  template <int R, int V>
  INLINE void add_values(Index query, Index channel, Index depth) const {
    const Index stride = padded_;
    float* output = outputs_ + query * stride + channel;
    F32 sums[R][V];
    UNROLL for (int i = 0; i < R * V; ++i) sums[i / V][i % V] = load(output + i / V * stride + i % V * kLanes);
    accumulate(weights_, kKeys, values_ + channel, stride, depth, sums);
    UNROLL for (int i = 0; i < R * V; ++i) store(output + i / V * stride + i % V * kLanes, sums[i / V][i % V]);
  }

  const Attend& op_;
  const AttentionTask& task_;
  const Index size_, padded_, count_;
  const Index end_, window_, begin_;  // in cache entries
  float *const keys_, *const values_, *const weights_, *const queries_, *const outputs_, *const totals_;
  Query* const states_;
};

}  // namespace lightshard::LEVEL
