// Cuts attention into work for the threads.
#include <algorithm>

#include "runtime/context.h"

namespace lightshard {
namespace {

// Enough queries to repay the unpacking of each block of keys and values.
constexpr Index kQueriesPerTask = 192;
constexpr Index kLeastSharedLength = 64;
constexpr Index kTasksPerThread = 4;

void narrow_to_visible(const Attend& op, Index length, Span& span) {
  span.begin = length, span.end = 0;
  for (Index token = span.first_token; token < span.first_token + span.tokens; ++token) {
    const std::int32_t* range = op.visible + token * op.visible_stride;
    require(range[0] >= 0 && range[0] <= range[1] && range[1] <= length, "a token sees past its sequence");
    span.begin = std::min<Index>(span.begin, range[0]), span.end = std::max<Index>(span.end, range[1]);
  }
  // If it sees nothing it must read nothing, since a weight of zero would not hide a NaN.
  const Index earliest = op.window ? span.first_position - op.window + 1 : 0;
  if (std::max(span.begin, earliest) >= span.end) span.begin = span.end = 0;
}

std::vector<Span> cut_into_spans(const Attend& op, Index most_tokens) {
  std::vector<Span> spans;
  for (Index sequence = 0; sequence < op.sequences; ++sequence) {
    const Index begin = op.row_starts[sequence], end = op.row_starts[sequence + 1];
    const Index length = op.cache_lengths[sequence], table_row = op.table_rows[sequence];
    require(begin >= 0 && end <= op.qkv.count && end - begin <= length, "a sequence's tokens are out of range");
    require(length <= op.table_width && table_row >= 0 && table_row < op.table_height,
            "a sequence is outside the slot table");
    for (Index token = begin; token < end; token += most_tokens) {
      const Index tokens = std::min(most_tokens, end - token), position = length - (end - token);
      Span span{op.slot_table + table_row * op.table_width, token, tokens, position, 0, position + tokens};
      if (op.visible) narrow_to_visible(op, length, span);
      spans.push_back(span);
    }
  }
  return spans;
}

Index count_shared(const Span& a, const Span& b, Index most) {
  return std::mismatch(a.slots, a.slots + std::min(most, b.first_position), b.slots).first - a.slots;
}

// Puts sequences with a common prefix, such as a system prompt, into one task, which reads it once for all of them.
std::vector<AttentionTask> group_spans(std::vector<Span>& spans, Index most_spans, Index most_tokens) {
  if (most_spans > 1) {
    std::stable_sort(spans.begin(), spans.end(), [](const Span& a, const Span& b) { return *a.slots < *b.slots; });
  }
  std::vector<AttentionTask> groups;
  Index tokens = 0;
  for (const Span& span : spans) {
    if (!groups.empty() && groups.back().span_count < most_spans && tokens + span.tokens <= most_tokens) {
      AttentionTask& group = groups.back();
      const Index shared = count_shared(*group.spans, span, group.shared_length);
      if (shared >= kLeastSharedLength && shared * group.span_count >= group.shared_length * (group.span_count - 1)) {
        ++group.span_count, group.shared_length = shared, tokens += span.tokens;
        continue;
      }
    }
    groups.push_back({&span, 1, span.first_position});
    tokens = span.tokens;
  }
  return groups;
}

}  // namespace

void run(Context& context, const Attend& op) {
  const Heads& heads = op.heads;
  // All heads share a latent, so a few tokens would leave threads idle unless their heads were divided.
  const Index pieces = heads.rotary ? divide_up(context.pool.size(), std::max<Index>(op.qkv.count, 1)) : 1;
  const Index most_heads = divide_up(std::min(heads.group, heads.query), pieces);
  const Index most_tokens = divide_up(kQueriesPerTask, most_heads);
  std::vector<Span> spans = cut_into_spans(op, most_tokens);
  const bool sees_prefix = !op.window && !op.chunk && !op.visible;
  const Index most_spans = sees_prefix ? spans.size() * heads.kv / (kTasksPerThread * context.pool.size()) : 1;
  const std::vector<AttentionTask> groups = group_spans(spans, most_spans, most_tokens);

  std::vector<AttentionTask> tasks;
  for (Index kv_head = 0; kv_head < heads.kv; ++kv_head) {
    for (AttentionTask task : groups) {
      task.kv_head = kv_head;
      task.first_head = std::max<Index>(kv_head * heads.group - heads.offset, 0);
      const Index end = std::min((kv_head + 1) * heads.group - heads.offset, heads.query);
      for (; task.first_head < end; task.first_head += most_heads) {
        task.heads = std::min(most_heads, end - task.first_head);
        tasks.push_back(task);
      }
    }
  }
  for (std::size_t i = 0; i < tasks.size(); ++i) tasks[i].next = &tasks[std::min(i + 1, tasks.size() - 1)];

  Index work = 0;
  for (const Span& span : spans) {
    work += (span.tokens * heads.query + 16 * heads.kv) * (span.end - span.begin) * heads.size / 2;
  }
  const PerThread scratch =
      context.per_thread(context.kernels.attention_scratch_floats(heads.size + heads.rotary, most_tokens * most_heads));
  context.pool.for_each(tasks.size(), work,
                        [&](Index task, int thread) { context.kernels.attend(op, tasks[task], scratch[thread]); });
}

}  // namespace lightshard
