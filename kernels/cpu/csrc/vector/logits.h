// The sampler's passes over a whole row of logits.
#pragma once

#include "functions.h"

namespace lockstep {
namespace {

Extremes extremes(const float* logits, int count) {
  Floats top = splat(-kInfinity);
  Ints bad = {};
  for (int i = 0; i < count; i += kLanes) {
    const Floats v = load<Floats>(logits + i, count - i);
    bad |= not_finite(v);
    top = larger(lane_numbers() < count - i ? v : splat(-kInfinity), top);
  }
  return {largest_lane(top), !any(bad)};
}

void shares(const float* logits, int count, float top, float* out) {
  constexpr int N = kAbreast;
  int at = 0;
  for (; at + N * kLanes <= count; at += N * kLanes) {
    Floats v[N];
    LOCKSTEP_EACH(i) v[i] = load<Floats>(logits + at + i * kLanes) - top;
    exp(v);
    LOCKSTEP_EACH(i) store(out + at + i * kLanes, v[i]);
  }
  for (; at < count; at += kLanes)
    store(out + at, exp(load<Floats>(logits + at, count - at) - top), count - at);
}

// A weight has up to 41 bits, so it is summed as two exact halves of 20.
int64_t total_weight(const float* shares, int count) {
  constexpr int kRun = 1024 * kLanes;  // 1,024 halves fit a 32-bit lane.
  int64_t total = 0;
  for (int run = 0; run < count; run += kRun) {
    Ints highs = {}, lows = {};
    for (int i = run; i < min(count, run + kRun); i += kLanes) {
      const Floats scaled = load<Floats>(shares + i, count - i) * 0x1p+20f;
      const Ints high = __builtin_convertvector(scaled, Ints);
      highs += high;
      lows += __builtin_convertvector((scaled - __builtin_convertvector(high, Floats)) * 0x1p+20f,
                                      Ints);
    }
    for (int i = 0; i < kLanes; ++i) total += (int64_t(highs[i]) << 20) + lows[i];
  }
  return total;
}

int first_above(const float* logits, int begin, int end, float bar) {
  constexpr int kRun = 4 * kLanes;
  for (; begin + kRun <= end; begin += kRun) {
    Ints found = {};
    for (int i = 0; i < kRun; i += kLanes) found |= load<Floats>(logits + begin + i) > bar;
    if (any(found)) break;
  }
  while (begin < end && !(logits[begin] > bar)) ++begin;
  return begin;
}

}  // namespace
}  // namespace lockstep
