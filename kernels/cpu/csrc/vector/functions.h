// exp and what is built on it, from operations that IEEE 754 defines to the bit.
#pragma once

#include "lanes.h"

namespace lockstep {
namespace {

// One vector's exp is a long chain of dependent steps, so several vectors take each step together.
constexpr int kAbreast = 4;
#define LOCKSTEP_EACH(i) LOCKSTEP_UNROLL for (int i = 0; i < N; ++i)

// In place, for -86 <= x <= 88, or NaN.
template <int N>
LOCKSTEP_INLINE void exp_in_range(Floats (&x)[N]) {
  Floats shifted[N], p[N];
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
  LOCKSTEP_EACH(i) shifted[i] = fma(x[i], splat(0x1.715476p+0f), splat(0x1.8p+23f));
  LOCKSTEP_EACH(i) x[i] = fma(shifted[i] - 0x1.8p+23f, splat(-0x1.62e4p-1f), x[i]);
  LOCKSTEP_EACH(i) x[i] = fma(shifted[i] - 0x1.8p+23f, splat(-0x1.7f7d1cp-20f), x[i]);
  LOCKSTEP_EACH(i) p[i] = splat(1.0f / 720);
  constexpr float kTerms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  LOCKSTEP_UNROLL for (const float term : kTerms) {
    LOCKSTEP_EACH(i) p[i] = fma(p[i], x[i], splat(term));
  }
  LOCKSTEP_EACH(i) x[i] = p[i] * (Floats)(((Bits)shifted[i] + 127) << 23);
}

template <int N>
LOCKSTEP_INLINE void exp(Floats (&x)[N]) {
  Floats y[N];
  LOCKSTEP_EACH(i) y[i] = x[i];
  exp_in_range(y);
  LOCKSTEP_EACH(i) x[i] = x[i] < -86.0f ? Floats{} : x[i] > 88.0f ? splat(kInfinity) : y[i];
}

LOCKSTEP_INLINE Floats exp(Floats x) {
  Floats one[] = {x};
  exp(one);
  return one[0];
}

// round_to_bf16(exp(x)) for x <= 0, without the checks that such an x cannot fail. A NaN here has
// no low bits set, so it stays one.
template <int N>
LOCKSTEP_INLINE void to_probabilities(Floats (&x)[N]) {
  LOCKSTEP_EACH(i) x[i] = larger(splat(-80.0f), x[i]);
  exp_in_range(x);
  LOCKSTEP_EACH(i) {
    const Bits bits = (Bits)x[i], rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000;
    x[i] = (Floats)(rounded & ~(Bits)(x[i] < 0x1p-50f));
  }
}

LOCKSTEP_INLINE Floats soft_cap(Floats x, float cap) {
  const Floats y = x / cap;
  return cap * (1.0f - 2.0f / (exp(y + y) + 1.0f));
}

template <int N>
LOCKSTEP_INLINE void activate(Floats (&x)[N], Activation activation) {
  Floats z[N];
  LOCKSTEP_EACH(i) z[i] = -x[i];
  // GELU's tanh form is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 x^3)).
  if (activation == Activation::kGeluTanh)
    LOCKSTEP_EACH(i) z[i] *= fma(x[i] * x[i], splat(0.0713548163f), splat(1.5957691216f));
  exp(z);
  LOCKSTEP_EACH(i) x[i] /= 1.0f + z[i];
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
