// A mixture of experts: tokens are sorted by expert, and all experts' matmuls run as one job.
#include <algorithm>
#include <numeric>

#include "runtime/context.h"
#include "runtime/routing.h"

namespace lightshard {

void run(Context& context, const MixExperts& op, const Panels* experts) {
  const Routing& routing = op.routing;
  const Index tokens = op.x.count, hidden = op.x.width, count = op.router_logits.width, top_k = routing.top_k;
  require(top_k > 0 && top_k <= count, "top_k is not within the number of experts");
  require(routing.groups > 0 && count % routing.groups == 0, "the experts do not make equal groups");
  std::vector<Route> routes(tokens * top_k);
  const PerThread scratch = context.per_thread(routing_scratch_floats(count));
  context.pool.for_each(tokens, 64 * tokens * count, [&](Index token, int thread) {
    route_token(routing, op.router_logits[token], count, scratch[thread], &routes[token * top_k]);
  });

  std::vector<Index> starts(count + 1);
  for (Route& route : routes) route.place = starts[route.expert + 1]++;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (Route& route : routes) route.place += starts[route.expert];

  const Index places = starts.back(), inner = experts[2].width, inner_stride = op.clamp.limit ? 2 * inner : inner;
  // An expert's output takes the place of its input.
  float* sorted = context.expert_rows.reserve(places * (hidden + inner_stride));
  const Rows activated{sorted + places * hidden, places, inner, inner_stride};
  context.pool.for_each(places, places * hidden, [&](Index i, int) {
    float* row = sorted + routes[i].place * hidden;
    if (!routing.scales_inputs) return void(std::copy_n(op.x[i / top_k], hidden, row));
    std::fill_n(row, hidden, 0.f);
    context.kernels.add_scaled(op.x[i / top_k], routes[i].weight, hidden, row);
  });

  std::vector<Matmul> ups, downs;
  for (Index expert = 0; expert < count; ++expert) {
    const Index first = starts[expert], taken = starts[expert + 1] - first;
    if (taken == 0) continue;
    const Rows outer{sorted + first * hidden, taken, hidden, hidden};
    const Rows middle{activated[first], taken, inner_stride, inner_stride};
    ups.push_back({outer, experts[3 * expert], middle});
    ups.push_back({outer, experts[3 * expert + 1], middle});
    downs.push_back({{activated[first], taken, inner, inner_stride}, experts[3 * expert + 2], outer});
  }
  multiply(context, ups, op.precision);
  if (op.clamp.limit) {
    context.pool.for_each(places, 4 * places * inner, [&](Index place, int) {
      context.kernels.clamped_swiglu(op.clamp, activated[place], activated[place] + inner, inner);
    });
  }
  multiply(context, downs, op.precision);

  context.pool.for_each(tokens, places * hidden, [&](Index token, int) {
    std::fill_n(op.out[token], hidden, 0.f);
    for (Index i = token * top_k; i < (token + 1) * top_k; ++i) {
      const float weight = routing.scales_inputs ? 1 : routes[i].weight;
      context.kernels.add_scaled(sorted + routes[i].place * hidden, weight, hidden, op.out[token]);
    }
  });
}

}  // namespace lightshard
