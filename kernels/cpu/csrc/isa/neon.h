// What the Arm builds share.
#pragma once

#include <arm_neon.h>

#include "prelude.h"

namespace lockstep {
namespace {

constexpr int kLanes = 4, kAccumulators = 24;

LOCKSTEP_INLINE float32x4_t fma(float32x4_t a, float32x4_t b, float32x4_t c) {
  return vfmaq_f32(c, a, b);
}

LOCKSTEP_INLINE float32x4_t exact_fma(float32x4_t a, float32x4_t b, float32x4_t c) {
  return fma(a, b, c);
}

LOCKSTEP_INLINE int32x4_t nearest_integers(float32x4_t v) { return vcvtnq_s32_f32(v); }

LOCKSTEP_INLINE float64x2_t load_doubles(const float* p) { return vcvt_f64_f32(vld1_f32(p)); }

LOCKSTEP_INLINE int32x4_t load_signed_bytes(const char* p) {
  int32_t four;
  __builtin_memcpy(&four, p, sizeof four);
  return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(four))));
}

LOCKSTEP_INLINE int32x4_t load_signed_halves(const char* p) {
  return vmovl_s16(vld1_s16((const int16_t*)p));
}

template <class Bytes>
LOCKSTEP_INLINE Bytes look_up(const uint8_t* table, Bytes indices) {
  return (Bytes)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}

template <int Half, class Bytes>
LOCKSTEP_INLINE uint8x16_t join_bytes(Bytes lows, Bytes highs) {
  return vzipq_u8((uint8x16_t)lows, (uint8x16_t)highs).val[Half];
}

template <class Shorts>
LOCKSTEP_INLINE uint8x16_t to_bytes(Shorts a, Shorts b) {
  return vuzp1q_u8((uint8x16_t)a, (uint8x16_t)b);
}

}  // namespace
}  // namespace lockstep
