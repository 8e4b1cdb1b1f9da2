// A mixture of experts: tokens are sorted by expert, and all experts' matmuls run as one job.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/context.h"

namespace lightshard {
namespace {

struct Route {
  Index expert;
  float weight;
  Index place;  // among the tokens sorted by expert
};

void route_token(const MixExperts& op, Index token, float* shares, Route* routes) {
  const float* logits = op.router_logits[token];
  const Index experts = op.router_logits.width;
  const float top = *std::max_element(logits, logits + experts);
  float total = 0, chosen = 0;
  for (Index expert = 0; expert < experts; ++expert) total += shares[expert] = std::exp(logits[expert] - top);
  for (Index rank = 0; rank < op.top_k; ++rank) {
    float* best = std::max_element(shares, shares + experts);
    routes[rank] = {best - shares, *best, 0};
    chosen += *best;
    *best = -1;
  }
  for (Index rank = 0; rank < op.top_k; ++rank) routes[rank].weight /= op.normalise ? chosen : total;
}

}  // namespace

void run(Context& context, const MixExperts& op, const Panels* experts) {
  const Index tokens = op.x.count, hidden = op.x.width, count = op.router_logits.width;
  require(op.top_k > 0 && op.top_k <= count, "top_k is not within the number of experts");
  std::vector<Route> routes(tokens * op.top_k);
  const PerThread shares = context.per_thread(count);
  context.pool.for_each(tokens, 64 * tokens * count, [&](Index token, int thread) {
    route_token(op, token, shares[thread], &routes[token * op.top_k]);
  });

  std::vector<Index> starts(count + 1);
  for (Route& route : routes) route.place = starts[route.expert + 1]++;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (Route& route : routes) route.place += starts[route.expert];

  const Index places = starts.back(), inner = experts[0].outputs;
  // An expert's output takes the place of its input.
  float* sorted = context.expert_rows.reserve(places * (hidden + inner));
  float* activated = sorted + places * hidden;
  context.pool.for_each(places, places * hidden, [&](Index i, int) {
    std::copy_n(op.x[i / op.top_k], hidden, sorted + routes[i].place * hidden);
  });

  std::vector<Matmul> ups, downs;
  for (Index expert = 0; expert < count; ++expert) {
    const Index first = starts[expert], taken = starts[expert + 1] - first;
    if (taken == 0) continue;
    const Rows outer{sorted + first * hidden, taken, hidden, hidden};
    const Rows middle{activated + first * inner, taken, inner, inner};
    ups.push_back({outer, experts[3 * expert], middle});
    ups.push_back({outer, experts[3 * expert + 1], middle});
    downs.push_back({middle, experts[3 * expert + 2], outer});
  }
  multiply(context, ups, op.precision);
  multiply(context, downs, op.precision);

  context.pool.for_each(tokens, places * hidden, [&](Index token, int) {
    std::fill_n(op.out[token], hidden, 0.f);
    for (Index i = token * op.top_k; i < (token + 1) * op.top_k; ++i) {
      context.kernels.add_scaled(sorted + routes[i].place * hidden, routes[i].weight, hidden, op.out[token]);
    }
  });
}

}  // namespace lightshard
