// exp and what is built on it, from operations that IEEE 754 defines to the bit.
#pragma once

#include "lanes.h"

namespace lockstep {
namespace {

// For -86 <= x <= 88, or NaN.
LOCKSTEP_INLINE Floats exp_in_range(Floats x) {
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
  const Floats shifted = fma(x, splat(0x1.715476p+0f), splat(0x1.8p+23f));
  const Floats n = shifted - 0x1.8p+23f;
  Floats r = fma(n, splat(-0x1.62e4p-1f), x);
  r = fma(n, splat(-0x1.7f7d1cp-20f), r);
  Floats p = splat(1.0f / 720);
  p = fma(p, r, splat(1.0f / 120));
  p = fma(p, r, splat(1.0f / 24));
  p = fma(p, r, splat(1.0f / 6));
  p = fma(p, r, splat(0.5f));
  p = fma(p, r, splat(1.0f));
  p = fma(p, r, splat(1.0f));
  return p * (Floats)(((Bits)shifted + 127) << 23);
}

LOCKSTEP_INLINE Floats exp(Floats x) {
  return x < -86.0f ? Floats{} : x > 88.0f ? splat(kInfinity) : exp_in_range(x);
}

// round_to_bf16(exp(x)) for x <= 0, without the checks that such an x cannot fail. A NaN here has
// no low bits set, so it stays one.
LOCKSTEP_INLINE Floats probability(Floats x) {
  const Floats y = exp_in_range(larger(splat(-80.0f), x));
  const Bits bits = (Bits)y, rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000;
  return (Floats)(rounded & ~(Bits)(y < 0x1p-50f));
}

LOCKSTEP_INLINE Floats soft_cap(Floats x, float cap) {
  const Floats y = x / cap;
  return cap * (1.0f - 2.0f / (exp(y + y) + 1.0f));
}

LOCKSTEP_INLINE Floats activate(Floats x, Activation activation) {
  // GELU's tanh form is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 x^3)).
  Floats z = x;
  if (activation == Activation::kGeluTanh)
    z *= fma(x * x, splat(0.0713548163f), splat(1.5957691216f));
  return x / (1.0f + exp(-z));
}

// 1 / sqrt(mean(x^2) + eps)
inline float inverse_rms(const float* x, int width, float eps) {
  RowSum squares;
  for (int i = 0; i < width; i += kPanel)
    for (int part = 0; part < kPerPanel; ++part) {
      const int at = i + part * kLanes;
      const Floats v = load<Floats>(x + at, width - at);
      squares.parts[part] = fma(v, v, squares.parts[part]);
    }
  return 1.0f / __builtin_sqrtf(squares.total() / float(width) + eps);
}

inline void normalise(const float* x, int width, const float* weight, float eps, float* out) {
  const float scale = inverse_rms(x, width, eps);
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    store(out + i, load<Floats>(x + i, left) * scale * load<Floats>(weight + i, left), left);
  }
}

}  // namespace
}  // namespace lockstep
