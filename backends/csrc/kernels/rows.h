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
template <bool Centred, bool Biased>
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

// Pairs are `half` channels apart. `out` may be `x`.
inline void rotate_halves(const float* x, const float* rotation, Index half, float* out) {
  for (Index i = 0; i < half; i += kLanes) {
    const Index left = half - i;
    const F32 cos = load_some(rotation + i, left), sin = load_some(rotation + half + i, left);
    const F32 first = load_some(x + i, left), second = load_some(x + half + i, left);
    store_some(out + i, left, first * cos - second * sin);
    store_some(out + half + i, left, second * cos + first * sin);
  }
}

inline void rotate_neighbours(const float* x, const float* rotation, Index pairs, float* out) {
  for (Index i = 0; i < pairs; ++i) {
    const float cos = rotation[i], sin = rotation[pairs + i], first = x[2 * i], second = x[2 * i + 1];
    out[2 * i] = first * cos - second * sin;
    out[2 * i + 1] = second * cos + first * sin;
  }
}

// Gives the `nth` query or key head after its norm and rotation: in `out`, unless it has neither.
inline const float* rotate_head(const RopeStore& op, Index token, const float* head, const HeadWeights& norm, Index nth,
                                float* out) {
  const Index size = op.heads.size, rotated = op.rotation.width;
  if (norm.data) {
    const auto kernel = op.centred ? normalise<true, false> : normalise<false, false>;
    kernel(head, norm.data + nth * norm.stride, nullptr, op.eps, size, out);
    head = out;
  }
  if (!op.rotation.data) return head;
  if (op.interleaved) {
    rotate_neighbours(head, op.rotation[token], rotated / 2, out);
  } else {
    rotate_halves(head, op.rotation[token], rotated / 2, out);
  }
  if (rotated < size && head != out) std::memcpy(out + rotated, head + rotated, (size - rotated) * sizeof(float));
  return out;
}

inline void store_latent(const RopeStore& op, Index token, float* scratch) {
  const Heads& heads = op.heads;
  const auto rotate = op.interleaved ? rotate_neighbours : rotate_halves;
  float *latent = op.qkv[token] + heads.query * heads.size, *key = latent + heads.size;
  for (Index i = 0; i <= heads.query; ++i) {
    float* part = key + i * heads.rotary;
    rotate(part, op.rotation[token], heads.rotary / 2, i ? part : scratch);
  }
  with_head(op.cache, 0, heads.size, [&](auto cached) { cached.write(op.slots[token], latent); });
  with_head(op.cache, 1, heads.rotary, [&](auto cached) { cached.write(op.slots[token], scratch); });
}

inline void rope_store(const RopeStore& op, Index token, float* scratch) {
  const Heads& heads = op.heads;
  if (heads.rotary) return store_latent(op, token, scratch);
  float* head = op.qkv[token];
  for (Index i = 0; i < heads.query; ++i, head += heads.size) rotate_head(op, token, head, op.query_norm, i, head);
  for (Index i = 0; i < 2 * heads.kv; ++i, head += heads.size) {
    const float* vector = i < heads.kv ? rotate_head(op, token, head, op.key_norm, i, scratch) : head;
    const auto write = [&](auto cached) { cached.write(op.slots[token], vector); };
    if (op.cache.format == CacheFormat::Int16) write(CachedHead<CacheFormat::Int16>(op.cache, i, heads.size));
    with_head(op.cache, i, heads.size, write);
  }
}

}  // namespace lightshard::LEVEL
