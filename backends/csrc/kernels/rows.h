// Kernels that work on one row at a time.
#pragma once

#include "kernels/cache.h"

namespace lightshard::LEVEL {

inline void add_scaled(const float* x, float factor, Index count, float* out) {
  for (Index i = 0; i < count; i += kLanes) {
    store_some(out + i, count - i, fma(load_some(x + i, count - i), splat(factor), load_some(out + i, count - i)));
  }
}

inline void normalise(const float* x, const float* weight, double eps, Index count, float* out) {
  F32 squares{};
  for (Index i = 0; i < count; i += kLanes) {
    const F32 value = load_some(x + i, count - i);
    squares = fma(value, value, squares);
  }
  const float factor = 1 / __builtin_sqrtf(sum_lanes(squares) / count + static_cast<float>(eps));
  for (Index i = 0; i < count; i += kLanes) {
    store_some(out + i, count - i, load_some(x + i, count - i) * factor * load_some(weight + i, count - i));
  }
}

inline void add_norm(const AddNorm& op, Index row) {
  if (op.delta.data) add_scaled(op.delta[row], 1, op.out.width, op.residual[row]);
  normalise(op.residual[row], op.weight, op.eps, op.out.width, op.out[row]);
}

// Gives the head after its norm and rotation: in `out`, unless it has neither.
inline const float* turn_head(const RopeStore& op, Index row, const float* head, const float* norm, float* out) {
  if (norm) {
    normalise(head, norm, op.eps, op.heads.size, out);
    head = out;
  }
  if (!op.rotation.data) return head;
  const Index half = op.heads.size / 2;
  const float* rotation = op.rotation[row];
  for (Index i = 0; i < half; i += kLanes) {
    const Index left = half - i;
    const F32 cos = load_some(rotation + i, left), sin = load_some(rotation + half + i, left);
    const F32 first = load_some(head + i, left), second = load_some(head + half + i, left);
    store_some(out + i, left, first * cos - second * sin);
    store_some(out + half + i, left, second * cos + first * sin);
  }
  return out;
}

inline void rope_store(const RopeStore& op, Index row, float* scratch) {
  const Heads& heads = op.heads;
  float* head = op.qkv[row];
  for (Index i = 0; i < heads.query; ++i, head += heads.size) turn_head(op, row, head, op.query_norm, head);
  for (Index i = 0; i < 2 * heads.kv; ++i, head += heads.size) {
    const float* entry = i < heads.kv ? turn_head(op, row, head, op.key_norm, scratch) : head;
    with_head(op.cache, i, heads.size, [&](auto cached) { cached.write(op.slots[row], entry); });
  }
}

}  // namespace lightshard::LEVEL
