#include "runtime/routing.h"

#include <algorithm>
#include <cmath>

namespace lightshard {
namespace {

// Experts are picked by rank. Ranks lie within `kMostRank` of zero, so that these two marks come after any sum of two.
constexpr float kMostRank = 1e30f, kDropped = -3 * kMostRank, kTaken = -INFINITY;

// A NaN comes first, so that it reaches the token's result and its request fails.
float rank_of(float value) { return std::isnan(value) ? kMostRank : std::clamp(value, -kMostRank, kMostRank); }

Index take_best(float* ranks, Index count) {
  float* best = std::max_element(ranks, ranks + count);
  *best = kTaken;
  return best - ranks;
}

void drop_groups(const Routing& routing, Index size, float* ranks, float* merits) {
  for (Index group = 0; group < routing.groups; ++group) {
    float best[2] = {};
    std::partial_sort_copy(ranks + group * size, ranks + (group + 1) * size, best, best + 2,
                           [](float a, float b) { return a > b; });
    merits[group] = routing.correction ? best[0] + best[1] : best[0];
  }
  for (Index kept = 0; kept < routing.groups_kept; ++kept) take_best(merits, routing.groups);
  for (Index group = 0; group < routing.groups; ++group) {
    if (merits[group] != kTaken) std::fill_n(ranks + group * size, size, kDropped);
  }
}

void route_sparsemixer(const Routing& routing, const float* logits, Index experts, float* ranks, Route* routes) {
  const float reach = 2 * routing.jitter;
  std::transform(logits, logits + experts, ranks, rank_of);
  for (Index turn = 0; turn < routing.top_k; ++turn) {
    const Index picked = take_best(ranks, experts);
    const float best = logits[picked];
    float total = std::isfinite(best) ? 1 : NAN;
    for (Index expert = 0; expert < experts; ++expert) {
      const float logit = logits[expert];
      const bool is_far = (best - logit) / std::max(std::abs(logit), best) > reach;
      if (ranks[expert] != kTaken && !is_far) total += std::exp(logit - best);
    }
    routes[turn] = {picked, 1 / total, 0};
  }
}

void score(Scoring scoring, const float* logits, Index experts, float* scores) {
  if (scoring == Scoring::Sigmoid) {
    for (Index expert = 0; expert < experts; ++expert) scores[expert] = 1 / (1 + std::exp(-logits[expert]));
    return;
  }
  const float top = *std::max_element(logits, logits + experts);
  float total = 0;
  for (Index expert = 0; expert < experts; ++expert) total += scores[expert] = std::exp(logits[expert] - top);
  const float inverse = 1 / total;
  for (Index expert = 0; expert < experts; ++expert) scores[expert] *= inverse;
}

}  // namespace

void route_token(const Routing& routing, const float* logits, Index experts, float* scratch, Route* routes) {
  float *ranks = scratch, *scores = ranks + experts, *merits = scores + experts;
  if (routing.scoring == Scoring::Sparsemixer) return route_sparsemixer(routing, logits, experts, ranks, routes);
  score(routing.scoring, logits, experts, scores);
  for (Index expert = 0; expert < experts; ++expert) {
    // Logits rank as their scores do, but do not tie where a sigmoid saturates.
    ranks[expert] = rank_of(routing.correction ? scores[expert] + routing.correction[expert] : logits[expert]);
  }
  if (routing.groups_kept < routing.groups) drop_groups(routing, experts / routing.groups, ranks, merits);
  float total = 0;
  for (Index turn = 0; turn < routing.top_k; ++turn) {
    const Index picked = take_best(ranks, experts);
    routes[turn] = {picked, scores[picked], 0};
    total += scores[picked];
  }
  const float factor = routing.normalise ? routing.scale / (total + 1e-20f) : routing.scale;
  for (Index turn = 0; turn < routing.top_k; ++turn) routes[turn].weight *= factor;
}

}  // namespace lightshard
