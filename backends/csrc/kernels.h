// What each instruction set provides: single-threaded kernels, which the runtime spreads over its threads.
#pragma once

#include "ops.h"

namespace lightshard {

constexpr int kMostTileRows = 32;
constexpr int kWidestPanel = 32;
// A core reads memory faster from several places at once than from one.
constexpr int kMostTilePanels = 3;

// A few tokens' activations times one panel of weights (see `formats.h`), or several that are read side by side.
struct Tile {
  const Byte* panel;
  Index panels, panel_stride;
  const Byte* x;  // as `prepare` left it
  Index blocks, rows;
  // Where to prefetch from meanwhile. `sharers` tiles divide a panel's length between them.
  const Byte* ahead;
  int sharers;
};

// A token's sums never depend on the other tokens of its tile, or on their number.
struct MatmulKernel {
  int tile_rows;
  int rows_beside_several_panels;  // the most rows that a tile of several panels can have
  int prepared_block_bytes;
  void (*prepare)(const Rows& x, Byte* prepared);   // to [blocks, rows, prepared_block_bytes]
  void (*multiply)(const Tile& tile, float* sums);  // to [panels, rows, panel width]
  // The rounding error that `prepare` would make in a row. Null if it rounds nothing.
  void (*remainder)(const float* x, Index count, float* out);
};

// Consecutive tokens of one sequence. A position is a token's place among the sequence's cached tokens.
struct Span {
  const std::int32_t* slots;  // by position
  Index first_token, tokens;  // among the step's
  Index first_position;
  Index begin, end;  // the positions that its tokens may see
};

// Spans whose first `shared_length` positions have the same slots, for the query heads that read one KV head.
struct AttentionTask {
  const Span* spans;
  Index span_count, shared_length;
  Index kv_head, first_head, heads;
  const AttentionTask* next;  // what the same thread will probably do next
};

struct Kernels {
  int lanes;
  MatmulKernel matmuls[static_cast<int>(Format::Count)];
  // Convert blocks of a panel to float32, laid out as in an F32 panel.
  void (*widen[static_cast<int>(Format::Count)])(const Byte* panel, Index first_block, Index blocks, float* out);
  // The epilogue: applies the bias, the activation and any gate to one panel's sums. `bias` is that panel's own.
  void (*finish)(const float* sums, const Panels& panels, const float* bias, const Rows& out);
  float (*round_to_shorts)(const float* x, Index count, Byte* out);  // gives their scale

  void (*add_norm)(const AddNorm& op, Index token);
  void (*add_scaled)(const float* x, float factor, Index count, float* out);
  void (*add_low_rank)(const AddLowRank& op, const Update& update, const Index* rows, Index count, float* scratch);
  void (*activate)(const Activate& op, Index token);
  void (*clamped_swiglu)(const ClampedSwiglu& clamp, float* gate, const float* up, Index count);  // into `gate`
  void (*scale)(const Scale& op, Index token);
  void (*rope_store)(const RopeStore& op, Index token, float* scratch);
  Index (*attention_scratch_floats)(Index head_size, Index queries);
  void (*attend)(const Attend& op, const AttentionTask& task, float* scratch);
  Index (*sampling_scratch_floats)(Index vocabulary);
  void (*sample)(const Sample& op, Index token, float* scratch);

  // For measuring the machine. Each spin gives the number of operations that it did. The last three may be null.
  float (*read_through)(const Byte* data, Index bytes);
  double (*spin_float32)(Index rounds);
  double (*spin_int16)(Index rounds);
  double (*spin_bfloat16)(Index rounds);
  double (*spin_int8)(Index rounds);
};

}  // namespace lightshard
