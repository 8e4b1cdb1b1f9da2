// The ops that treat each token, which is one row of the activations, alone.
#include <algorithm>
#include <cmath>

#include "runtime/context.h"

namespace lightshard {
namespace {

bool all_below(const std::int32_t* indices, Index count, Index limit) {
  return std::all_of(indices, indices + count, [limit](std::int32_t index) { return index >= 0 && index < limit; });
}

// Rows are claimed a few at a time, since one is over too quickly.
template <class Body>
void for_each_row(Context& context, const Rows& rows, Index work_per_value, const Body& body) {
  const Index work = rows.count * rows.width * work_per_value;
  const Index items = std::min<Index>(rows.count, 8 * context.pool.size());
  context.pool.for_each(items, work, [&](Index item, int thread) {
    for (Index row = item * rows.count / items; row < (item + 1) * rows.count / items; ++row) body(row, thread);
  });
}

}  // namespace

void run(Context& context, const Embed& op) {
  const Panels& panels = op.panels;
  const Index width = context.panel_width(), panel_bytes = context.panel_bytes(panels.format, panels.inputs);
  for_each_row(context, op.out, width, [&](Index row, int) {
    const Index id = op.ids[row] - op.first_id;
    float* out = op.out[row];
    if (id < 0 || id >= panels.outputs) return std::fill(out, out + panels.width, 0.f);
    alignas(kCacheLine) float block[kBlock * kWidestPanel];
    for (Index first = 0; first < panels.inputs; first += kBlock) {
      context.kernels.widen[static_cast<int>(panels.format)](panels.data + id / width * panel_bytes, first / kBlock, 1,
                                                             block);
      const Index count = std::min<Index>(kBlock, panels.inputs - first);
      for (Index i = 0; i < count; ++i) {
        const Index column = panels.order ? panels.order[first + i] : first + i;
        if (column >= 0) out[column] = block[i * width + id % width];
      }
    }
  });
}

void run(Context& context, const TakeRows& op) {
  require(all_below(op.rows, op.out.count, op.x.count), "a row to take is out of range");
  for_each_row(context, op.out, 1, [&](Index row, int) { std::copy_n(op.x[op.rows[row]], op.out.width, op.out[row]); });
}

void run(Context& context, const AddNorm& op) {
  for_each_row(context, op.out, 6, [&](Index row, int) { context.kernels.add_norm(op, row); });
}

void run(Context& context, const Activate& op) {
  for_each_row(context, op.out, 8, [&](Index row, int) { context.kernels.activate(op, row); });
}

void run(Context& context, const Scale& op) {
  for_each_row(context, op.x, op.soft_cap ? 8 : 1, [&](Index row, int) { context.kernels.scale(op, row); });
}

void run(Context& context, const AddGated& op) {
  for_each_row(context, op.out, 3, [&](Index row, int) {
    const float gate = op.gate_logits.data ? 1 / (1 + std::exp(-*op.gate_logits[row])) : 1;
    context.kernels.add_scaled(op.x[row], gate, op.out.width, op.out[row]);
  });
}

void run(Context& context, const RopeStore& op) {
  require(all_below(op.slots, op.qkv.count, op.cache.slots), "a slot is outside the cache");
  require(op.rotation.width % 2 == 0 && op.rotation.width <= op.heads.size, "a rotation is odd or wider than a head");
  const PerThread scratch = context.per_thread(op.heads.size + op.heads.rotary);
  for_each_row(context, op.qkv, 6,
               [&](Index row, int thread) { context.kernels.rope_store(op, row, scratch[thread]); });
}

void run(Context& context, const Sample& op) {
  const PerThread scratch =
      context.per_thread(op.settings.data ? context.kernels.sampling_scratch_floats(op.logits.width) : 0);
  for_each_row(context, op.logits, 8, [&](Index row, int thread) { context.kernels.sample(op, row, scratch[thread]); });
}

}  // namespace lightshard
