// The MLP's activations and the soft cap. Each is within about 1e-6 of the true function, and keeps a NaN.
#pragma once

#include "kernels.h"
#include "simd/simd.h"

namespace lightshard::LEVEL {

// x * sigmoid(gate).
INLINE F32 times_sigmoid(F32 x, F32 gate) { return x / (1 + exp2(min(splat(100), gate * -kLog2E))); }

INLINE F32 tanh(F32 x) {
  const F32 decay = exp2(abs(x) * (-2 * kLog2E)), magnitude = (1 - decay) / (1 + decay);
  // Near zero `1 - decay` loses its digits, so the Taylor series takes over.
  const F32 series = x * polynomial(x * x, {-17.f / 315, 2.f / 15, -1.f / 3, 1});
  return abs(x) < 0.25f ? series : x < 0 ? -magnitude : magnitude;
}

INLINE F32 soft_capped(F32 x, float cap) { return cap * tanh(x * (1 / cap)); }

// The standard normal distribution function, by formula 7.1.26 of Abramowitz and Stegun for erfc.
INLINE F32 normal_cdf(F32 x) {
  const F32 t = 1 / fma(abs(x), splat(0.3275911f * 0.70710678f), splat(1));
  const F32 series = polynomial(t, {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f});
  const F32 tail = 0.5f * t * series * exp2(x * x * (-0.5f * kLog2E));
  return x < 0 ? tail : 1 - tail;
}

inline void clamped_swiglu(const ClampedSwiglu& clamp, float* gate, const float* up, Index count) {
  const F32 alpha = splat(clamp.alpha), limit = splat(clamp.limit);
  for (Index i = 0; i < count; i += kLanes) {
    F32 left = load_some(gate + i, count - i), right = load_some(up + i, count - i);
    left = left > limit ? limit : left;
    right = right > limit ? limit : right < -limit ? -limit : right;
    store_some(gate + i, count - i, times_sigmoid(left, alpha * left) * (right + 1));
  }
}

template <Activation A>
struct Activator {
  INLINE F32 operator()(F32 x) const {
    if constexpr (A == Activation::Silu) return times_sigmoid(x, x);
    if constexpr (A == Activation::Gelu) return x * normal_cdf(x);
    // (1 + tanh(u)) / 2 is sigmoid(2u), and the first term is 2 * sqrt(2 / pi).
    if constexpr (A == Activation::GeluTanh) return times_sigmoid(x, 1.59576912f * x * (1 + 0.044715f * x * x));
    if constexpr (A == Activation::Relu) return x < 0 ? F32{} : x;
    return x;
  }
};

// Calls `use` with the `Activator`, so that its loops are compiled once for each activation.
template <class Use>
INLINE void with_activation(Activation activation, Use use) {
  switch (activation) {
    case Activation::None:
      return use(Activator<Activation::None>());
    case Activation::Silu:
      return use(Activator<Activation::Silu>());
    case Activation::Gelu:
      return use(Activator<Activation::Gelu>());
    case Activation::GeluTanh:
      return use(Activator<Activation::GeluTanh>());
    case Activation::Relu:
      return use(Activator<Activation::Relu>());
  }
}

inline void activate(const Activate& op, Index token) {
  const Index width = op.out.width;
  const bool is_gated = op.x.width > width;
  const float* x = op.x[token];
  float* out = op.out[token];
  with_activation(op.activation, [&](auto activation) {
    for (Index i = 0; i < width; i += kLanes) {
      const F32 activated = activation(load_some(x + i, width - i));
      store_some(out + i, width - i, is_gated ? activated * load_some(x + width + i, width - i) : activated);
    }
  });
}

template <bool Capped, bool Clipped>
void scale_values(float* x, Index count, float factor, float cap, float clip) {
  for (Index i = 0; i < count; i += kLanes) {
    F32 value = load_some(x + i, count - i) * factor;
    if constexpr (Capped) value = soft_capped(value, cap);
    store_some(x + i, count - i, Clipped ? clamp(value, clip) : value);
  }
}

inline void scale(const Scale& op, Index token) {
  const auto kernel = op.soft_cap ? (op.clip ? scale_values<true, true> : scale_values<true, false>)
                                  : (op.clip ? scale_values<false, true> : scale_values<false, false>);
  kernel(op.x[token], op.x.width, op.factor, op.soft_cap, op.clip);
}

}  // namespace lightshard::LEVEL
