// Attention with an online softmax, one block of cached tokens at a time.
//
// Prompts and single tokens do the same arithmetic, and blocks start at fixed positions. A query's result is
// therefore the same to the last bit however its sequence was cut into steps.
#pragma once

#include "kernels/activations.h"
#include "kernels/short_attention.h"

namespace lightshard::LEVEL {

constexpr int kQueries = 6;

// sums += a @ b, for `R` rows of a and `V` vectors of columns, which `read_b(k, columns)` gives.
template <int R, int V, class Read>
INLINE void accumulate(const float* a, Index a_stride, Index depth, F32 (&sums)[R][V], Read read_b) {
  NO_UNROLL for (Index k = 0; k < depth; ++k) {
    F32 columns[V];
    read_b(k, columns);
    UNROLL for (int r = 0; r < R; ++r) {
      const float value = a[r * a_stride + k];
      UNROLL for (int v = 0; v < V; ++v) sums[r][v] = fma(columns[v], value, sums[r][v]);
    }
  }
}

// Scores are in base 2: queries, slopes, sinks and the cap are all multiplied by log2(e).
template <bool Capped>
class Attention {
 public:
  static Index scratch_floats(Index head_size, Index queries) {
    const Index padded = round_up(head_size, kLanes);
    return (2 * padded + kQueries) * kKeys + queries * (2 * padded + kLanes + sizeof(Query) / sizeof(float));
  }

  static void run(const Attend& op, const AttentionTask& task, float* scratch) { Attention(op, task, scratch).run(); }

 private:
  struct Query {
    float reference;  // a key's weight is 2 ^ (score - reference)
    float slope;
    std::int32_t position, token, head;
    std::int32_t earliest, latest;  // of the positions that it sees
  };
  using HalfHead = CachedHead<CacheFormat::F16>;
  // Moving the reference rescales the query's sums, so that waits until the best score is this far above it.
  static constexpr float kSlack = 10;

  static Index count_queries(const AttentionTask& task) {
    Index tokens = 0;
    for (Index span = 0; span < task.span_count; ++span) tokens += task.spans[span].tokens;
    return tokens * task.heads;
  }

  Attention(const Attend& op, const AttentionTask& task, float* scratch)
      : op_(op),
        task_(task),
        size_(op.heads.size),
        padded_(round_up(size_, kLanes)),
        key_size_(size_ + op.heads.rotary),
        padded_key_(round_up(key_size_, kLanes)),
        count_(count_queries(task)),
        keys_(scratch),
        values_(keys_ + padded_key_ * kKeys),
        weights_(values_ + padded_ * kKeys),
        queries_(weights_ + kQueries * kKeys),
        outputs_(queries_ + count_ * padded_key_),
        totals_(outputs_ + count_ * padded_),
        states_(reinterpret_cast<Query*>(totals_ + count_ * kLanes)),
        uses_shorts_(op.cache.format == CacheFormat::Int16),
        shorts_(op, keys_, values_) {}

  void run() {
    read_queries();
    if (op_.sinks) add_sinks();
    const Index shared = task_.span_count > 1 ? task_.shared_length / kKeys * kKeys : 0;
    const Span *span = task_.spans, *last = span + task_.span_count - 1;
    for (Index first = 0; first < shared; first += kKeys) {
      locate(block_, task_, *span, first);
      locate(next_, task_, *span, first + kKeys);
      add_block(0, count_);
    }
    for (Index query = 0; span <= last; query += span->tokens * task_.heads, ++span) {
      const Index end = span->end;
      for (Index first = greater(shared, first_block(*span)); first < end; first += kKeys) {
        locate(block_, task_, *span, first);
        if (first + kKeys < end) {
          locate(next_, task_, *span, first + kKeys);
        } else if (span < last) {
          locate(next_, task_, span[1], shared);
        } else {
          locate(next_, *task_.next, *task_.next->spans, first_block(*task_.next->spans));
        }
        add_block(query, query + span->tokens * task_.heads);
      }
    }
    write_outputs();
  }

  Index first_visible(Index position) const {
    if (op_.chunk) return position - position % op_.chunk;
    return op_.window ? greater(position - op_.window + 1, 0) : 0;
  }

  Index first_key(const Span& span) const { return greater(first_visible(span.first_position), span.begin); }

  Index first_block(const Span& span) const { return first_key(span) / kKeys * kKeys; }

  float temperature(Index position) const {
    if (!op_.temperature_period) return 1;
    return 1 + op_.temperature_rate * __builtin_log1p((position + 1) / op_.temperature_period);
  }

  void locate(KeyBlock& block, const AttentionTask& task, const Span& span, Index first) const {
    block.locate(task.kv_head, span.slots, first, first_key(span), span.end);
  }

  // Tokens' rows are too far apart for the processor to foresee.
  template <bool Writes>
  INLINE void prefetch_ahead(const Rows& rows, Index query) const {
    const Query& state = states_[lesser(query + 8, count_ - 1)];
    const float* head = rows[state.token] + state.head * size_;
    for (Index i = 0; i < size_; i += kCacheLine / sizeof(float)) __builtin_prefetch(head + i, Writes);
  }

  void read_queries() {
    Query* state = states_;
    for (const Span* span = task_.spans; span < task_.spans + task_.span_count; ++span) {
      for (Index token = 0; token < span->tokens; ++token) {
        for (Index head = task_.first_head; head < task_.first_head + task_.heads; ++head, ++state) {
          state->reference = -1e30f, state->slope = op_.slopes ? op_.slopes[head] * kLog2E : 0;
          state->position = span->first_position + token, state->token = span->first_token + token, state->head = head;
          state->earliest = first_visible(state->position), state->latest = state->position;
          if (op_.visible) {
            const std::int32_t* range = op_.visible + state->token * op_.visible_stride;
            state->earliest = lesser(greater(state->earliest, range[0]), range[1]), state->latest = range[1] - 1;
          }
        }
      }
    }
    for (Index query = 0; query < count_; ++query) {
      prefetch_ahead<false>(op_.qkv, query);
      const float scale = op_.scale * kLog2E * temperature(states_[query].position);
      const float* from = op_.qkv[states_[query].token] + states_[query].head * size_;
      for (Index i = 0; i < size_; i += kLanes) {
        store(queries_ + query * padded_key_ + i, load_some(from + i, size_ - i) * scale);
      }
      if (op_.heads.rotary) read_rotary_query(query, scale);
      if (float* row = queries_ + query * padded_key_; uses_shorts_) {
        row[size_ / 2] = round_to_shorts(row, size_, reinterpret_cast<Byte*>(row));
      }
    }
    std::memset(outputs_, 0, count_ * (padded_ + kLanes) * sizeof(float));  // and the totals
  }

  // A sink is a first key with no value. Its score is the reference, so its weight is one.
  void add_sinks() {
    for (Index query = 0; query < count_; ++query) {
      Query& state = states_[query];
      state.reference = __builtin_fmaxf(op_.sinks[state.head] * kLog2E, state.reference);
      totals_[query * kLanes] = 1;
    }
  }

  void read_rotary_query(Index query, float scale) {
    const Heads& heads = op_.heads;
    const Query& state = states_[query];
    const float* from = op_.qkv[state.token] + (heads.query + 1) * size_ + (state.head + 1) * heads.rotary;
    for (Index i = 0; i < heads.rotary; ++i) queries_[query * padded_key_ + size_ + i] = from[i] * scale;
  }

  void write_outputs() const {
    for (Index query = 0; query < count_; ++query) {
      prefetch_ahead<true>(op_.out, query);
      float* to = op_.out[states_[query].token] + states_[query].head * size_;
      const float total = sum_lanes(load(totals_ + query * kLanes));
      const float inverse = states_[query].latest < states_[query].earliest ? 0 : 1 / total;
      float* output = outputs_ + query * padded_;
      for (Index i = 0; i < size_; i += kLanes)
        store_some(uses_shorts_ ? output + i : to + i, size_ - i, load(output + i) * inverse);
      for (Index i = 0; uses_shorts_ && i < size_; i += 4)
        std::memcpy(to + i, output + ShortBlock::place_of(i), 4 * sizeof(float));
    }
  }

  void add_block(Index first_query, Index end_query) {
    // Values that are used only once are not worth copying.
    reads_cache_ = end_query - first_query <= kQueries && op_.cache.format == CacheFormat::F16 && size_ % kKeys == 0;
    if (uses_shorts_) shorts_.read(block_, next_, end_query - first_query > kQueries);
    with_head(op_.cache, op_.heads.value_head(block_.kv_head), size_, [&](auto values) {
      using Head = decltype(values);
      read_keys<Head>(op_.cache, size_, block_, next_, keys_);
      if (op_.heads.rotary) read_rotary_keys<Head>(op_.cache, op_.heads.rotary, block_, keys_ + size_ * kKeys);
      if (reads_cache_) return;
      read_values(values, size_, block_, values_);
      const Head next_values(op_.cache, op_.heads.value_head(next_.kv_head), size_);
      for (Index key = 0; key < next_.count; ++key) next_values.prefetch(next_.slots[key]);
    });
    for (Index query = first_query; query < end_query; query += kQueries) {
      const Index last = lesser(query + kQueries, end_query) - 1;
      Index earliest = states_[query].earliest, latest = states_[last].latest;
      for (Index each = query; op_.visible && each <= last; ++each) {
        earliest = lesser(earliest, states_[each].earliest), latest = greater(latest, states_[each].latest);
      }
      if (latest < block_.first || earliest >= block_.first + kKeys) continue;
      add_tile<kQueries>(query, last - query + 1, lesser(kKeys, latest - block_.first + 1));
    }
  }

  template <int R>
  void add_tile(Index query, Index count, Index depth) const {
    if constexpr (R > 1) {
      if (count < R) return add_tile<R - 1>(query, count, depth);
    }
    uses_shorts_ ? shorts_.score<R>(queries_ + query * padded_key_, padded_key_, weights_) : score<R>(query);
    for (int r = 0; r < R; ++r) weigh(query + r, weights_ + r * kKeys);
    if (uses_shorts_) return shorts_.add_values<R>(block_, weights_, depth, outputs_ + query * padded_);
    if (reads_cache_) return add_cached_values<R>(query, depth);
    Index channel = 0;
    const auto read = [&, values = values_, stride = padded_](Index key, auto& columns) {
      const float* from = values + key * stride + channel;
      UNROLL for (F32& column : columns) column = load(from), from += kLanes;
    };
    for (; channel + kKeys <= padded_; channel += kKeys) add_values<R, kKeyVectors>(query, channel, depth, read);
    for (; channel < padded_; channel += kLanes) add_values<R, 1>(query, channel, depth, read);
  }

  template <int R>
  INLINE void score(Index query) const {
    F32 scores[R][kKeyVectors];
    UNROLL for (int i = 0; i < R * kKeyVectors; ++i) scores[i / kKeyVectors][i % kKeyVectors] = F32{};
    const float* rows = queries_ + query * padded_key_;
    accumulate(rows, padded_key_, key_size_, scores, [keys = keys_](Index channel, auto& columns) {
      UNROLL for (int v = 0; v < kKeyVectors; ++v) columns[v] = load(keys + channel * kKeys + v * kLanes);
    });
    float* to = weights_;
    UNROLL for (int i = 0; i < R * kKeyVectors; ++i) store(to + i * kLanes, scores[i / kKeyVectors][i % kKeyVectors]);
  }

  NO_INLINE void read_relative_bias(const Query& state, float* row) const {
    const Index reach = op_.reach, first = block_.first - state.position;
    const float* by_distance = op_.relative_bias + state.head * (2 * reach + 1) + reach;
    if (first >= -reach && first + kKeys - 1 <= reach) {
      std::memcpy(row, by_distance + first, kKeys * sizeof(float));
    } else {
      for (Index key = 0; key < kKeys; ++key) row[key] = by_distance[greater(lesser(first + key, reach), -reach)];
    }
  }

  // Turns one query's scores into weights, in place.
  INLINE void weigh(Index query, float* row) const {
    Query& state = states_[query];
    F32 scores[kKeyVectors];
    UNROLL for (int v = 0; v < kKeyVectors; ++v) scores[v] = load(row + v * kLanes);
    if constexpr (Capped) {
      UNROLL for (F32& score : scores) score = soft_capped(score, op_.soft_cap * kLog2E);
    }
    if (op_.relative_bias) {
      read_relative_bias(state, row);
      UNROLL for (int v = 0; v < kKeyVectors; ++v) scores[v] = fma(load(row + v * kLanes), splat(kLog2E), scores[v]);
    }
    // ALiBi too counts from the latest key. That shifts all of a query's scores alike, which changes no weight.
    const std::int32_t furthest = state.latest - block_.first, window = state.latest - state.earliest + 1;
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

  // Meanwhile fetches the next block's values.
  template <int R>
  INLINE void add_cached_values(Index query, Index depth) const {
    const HalfHead head(op_.cache, op_.heads.value_head(block_.kv_head), size_);
    const HalfHead next_head(op_.cache, op_.heads.value_head(next_.kv_head), size_);
    for (Index channel = 0; channel < size_; channel += kKeys) {
      add_values<R, kKeyVectors>(query, channel, depth, [&](Index key, auto& columns) {
        next_head.template prefetch_channels<kKeys>(next_.slots[key], channel);
        UNROLL for (int v = 0; v < kKeyVectors; ++v) columns[v] = head.read(block_.slots[key], channel + v * kLanes);
      });
    }
    for (Index key = depth; key < next_.count; ++key) next_head.prefetch(next_.slots[key]);
  }

  template <int R, int V, class Read>
  INLINE void add_values(Index query, Index channel, Index depth, Read read) const {
    const Index stride = padded_;
    float* output = outputs_ + query * stride + channel;
    F32 sums[R][V];
    UNROLL for (int i = 0; i < R * V; ++i) sums[i / V][i % V] = load(output + i / V * stride + i % V * kLanes);
    accumulate(weights_, kKeys, depth, sums, read);
    UNROLL for (int i = 0; i < R * V; ++i) store(output + i / V * stride + i % V * kLanes, sums[i / V][i % V]);
  }

  const Attend& op_;
  const AttentionTask& task_;
  const Index size_, padded_;  // of a value
  const Index key_size_, padded_key_, count_;
  float *const keys_, *const values_, *const weights_, *const queries_, *const outputs_, *const totals_;
  Query* const states_;
  const bool uses_shorts_;
  ShortBlock shorts_;
  KeyBlock block_, next_;
  bool reads_cache_ = false;
};

inline void attend(const Attend& op, const AttentionTask& task, float* scratch) {
  op.soft_cap ? Attention<true>::run(op, task, scratch) : Attention<false>::run(op, task, scratch);
}

}  // namespace lightshard::LEVEL
