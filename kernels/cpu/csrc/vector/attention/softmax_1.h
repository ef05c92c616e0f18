// Arithmetic 1's softmax: one maximum and one denominator for each segment.
#pragma once

#include "../functions.h"
#include "../matmul/tile.h"

namespace lockstep {
namespace softmax_1 {
namespace {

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

// Scales and caps the scores in place, and returns the largest. Positions outside [first, last]
// may hold anything, so they are replaced.
inline float finish_scores(float* scores, int begin, int end, int first, int last, float scale,
                           float softcap) {
  Floats tops[2] = {splat(-kInfinity), splat(-kInfinity)};
  for (int i = begin; i < end;) {
    if (!softcap && i >= first)
      for (const int whole = min(end, last + 1) - 2 * kLanes; i <= whole;)
        LOCKSTEP_UNROLL for (Floats& top : tops) {
          const Floats v = load<Floats>(scores + i) * scale;
          store(scores + i, v);
          top = larger(v, top), i += kLanes;
        }
    if (i == end) break;
    Floats v = load<Floats>(scores + i) * scale;
    if (softcap) v = soft_cap(v, softcap);
    const Ints position = lane_numbers() + i;
    v = ((position >= first) & (position <= last)) ? v : splat(-kInfinity);
    store(scores + i, v);
    tops[0] = larger(v, tops[0]), i += kLanes;
  }
  return largest_lane(larger(tops[0], tops[1]));
}

// Turns scores into probabilities in place, and returns their sum.
inline float exponentiate(float* scores, int begin, int end, float largest) {
  Input* probabilities = reinterpret_cast<Input*>(scores);
  // With nothing visible the maximum is -inf; every probability must still come out as zero.
  const float top = largest == -kInfinity ? 0 : largest;
  RowSum sum;
  const auto take = [&]<int N>(int at, Floats(&p)[N]) __attribute__((always_inline)) {
    LOCKSTEP_EACH(i) p[i] = load<Floats>(scores + at + i * kLanes) - top;
    to_probabilities(p);
    LOCKSTEP_EACH(i) {
      sum.parts[i % kPerPanel] += p[i];
      store(probabilities + at + i * kLanes, to_input(p[i]));
    }
  };
  Floats many[kAbreast], few[kPerPanel];
  int at = begin;
  for (; at + kAbreast * kLanes <= end; at += kAbreast * kLanes) take(at, many);
  for (; at < end; at += kPanel) take(at, few);
  return sum.total();
}

// A segment's part is `size` sums, and from `stats_at` its maximum and its denominator.
inline void merge(float* parts, size_t step, int count, int size, int stats_at, bf16* out) {
  float top = -kInfinity;
  for (int s = 0; s < count; ++s)
    top = parts[s * step + stats_at] > top ? parts[s * step + stats_at] : top;
  Floats denominator = {};
  for (int s = 0; s < count; ++s) {
    float* stats = parts + s * step + stats_at;
    const Floats factor = exp(splat(stats[0] - top));
    denominator = fma(factor, splat(stats[1]), denominator);
    stats[0] = factor[0];
  }
  for (int i = 0; i < size; i += kLanes) {
    Floats sum = {};
    for (int s = 0; s < count; ++s)
      sum = fma(splat(parts[s * step + stats_at]), load<Floats>(parts + s * step + i), sum);
    store(out + i, narrow(round_to_bf16(sum / denominator)), size - i);
  }
}

}  // namespace
}  // namespace softmax_1
}  // namespace lockstep
