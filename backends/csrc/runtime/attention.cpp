// Cuts attention into work for the threads.
#include <algorithm>

#include "runtime/context.h"

namespace lightshard {
namespace {

// Enough queries to repay the unpacking of each block of keys and values.
constexpr Index kQueriesPerTask = 192;

}  // namespace

void run(Context& context, const Attend& op) {
  const Heads& heads = op.heads;
  std::vector<AttentionTask> tasks;
  Index work = 0, most_queries = 0;
  // Head by head, so that sequences with a common prefix find it in the processor's cache.
  for (Index kv_head = 0; kv_head < heads.kv; ++kv_head) {
    const Index first_head = std::max<Index>(kv_head * heads.group - heads.offset, 0);
    const Index count = std::min((kv_head + 1) * heads.group - heads.offset, heads.query) - first_head;
    if (count <= 0) continue;
    const Index rows_per_task = std::max<Index>(kQueriesPerTask / count, 1);
    for (Index sequence = 0; sequence < op.sequences; ++sequence) {
      const Index begin = op.row_starts[sequence], end = op.row_starts[sequence + 1];
      const Index length = op.cache_lengths[sequence], table_row = op.table_rows[sequence];
      require(begin >= 0 && end <= op.qkv.count && end - begin <= length, "a sequence's rows are out of range");
      require(length <= op.table_width && table_row >= 0 && table_row < op.table_height,
              "a sequence is outside the slot table");
      for (Index row = begin; row < end; row += rows_per_task) {
        const Index rows = std::min(rows_per_task, end - row);
        tasks.push_back(
            {op.slot_table + table_row * op.table_width, row, rows, length - (end - row), kv_head, first_head, count});
        work += (rows * count + 8) * length * heads.size / 2;
        most_queries = std::max(most_queries, rows * count);
      }
    }
  }
  const PerThread scratch = context.per_thread(context.kernels.attention_scratch_floats(heads.size, most_queries));
  context.pool.for_each(tasks.size(), work,
                        [&](Index task, int thread) { context.kernels.attend(op, tasks[task], scratch[thread]); });
}

}  // namespace lightshard
