#pragma once

#include <arm_neon.h>

#include "simd/plain_shorts.h"
#include "simd/vector.h"

namespace lightshard::LEVEL {

INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
INLINE F32 max(F32 a, F32 b) { return vmaxq_f32(a, b); }
INLINE F32 min(F32 a, F32 b) { return vminq_f32(a, b); }
INLINE float sum_lanes(F32 value) { return vaddvq_f32(value); }
INLINE float max_lane(F32 value) { return vmaxvq_f32(value); }
INLINE bool any_at_least(F32 a, F32 b) { return vmaxvq_u32(vcgeq_f32(a, b)); }

INLINE F32 load_halves(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
INLINE void store_halves(void* to, F32 value) { store(to, vcvt_f16_f32(value)); }

INLINE I32 load_signed_bytes(const void* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(load<std::uint32_t>(from))))));
}

INLINE void store_low_bytes(void* to, I32 value) {
  const int16x4_t shorts = vmovn_s32(value);
  store(to, vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

INLINE F32 look_up(const float* table, I32 at) { return F32{table[at[0]], table[at[1]], table[at[2]], table[at[3]]}; }
INLINE U32 look_up_bytes(const Byte* table, U32 at) { return U32(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(at))); }

INLINE void transpose(F32 (&rows)[kLanes]) {
  const F32 a = vzip1q_f32(rows[0], rows[2]), b = vzip1q_f32(rows[1], rows[3]);
  const F32 c = vzip2q_f32(rows[0], rows[2]), d = vzip2q_f32(rows[1], rows[3]);
  rows[0] = vzip1q_f32(a, b), rows[1] = vzip2q_f32(a, b), rows[2] = vzip1q_f32(c, d), rows[3] = vzip2q_f32(c, d);
}

// Arm multiplies signed bytes by signed bytes.
constexpr bool kCentresBytes = true;

template <int Bits>
struct ByteDot {
  I32 sum;

  static INLINE U32 ready(U32 weights) { return Bits == 8 ? weights ^ 0x80808080 : weights; }
  INLINE void add(U32 weights, const std::int8_t* block, int word) {
    const int8x16_t a = int8x16_t(weights);
#ifdef LEVEL_DOTPROD
    // The instruction picks its word from a register, and the choice must be a literal.
    const int8x16_t words = vld1q_s8(block + word / 4 * 16);
    if (word % 4 == 0) sum = vdotq_laneq_s32(sum, a, words, 0);
    if (word % 4 == 1) sum = vdotq_laneq_s32(sum, a, words, 1);
    if (word % 4 == 2) sum = vdotq_laneq_s32(sum, a, words, 2);
    if (word % 4 == 3) sum = vdotq_laneq_s32(sum, a, words, 3);
#else
    const int8x16_t b = int8x16_t(splat_word(block + 4 * word));
    sum = vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
  }
  INLINE I32 total() const { return sum; }
};

}  // namespace lightshard::LEVEL
