// Kernels that work on one token at a time: norms, RoPE and the write to the KV cache.
#pragma once

#include "kernels/cache.h"

namespace lightshard::LEVEL {

inline void add_scaled(const float* x, float factor, Index count, float* out) {
  for (Index i = 0; i < count; i += kLanes) {
    store_some(out + i, count - i, fma(load_some(x + i, count - i), splat(factor), load_some(out + i, count - i)));
  }
}

// RMSNorm, or if `Centred` LayerNorm. `out` may be `x`.
template <bool Centred = false, bool Biased = false>
void normalise(const float* x, const float* weight, const float* bias, double eps, Index count, float* out) {
  float mean = 0;
  if constexpr (Centred) {
    F32 sums{};
    for (Index i = 0; i < count; i += kLanes) sums += load_some(x + i, count - i);
    mean = sum_lanes(sums) / count;
  }
  F32 squares{};
  for (Index i = 0; i < count; i += kLanes) {
    const F32 value = load_some(x + i, count - i, mean) - mean;  // zero past the end
    squares = fma(value, value, squares);
  }
  const float factor = 1 / __builtin_sqrtf(sum_lanes(squares) / count + static_cast<float>(eps));
  for (Index i = 0; i < count; i += kLanes) {
    F32 value = (load_some(x + i, count - i) - mean) * factor * load_some(weight + i, count - i);
    if constexpr (Biased) value += load_some(bias + i, count - i);
    store_some(out + i, count - i, value);
  }
}

inline void add_norm(const AddNorm& op, Index token) {
  if (op.delta.data) add_scaled(op.delta[token], 1, op.out.width, op.residual[token]);
  const auto norm = op.centred ? (op.bias ? normalise<true, true> : normalise<true, false>)
                               : (op.bias ? normalise<false, true> : normalise<false, false>);
  norm(op.residual[token], op.weight, op.bias, op.eps, op.out.width, op.out[token]);
}

// Gives the head after its norm and rotation: in `out`, unless it has neither.
inline const float* rotate_head(const RopeStore& op, Index token, const float* head, const float* norm, float* out) {
  if (norm) {
    normalise(head, norm, nullptr, op.eps, op.heads.size, out);
    head = out;
  }
  if (!op.rotation.data) return head;
  const Index half = op.heads.size / 2;
  const float* rotation = op.rotation[token];
  for (Index i = 0; i < half; i += kLanes) {
    const Index left = half - i;
    const F32 cos = load_some(rotation + i, left), sin = load_some(rotation + half + i, left);
    const F32 first = load_some(head + i, left), second = load_some(head + half + i, left);
    store_some(out + i, left, first * cos - second * sin);
    store_some(out + half + i, left, second * cos + first * sin);
  }
  return out;
}

inline void rope_store(const RopeStore& op, Index token, float* scratch) {
  const Heads& heads = op.heads;
  float* head = op.qkv[token];
  for (Index i = 0; i < heads.query; ++i, head += heads.size) rotate_head(op, token, head, op.query_norm, head);
  for (Index i = 0; i < 2 * heads.kv; ++i, head += heads.size) {
    const float* vector = i < heads.kv ? rotate_head(op, token, head, op.key_norm, scratch) : head;
    with_head(op.cache, i, heads.size, [&](auto cached) { cached.write(op.slots[token], vector); });
  }
}

}  // namespace lightshard::LEVEL
