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

LOCKSTEP_INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }

LOCKSTEP_INLINE Floats soft_cap(Floats x, float cap) {
  const Floats y = x / cap;
  return cap * (1.0f - 2.0f / (exp(y + y) + 1.0f));
}

template <int N>
LOCKSTEP_INLINE void activate(Floats (&x)[N], const Gate& gate) {
  Floats z[N];
  const bool clamped = gate.activation == Activation::kClamped;
  if (clamped) LOCKSTEP_EACH(i) x[i] = x[i] > gate.limit ? splat(gate.limit) : x[i];
  LOCKSTEP_EACH(i) z[i] = -x[i];
  if (clamped) LOCKSTEP_EACH(i) z[i] *= gate.alpha;
  // GELU's tanh form is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 x^3)).
  if (gate.activation == Activation::kGeluTanh)
    LOCKSTEP_EACH(i) z[i] *= fma(x[i] * x[i], splat(0.0713548163f), splat(1.5957691216f));
  exp(z);
  LOCKSTEP_EACH(i) x[i] /= 1.0f + z[i];
}

// NaN stays NaN.
LOCKSTEP_INLINE Floats clamped_up(Floats up, float limit) {
  return (up > limit ? splat(limit) : up < -limit ? splat(-limit) : up) + 1.0f;
}

inline float sum16_of_squares(const float* x, int width) {
  RowSum squares;
  for (int i = 0; i < width; i += kPanel)
    for (int part = 0; part < kPerPanel; ++part) {
      const int at = i + part * kLanes;
      const Floats v = load<Floats>(x + at, width - at);
      squares.parts[part] = fma(v, v, squares.parts[part]);
    }
  return squares.total();
}

// The halving tree over the squares of the vectors at `at`, `at + step`, and so on. Its last
// addition joins the even ones among them with the odd ones.
inline Floats tree_of_squares(const float* x, int width, int at = 0, int step = kLanes) {
  if (at + 4 * step < width)
    return tree_of_squares(x, width, at, 2 * step) + tree_of_squares(x, width, at + step, 2 * step);
  Floats v[4];
  LOCKSTEP_UNROLL for (int i = 0; i < 4; ++i, at += step) v[i] = load<Floats>(x + at, width - at);
  return (v[0] * v[0] + v[2] * v[2]) + (v[1] * v[1] + v[3] * v[3]);
}

inline float sum_of_squares(const float* x, int width) {
  return fold(tree_of_squares(x, width), [](auto a, auto b) { return a + b; });
}

// A null `weight` is all ones.
inline void normalise(int version, const float* x, int width, const float* weight, float eps,
                      float* out) {
  const float squares = version == 1 ? sum16_of_squares(x, width) : sum_of_squares(x, width);
  const float scale = 1.0f / __builtin_sqrtf(squares / float(width) + eps);
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    const Floats scaled = load<Floats>(x + i, left) * scale;
    store(out + i, weight ? scaled * load<Floats>(weight + i, left) : scaled, left);
  }
}

}  // namespace
}  // namespace lockstep
