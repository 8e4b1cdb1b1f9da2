// Top-k, top-p, min-p, typical-p and the random draw, with the results of `reference_sampling.py`. Each filter's
// threshold is found by bisection, not by sorting.
#pragma once

#include "kernels.h"
#include "simd/simd.h"

namespace lightshard::LEVEL {

class Sampler {
 public:
  static Index scratch_floats(Index vocabulary) { return 4 * round_up(vocabulary, kLanes); }

  static void run(const Sample& op, Index row, float* scratch) {
    Sampler sampler(op.logits[row], op.logits.width, scratch);
    const float* settings = op.settings.data ? op.settings[row] : nullptr;
    const Pick pick = settings && settings[0] > 0 ? sampler.sample(settings, op.noise_keys + 2 * row) : sampler.best();
    op.token_ids[row] = pick.id;
    op.logprobs[row] = pick.logprob;
  }

 private:
  static constexpr int kWholePasses = 7;

  struct Pick {
    std::int32_t id = 0;
    float logprob = __builtin_nanf("");
  };

  Sampler(float* scores, Index count, float* scratch)
      : scores_(scores),
        count_(count),
        padded_(round_up(count, kLanes)),
        weights_(scratch),
        costs_(weights_ + padded_),
        near_weights_(costs_ + padded_),
        near_costs_(near_weights_ + padded_) {}

  INLINE F32 scores_at(Index i) const { return load_some(scores_ + i, count_ - i, -kInfinity); }

  float highest() const {
    F32 top = splat(-kInfinity);
    for (Index i = 0; i < count_; i += kLanes) top = max(top, scores_at(i));
    return max_lane(top);
  }

  Pick best() const {
    const float top = highest();
    F32 total{};
    Index first = -1;
    for (Index i = 0; i < count_; i += kLanes) {
      const F32 scores = scores_at(i);
      total += exp(scores - top);
      if (first < 0 && any_at_least(scores, splat(top))) first = i;
    }
    const float sum = sum_lanes(total);
    if (!(sum >= 1) || first < 0) return {};
    while (scores_[first] < top) ++first;
    return {static_cast<std::int32_t>(first), -__builtin_logf(sum)};
  }

  Pick sample(const float* settings, const std::uint32_t* keys) {
    const float top_k = settings[1], top_p = settings[2], typical_p = settings[3], min_p = settings[4];
    scale(settings[0]);
    if (!(total_ >= 1)) return {};
    if (top_k > 0 && top_k < count_) keep_up_to(threshold<false>(top_k));
    if (top_p < 1) keep_up_to(threshold<true>(top_p * total_));
    if (min_p > 0) keep_up_to(-__builtin_logf(min_p < 1 ? min_p : 1));
    if (typical_p < 1) {
      cost_distance_from_entropy();
      keep_up_to(threshold<true>(typical_p * total_));
    }
    const std::int32_t id = draw(keys[0], keys[1]);
    return {id, scores_[id] - __builtin_logf(total_)};
  }

  // Each token gets a weight, its unnormalised probability, and a cost by which filters rank it.
  void scale(float temperature) {
    const float top = highest();
    F32 total{};
    for (Index i = 0; i < count_; i += kLanes) {
      const F32 scores = (scores_at(i) - top) / temperature, weights = exp(scores);
      store_some(scores_ + i, count_ - i, scores);
      store(costs_ + i, abs(scores));
      store(weights_ + i, weights);
      total += weights;
    }
    total_ = sum_lanes(total);
  }

  void cost_distance_from_entropy() {
    F32 weighted{};
    for (Index i = 0; i < count_; i += kLanes) {
      const F32 weights = load(weights_ + i);
      weighted += weights > 0 ? weights * scores_at(i) : F32{};
    }
    const float mean = sum_lanes(weighted) / total_;
    for (Index i = 0; i < count_; i += kLanes) store(costs_ + i, abs(scores_at(i) - mean));
  }

  void keep_up_to(float cost) {
    F32 total{};
    for (Index i = 0; i < count_; i += kLanes) {
      const F32 costs = load(costs_ + i), weights = costs <= cost ? load(weights_ + i) : F32{};
      store_some(scores_ + i, count_ - i, costs <= cost ? scores_at(i) : splat(-kInfinity));
      store(weights_ + i, weights);
      total += weights;
    }
    total_ = sum_lanes(total);
  }

  // The total weight, or else the number, of the tokens that cost no more than `bound`.
  template <bool Weighted>
  static float amount_up_to(float bound, const float* costs, const float* weights, Index count) {
    F32 total{};
    for (Index i = 0; i < count; i += kLanes) {
      total += load(costs + i) <= bound ? (Weighted ? load(weights + i) : splat(1)) : F32{};
    }
    return sum_lanes(total);
  }

  // The lowest cost at which the amount is above zero and reaches `target`.
  template <bool Weighted>
  float threshold(float target) const {
    const auto reaches = [target](float amount) { return amount >= target && amount > 0; };
    // A few passes over the vocabulary find a narrow band of costs, and only the tokens within it are searched further.
    float floor = -1, ceiling = kInfinity, below = 0;
    for (int pass = 0; pass < kWholePasses; ++pass) {
      const float middle = ceiling < kInfinity ? ((floor < 0 ? 0 : floor) + ceiling) / 2 : floor < 0 ? 7 : 2 * floor;
      const float amount = amount_up_to<Weighted>(middle, costs_, weights_, padded_);
      if (reaches(amount)) {
        ceiling = middle;
      } else {
        floor = middle, below = amount;
      }
    }
    const Index near = gather_band(floor, ceiling);
    // Floats from zero up are ordered as their bits are.
    std::uint32_t low = 0, high = load<std::uint32_t>(&ceiling);
    while (low < high) {
      const std::uint32_t middle = low + (high - low) / 2;
      if (reaches(below + amount_up_to<Weighted>(load<float>(&middle), near_costs_, near_weights_, near))) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return load<float>(&high);
  }

  Index gather_band(float floor, float ceiling) const {
    Index near = 0;
    for (Index i = 0; i < padded_; i += kLanes) {
      const F32 costs = load(costs_ + i), banded = costs > floor ? costs : splat(kInfinity);
      if (!any_at_least(splat(ceiling), banded)) continue;
      for (int lane = 0; lane < kLanes; ++lane) {
        near_costs_[near] = banded[lane];
        near_weights_[near] = weights_[i + lane];
        near += banded[lane] <= ceiling;
      }
    }
    for (; near % kLanes; ++near) near_costs_[near] = kInfinity, near_weights_[near] = 0;
    return near;
  }

  static INLINE U32 scramble(U32 bits) {
    bits = (bits ^ bits >> 16) * 0x21F0AAAD;
    bits = (bits ^ bits >> 15) * 0x735A2D97;
    return bits ^ bits >> 15;
  }

  // The token with the highest weight / exponential noise. That noise is at least the uniform number that it is made
  // from, which rules out nearly every token without a logarithm.
  std::int32_t draw(std::uint32_t first_key, std::uint32_t second_key) const {
    std::int32_t chosen = 0;
    float best_rank = -kInfinity, to_beat = 1e-25f;
    for (Index i = 0; i < count_; i += kLanes) {
      const F32 weights = load(weights_ + i);
      if (!any_at_least(weights, splat(1e-35f))) continue;
      const U32 bits =
          scramble(scramble((U32(lane_numbers()) + static_cast<std::uint32_t>(i)) ^ first_key) + second_key);
      const F32 uniform = min((to_float(I32(bits >> 1)) + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
      if (!any_at_least(weights, uniform * to_beat)) continue;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (weights[lane] < uniform[lane] * to_beat) continue;
        const float noise = -__builtin_log1pf(-uniform[lane]), rank = scores_[i + lane] - __builtin_logf(noise);
        if (rank > best_rank) chosen = i + lane, best_rank = rank, to_beat = 0.999f * weights[lane] / noise;
      }
    }
    return chosen;
  }

  float* const scores_;
  const Index count_, padded_;
  float *const weights_, *const costs_, *const near_weights_, *const near_costs_;
  float total_ = 0;
};

}  // namespace lightshard::LEVEL
