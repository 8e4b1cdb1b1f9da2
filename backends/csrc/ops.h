// The ops of a recorded program. Each is its code, its number of words, and one of these structs, whose fields are all
// 64 bits wide and in the order in which `tgi_backends.ops.cpu` writes them. `ops/interface.py` says what they compute.
#pragma once

#include "formats.h"

namespace lightshard {

enum class OpCode : Index {
  Pack,
  Embed,
  TakeRows,
  AddNorm,
  Linear,
  MixExperts,
  AddGated,
  RopeStore,
  Attend,
  Sample,
  Collective,
  AddLowRank,
  Activate,
  Scale
};

// A float32 matrix. In activations, each row is one token.
struct Rows {
  float* data;
  Index count, width, stride;

  float* operator[](Index row) const { return data + row * stride; }
};

// The order is repeated in `tgi_backends.ops.cpu`.
enum class Activation : Index { None, Silu, Gelu, GeluTanh, Relu };

// A matmul's epilogue: what becomes of its sums once they have their bias.
enum class Ending : Index {
  Store,       // out = activation(sums)
  GatedPair,   // out = activation(a panel's first vector) * its second
  GatedByOut,  // out *= sums, where an earlier matmul has stored the activated gate
};

// What a matmul does where its fastest kernel would round the inputs, to 8 bits or to bfloat16.
enum class Precision : Index {
  Rounded,  // accepts that
  Refined,  // also multiplies what the rounding left over, as a second row
  Exact,    // widens quantised weights to float32 instead
};

// A packed weight matrix; `formats.h` describes its layout.
struct Panels {
  Byte* data;
  Format format;
  Index outputs, inputs;
  Ending ending;
  Activation activation;
  const float* bias;  // in the panels' order and padded like them, or null
  Index first_output;
  // For each of the `inputs`, the column of x that it multiplies, or -1 for padding. Null if they are in order.
  const std::int32_t* order;
  Index width;  // of x
};

struct Heads {
  Index query, kv, size, group, offset, rotary;

  // A latent cache holds the latent as head 0, which is both key and value, and the rotary key as head 1.
  Index value_head(Index kv_head) const { return rotary ? 0 : kv + kv_head; }
};

struct Cache {
  Byte* data;
  float* scales;  // [2 x KV heads, slots], or null
  CacheFormat format;
  Index slots;
  Index head_stride, slot_stride;  // in values
};

struct Pack {
  Panels panels;
  const Byte* source;  // whole rows, as floats of the panels' format (float32 for Int16) or as its blocks
  Index first_row, rows, row_bytes;
  Index vector;  // of a gated pair: 0 for the gate, 1 for the up projection
};

struct Embed {
  const std::int32_t* ids;
  Index first_id;
  Panels panels;
  Rows out;
};

struct TakeRows {
  Rows x;
  const std::int32_t* rows;
  Rows out;
};

struct AddNorm {
  Rows residual, delta;
  const float *weight, *bias;  // the bias may be null
  double eps;
  Index centred;
  Rows out;
};

struct Scale {
  Rows x;
  double factor, soft_cap, clip;  // 0 for no cap, and for no clip
};

// Followed by `parts` Panels.
struct Linear {
  Rows x, out;
  Precision precision;
  Index parts;
  Index by_head;  // each part multiplies its own columns of x
};

// The order is repeated in `tgi_backends.ops.cpu`.
enum class Scoring : Index { Softmax, Sigmoid, Sparsemixer };

struct Routing {
  Index top_k;
  Scoring scoring;
  const float* correction;  // or null
  Index groups, groups_kept, normalise;
  double scale;
  Index scales_inputs;
  double jitter;
};

struct ClampedSwiglu {
  double alpha, limit;
};

// Followed, for each expert, by its gate, its up (with no outputs if packed with the gate) and its down Panels.
struct MixExperts {
  Rows x, router_logits, out;
  Routing routing;
  // With a limit of 0 the matmuls' epilogue applies SwiGLU. Otherwise they store the gate and the up side by side.
  ClampedSwiglu clamp;
  Precision precision;
};

struct AddGated {
  Rows x, gate_logits, out;  // without `gate_logits`, all of x is added
};

constexpr int kUpdateColumns = 32;
constexpr int kUpdateRows = 4;  // the most tokens that one call of the kernel takes

// One adapter's change to some columns of a matmul. The rank is even, and zeros pad both of its matrices.
struct Update {
  Index adapter, first_output, outputs, rank;
  Index down;  // where [rank, inputs rounded up to kUpdateColumns] begins among the weights
  Index up;    // where [outputs / kUpdateColumns, rank, kUpdateColumns] does
};

struct AddLowRank {
  Rows x, out;
  const std::int32_t* adapters;
  const Update* updates;
  Index update_count;
  const Byte* weights;
  Index halves;  // the weights are float16, not float32
};

struct Activate {
  Rows x, out;
  Activation activation;
};

struct HeadWeights {
  const float* data;  // null for no norm
  Index stride;       // 0 if all heads have the same
};

struct RopeStore {
  Rows qkv, rotation;
  Index interleaved;
  const std::int32_t* slots;
  Cache cache;
  Heads heads;
  HeadWeights query_norm, key_norm;
  double eps;
  Index centred;
};

struct Attend {
  Rows qkv, out;
  Cache cache;
  Heads heads;
  Index sequences;
  const std::int32_t *row_starts, *cache_lengths, *table_rows, *slot_table;
  Index table_height, table_width;
  double scale, soft_cap;  // 0 for no cap
  const float *slopes, *sinks;
  Index window, chunk, temperature_period;  // 0 for none
  double temperature_rate;
  const float* relative_bias;
  Index reach;
  const std::int32_t* visible;  // null for the causal mask
  Index visible_stride;
};

struct Sample {
  Rows logits, settings;  // without settings, every token is picked greedily
  const std::uint32_t* noise_keys;
  std::int32_t* token_ids;
  float* logprobs;
};

// An all-reduce or an all-gather among the ranks of one host.
struct Collective {
  Rows x, out;
  Index sums, first_column;  // add the ranks' x, or else place each one's in `out` from its `first_column` on
  Byte* shared;
  Index shared_bytes, file, rank, ranks;
};

}  // namespace lightshard
