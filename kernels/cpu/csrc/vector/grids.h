// Puts groups of bf16 on their grids, for arithmetic 2. Nothing here depends on the elements'
// order, so they are taken as they lie, two to a lane.
#pragma once

#include "lanes.h"

namespace lockstep {
namespace {

using Sizes = VectorOf<int16_t, 2 * kLanes>::type;  // bf16 without their signs

// The bits of float32 powers of two.
constexpr int32_t kLeastSize = (127 - 50) << 23, kTooLarge = (127 + 40) << 23;

LOCKSTEP_INLINE float as_float(int32_t bits) { return __builtin_bit_cast(float, bits); }
LOCKSTEP_INLINE int32_t bits_of(float value) { return __builtin_bit_cast(int32_t, value); }

// The power of two at or below a value that is not negative.
LOCKSTEP_INLINE float leading_bit(float value) { return as_float(bits_of(value) & 0x7F800000); }

LOCKSTEP_INLINE Floats even_of(Bits pairs) { return (Floats)(pairs << 16); }
LOCKSTEP_INLINE Floats odd_of(Bits pairs) { return (Floats)(pairs & 0xFFFF0000); }

LOCKSTEP_INLINE Sizes with_sizes(Sizes tops, Bits pairs) {
  const Sizes sizes = (Sizes)(pairs & 0x7FFF7FFF);
  return sizes > tops ? sizes : tops;
}

// As float32 bits, in which a NaN is largest.
LOCKSTEP_INLINE Ints larger_of_pairs(Sizes sizes) {
  const Ints even = (Ints)even_of((Bits)sizes), odd = (Ints)odd_of((Bits)sizes);
  return even > odd ? even : odd;
}

// Its float32 bits, or those of 2^-50 for zeros.
LOCKSTEP_INLINE int32_t largest_size(const bf16* x, int count) {
  Sizes tops = {};
  for (int i = 0; i < count; i += 2 * kLanes) tops = with_sizes(tops, load<Bits>(x + i, count - i));
  return max(fold(larger_of_pairs(tops), [](auto a, auto b) { return a > b ? a : b; }), kLeastSize);
}

// Adding 1.5 * 2^23 units and taking them away rounds to whole units, ties to even.
LOCKSTEP_INLINE Floats whole_units(Floats x, float unit) {
  const float magic = unit * 0x1.8p+23f;
  return x + magic - magic;
}

// NaN if the group is too large.
LOCKSTEP_INLINE float unit_of_group(const bf16* x, int count, int32_t largest) {
  const float top = leading_bit(as_float(largest)), step = top * 0x1p-7f;
  Floats squares[2] = {};
  for (int i = 0; i < count; i += 2 * kLanes) {
    const Bits pairs = load<Bits>(x + i, count - i) & 0x7FFF7FFF;
    LOCKSTEP_UNROLL for (int odd = 0; odd < 2; ++odd) {
      const Floats size = odd ? odd_of(pairs) : even_of(pairs), nearest = whole_units(size, step);
      const Floats ceiling = nearest < size ? nearest + step : nearest;
      squares[odd] = exact_fma(ceiling, ceiling, squares[odd]);
    }
  }
  const float total = fold(squares[0] + squares[1], [](auto a, auto b) { return a + b; });
  const int exponent = (max(bits_of(total), bits_of(top * top)) >> 23) - 127;
  return largest < kTooLarge ? as_float(((exponent >> 1) - 11 + 127) << 23) : __builtin_nanf("");
}

// Group i is `border(i)` to `border(i + 1)`. Returns whether any is too large, and so became NaN.
template <class Border>
LOCKSTEP_INLINE bool to_grids(const bf16* x, bf16* out, int groups, Border border) {
  // Each pass ends in a long wait for one number, so several groups take each pass together.
  constexpr int kTogether = 16;
  bool too_large = false;
  for (int first = 0; first < groups; first += kTogether) {
    const int count = min(kTogether, groups - first);
    int32_t largest[kTogether], at[kTogether + 1];
    float units[kTogether];
    for (int g = 0; g <= count; ++g) at[g] = border(first + g);
    for (int g = 0; g < count; ++g) largest[g] = largest_size(x + at[g], at[g + 1] - at[g]);
    for (int g = 0; g < count; ++g)
      units[g] = unit_of_group(x + at[g], at[g + 1] - at[g], largest[g]);
    for (int g = 0; g < count; ++g) {
      too_large |= largest[g] >= kTooLarge;
      for (int i = at[g], end = at[g + 1]; i < end; i += 2 * kLanes) {
        const Bits pairs = load<Bits>(x + i, end - i);
        const Bits even = (Bits)whole_units(even_of(pairs), units[g]);
        store(out + i, even >> 16 | (Bits)whole_units(odd_of(pairs), units[g]), end - i);
      }
    }
  }
  return too_large;
}

inline void to_listed_grids(const bf16* x, bf16* out, Groups groups) {
  to_grids(x, out, groups.count, [&](int g) { return groups.borders[g]; });
}

// Groups of `size`, but for the last.
inline bool to_even_grids(bf16* x, int width, int size) {
  return to_grids(x, x, ceil_div(width, size), [&](int g) { return min(g * size, width); });
}

}  // namespace
}  // namespace lockstep
