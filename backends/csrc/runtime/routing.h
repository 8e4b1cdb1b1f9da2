// Which experts a token goes to. `Routing` in `ops/interface.py` gives the rules.
#pragma once

#include "ops.h"

namespace lightshard {

struct Route {
  Index expert;
  float weight;
  Index place;  // among the tokens sorted by expert; left to the caller
};

constexpr Index routing_scratch_floats(Index experts) { return 3 * experts; }

// Writes `top_k` routes. Whatever the logits are, their experts exist and differ.
void route_token(const Routing& routing, const float* logits, Index experts, float* scratch, Route* routes);

}  // namespace lightshard
