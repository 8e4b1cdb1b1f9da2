// Compiled once for each instruction set, with LEVEL as its namespace.
#include "kernels/activations.h"
#include "kernels/attention.h"
#include "kernels/dense.h"
#include "kernels/limits.h"
#include "kernels/low_rank.h"
#include "kernels/quantised.h"
#include "kernels/rows.h"
#include "kernels/sampling.h"
#include "kernels/short_matmul.h"
#include "kernels/tiny_floats.h"

namespace lightshard::LEVEL {
namespace {

template <Format F>
constexpr MatmulKernel matmul_kernel() {
  if constexpr (layout_of(F).integers()) {
    return quantised_kernel<F>();
  } else if constexpr (layout_of(F).tiny_floats) {
    return tiny_float_kernel<F>();
  } else if constexpr (F == Format::Int16) {
    return ShortMatmul::kernel(std::make_integer_sequence<int, kDenseRows>());
  } else if constexpr (F == Format::BF16) {
    return dense_kernel<Bfloat16Matmul>();
  } else {
    return dense_kernel<WidenedMatmul<F>>();
  }
}

template <Format F>
constexpr auto widening() {
  if constexpr (layout_of(F).integers()) {
    return widen_quantised<F>;
  } else if constexpr (layout_of(F).tiny_floats) {
    return TinyFloatMatmul<F>::widen;
  } else if constexpr (F == Format::Int16) {
    return ShortMatmul::widen;
  } else {
    return widen_dense<F>;
  }
}

template <int... F>
constexpr Kernels list_kernels(std::integer_sequence<int, F...>) {
  return {kLanes,
          {matmul_kernel<Format(F)>()...},
          {widening<Format(F)>()...},
          finish,
          round_to_shorts,
          add_norm,
          add_scaled,
          add_low_rank,
          activate,
          clamped_swiglu,
          scale,
          rope_store,
          Attention<false>::scratch_floats,
          attend,
          Sampler::scratch_floats,
          Sampler::run,
          read_through,
          spin_float32,
          spin_int16,
          spin_bfloat16,
          spin_int8};
}

}  // namespace

// A constant, so that nothing of this level runs on a processor that lacks it.
extern constexpr Kernels kKernels = list_kernels(std::make_integer_sequence<int, static_cast<int>(Format::Count)>());

}  // namespace lightshard::LEVEL
