// LoRA: tokens are sorted by adapter, so that a few at a time share each read of its weights.
#include <algorithm>
#include <numeric>

#include "runtime/context.h"

namespace lightshard {

void run(Context& context, const AddLowRank& op) {
  struct Item {
    const Update* update;
    const Index* tokens;
    Index count;
  };
  std::vector<Index> tokens(op.x.count);
  std::iota(tokens.begin(), tokens.end(), 0);
  std::stable_sort(tokens.begin(), tokens.end(), [&](Index a, Index b) { return op.adapters[a] < op.adapters[b]; });

  std::vector<Item> items;
  Index work = 0, rank = 0;
  for (const Index *first = tokens.data(), *end = first + tokens.size(); first < end;) {
    const Index adapter = op.adapters[*first];
    const Index* last = std::find_if(first, end, [&](Index token) { return op.adapters[token] != adapter; });
    for (const Update* update = op.updates; update < op.updates + op.update_count; ++update) {
      if (update->adapter != adapter) continue;
      require(update->first_output + update->outputs <= op.out.width, "an adapter is wider than its matmul");
      for (Index done = 0; done < last - first; done += kUpdateRows) {
        items.push_back({update, first + done, std::min<Index>(kUpdateRows, last - first - done)});
        work += update->rank * (op.x.width + update->outputs);
      }
      rank = std::max(rank, update->rank);
    }
    first = last;
  }
  const PerThread thin = context.per_thread(rank * kUpdateRows);
  context.pool.for_each(items.size(), work, [&](Index item, int thread) {
    context.kernels.add_low_rank(op, *items[item].update, items[item].tokens, items[item].count, thin[thread]);
  });
}

}  // namespace lightshard
