// What each instruction set provides: single-threaded kernels, which the runtime spreads over its threads.
#pragma once

#include "ops.h"

namespace lightshard {

constexpr int kMostTileRows = 32;
constexpr int kWidestPanel = 32;
// A core reads memory faster from several places at once than from one.
constexpr int kMostTilePanels = 3;

// A few rows of activations against one panel, or against several that are read side by side.
struct Tile {
  const Byte* panel;
  Index panels, panel_stride;
  const Byte* x;  // as `prepare` left it
  Index blocks, rows;
  // While it runs, the tile prefetches `1 / sharers` of a panel's length from here on, and likewise for the others.
  const Byte* ahead;
  int sharers;
};

// A row's sums never depend on the other rows of its tile, or on their number.
struct MatmulKernel {
  int tile_rows;
  int rows_beside_several_panels;  // the most that such a tile can have
  int prepared_block_bytes;
  void (*prepare)(const Rows& x, Byte* prepared);   // to [blocks, rows, prepared_block_bytes]
  void (*multiply)(const Tile& tile, float* sums);  // to [panels, rows, panel width]
  // What `prepare` would round off a row. Null if it rounds nothing.
  void (*remainder)(const float* x, Index count, float* out);
};

// Consecutive rows of one sequence.
struct Span {
  const std::int32_t* slots;  // by cache entry
  Index first_row, rows, first_entry;
};

// Spans whose first `shared_entries` are the same slots, for the query heads that read one KV head.
struct AttentionTask {
  const Span* spans;
  Index span_count, shared_entries;
  Index kv_head, first_head, heads;
  const AttentionTask* next;  // what the same thread will probably do next
};

struct Kernels {
  int lanes;
  MatmulKernel matmuls[static_cast<int>(Format::Count)];
  // Give blocks of a panel as an F32 panel holds them.
  void (*widen[static_cast<int>(Format::Count)])(const Byte* panel, Index first_block, Index blocks, float* out);
  void (*finish)(const float* sums, Ending ending, const float* bias, const Rows& out);

  void (*add_norm)(const AddNorm& op, Index row);
  void (*add_scaled)(const float* x, float factor, Index count, float* out);
  void (*add_low_rank)(const AddLowRank& op, const Update& update, const Index* rows, Index count, float* scratch);
  void (*silu_multiply)(const float* gate, const float* up, Index count, float* out);
  void (*rope_store)(const RopeStore& op, Index row, float* scratch);
  Index (*attention_scratch_floats)(Index head_size, Index queries);
  void (*attend)(const Attend& op, const AttentionTask& task, float* scratch);
  Index (*choice_scratch_floats)(Index vocabulary);
  void (*sample)(const Sample& op, Index row, float* scratch);

  // For measuring the machine. The last three give the number of operations that they did; the last two may be null.
  float (*read_through)(const Byte* data, Index bytes);
  double (*spin_float32)(Index rounds);
  double (*spin_bfloat16)(Index rounds);
  double (*spin_int8)(Index rounds);
};

}  // namespace lightshard
