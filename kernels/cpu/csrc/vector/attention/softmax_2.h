// Arithmetic 2's softmax: block by block, with a running maximum that is a whole number of
// doublings.
#pragma once

#include "../functions.h"
#include "../grids.h"
#include "../matmul/tile.h"

namespace lockstep {
namespace softmax_2 {
namespace {

constexpr int kVectors = kBlock / kLanes;
constexpr float kNothingSeen = -0x1p+100f;

// exp2 of a whole number that is not positive.
LOCKSTEP_INLINE float power_of_two(float n) { return n < -40 ? 0 : as_float((127 + int(n)) << 23); }

template <int N>
LOCKSTEP_INLINE void exp2(Floats* x) {
  Floats shifted[N], f[N], p[N];
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
  LOCKSTEP_EACH(i) shifted[i] = x[i] + 0x1.8p+23f;
  LOCKSTEP_EACH(i) f[i] = x[i] - (shifted[i] - 0x1.8p+23f);
  LOCKSTEP_EACH(i) p[i] = fma(splat(0x1.c2a222p-5f), f[i], splat(0x1.f00c54p-3f));
  LOCKSTEP_EACH(i) p[i] = fma(p[i], f[i], splat(0x1.62f5fap-1f));
  LOCKSTEP_EACH(i) p[i] = fma(p[i], f[i], splat(1));
  LOCKSTEP_EACH(i)
  x[i] = x[i] < -40.0f ? Floats{} : (Floats)((Bits)p[i] + ((Bits)shifted[i] << 23));
}

template <int N, class Combine>
LOCKSTEP_INLINE float tree(const Floats (&x)[N], Combine combine) {
  if constexpr (N == 1) {
    return fold(x[0], combine);
  } else {
    Floats halves[N / 2];
    LOCKSTEP_UNROLL for (int i = 0; i < N / 2; ++i) halves[i] = combine(x[i], x[i + N / 2]);
    return tree(halves, combine);
  }
}

// Caps and masks a block's scores in place, and returns the largest's ceiling. Positions outside
// [first, last] may hold anything.
LOCKSTEP_INLINE float block_top(float* scores, int first, int last, float softcap) {
  constexpr int N = kVectors;
  if (softcap || first > 0 || last < kBlock - 1)
    for (int i = 0; i < kBlock; i += kLanes) {
      const Ints position = lane_numbers() + i, visible = (position >= first) & (position <= last);
      const Floats v = load<Floats>(scores + i);
      store(scores + i, visible ? (softcap ? soft_cap(v, softcap) : v) : splat(-kInfinity));
    }
  Floats t[N];
  LOCKSTEP_EACH(i) t[i] = load<Floats>(scores + i * kLanes);
  return __builtin_ceilf(tree(t, [](auto a, auto b) { return a > b ? a : b; }));
}

// Turns one query's scores from `begin` to `end` into probabilities in place. `units` has each
// position's, and finite numbers up to the block's end. Each block's fade goes to `fades`, `stride`
// apart, and the maximum and the denominator to `stats`.
inline void probabilities(float* scores, int begin, int end, int first, int last, float softcap,
                          const float* units, float* fades, size_t stride, float* stats) {
  constexpr int N = kVectors;
  constexpr auto add = [](auto a, auto b) { return a + b; };
  // Each pass ends in a long wait for one number, so all the blocks take each pass together.
  float tops[kSegment / kBlock], totals[kSegment / kBlock], top = kNothingSeen, total = 0;
  for (int at = begin, b = 0; at < end; at += kBlock, ++b) {
    const float own = block_top(scores + at, first - at, last - at, softcap);
    tops[b] = own > top ? own : top;
    fades[b * stride] = power_of_two(top - tops[b]);
    top = tops[b];
  }
  for (int at = begin, b = 0; at < end; at += kBlock, ++b) {
    Floats y[N];
    LOCKSTEP_UNROLL for (int v = 0; v < N; v += kAbreast) {
      LOCKSTEP_UNROLL for (int i = v; i < v + kAbreast; ++i) {
        y[i] = load<Floats>(scores + at + i * kLanes) - tops[b];
      }
      exp2<kAbreast>(y + v);
    }
    total = __builtin_fmaf(total, fades[b * stride], tree(y, add));
    LOCKSTEP_EACH(i) store(scores + at + i * kLanes, y[i] *= load<Floats>(units + at + i * kLanes));
    totals[b] = tree(y, add);
  }
  Input* out = reinterpret_cast<Input*>(scores);
  for (int at = begin, b = 0; at < end; at += kBlock, ++b) {
    const float unit = leading_bit(totals[b] * (1 + 0x1p-7f)) * 0x1p-14f;
    LOCKSTEP_EACH(i) {
      const Bits bits = (Bits)whole_units(load<Floats>(scores + at + i * kLanes), unit);
      store(out + at + i * kLanes,
            to_input((Floats)((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000)));
    }
  }
  stats[0] = top, stats[1] = total;
}

// A segment's part is `size` sums, and from `stats_at` its maximum and its denominator. A `sink`
// is those two alone.
inline void merge(float* parts, size_t step, int count, int size, int stats_at, const float* sink,
                  bf16* out) {
  float top = parts[stats_at], total = parts[stats_at + 1];
  if (sink) {
    const float both = top > sink[0] ? top : sink[0], b = power_of_two(top - both);
    top = both, total = __builtin_fmaf(sink[1], power_of_two(sink[0] - both), total * b);
    for (int i = 0; i < size; i += kLanes) store(parts + i, load<Floats>(parts + i) * b);
  }
  for (const float* part = parts + step; --count; part += step) {
    const float both = part[stats_at] > top ? part[stats_at] : top;
    const float a = power_of_two(top - both), b = power_of_two(part[stats_at] - both);
    top = both, total = __builtin_fmaf(total, a, part[stats_at + 1] * b);
    for (int i = 0; i < size; i += kLanes)
      store(parts + i, fma(load<Floats>(parts + i), splat(a), load<Floats>(part + i) * b));
  }
  const float inverse = 1 / total;
  for (int i = 0; i < size; i += kLanes)
    store(out + i, narrow(round_to_bf16(load<Floats>(parts + i) * inverse)), size - i);
}

}  // namespace
}  // namespace softmax_2
}  // namespace lockstep
