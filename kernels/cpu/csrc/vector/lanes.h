// Vectors of the instruction set's width, and conversions between number formats.
#pragma once

namespace lockstep {
namespace {

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

using Floats = VectorOf<float, kLanes>::type;
using Ints = VectorOf<int32_t, kLanes>::type;
using Bits = VectorOf<uint32_t, kLanes>::type;
using Halves = VectorOf<bf16, kLanes>::type;
using Shorts = VectorOf<uint16_t, 2 * kLanes>::type;
using Bytes = VectorOf<uint8_t, 4 * kLanes>::type;

constexpr int kPerPanel = kPanel / kLanes;
constexpr float kInfinity = __builtin_inff();

constexpr int min(int a, int b) { return a < b ? a : b; }
constexpr int max(int a, int b) { return a > b ? a : b; }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

template <class V, class T>
LOCKSTEP_INLINE V load(const T* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

// Reads at most `left` elements; the other lanes are zero.
template <class V, class T>
LOCKSTEP_INLINE V load(const T* from, int left) {
  if (__builtin_expect(left >= int(sizeof(V) / sizeof(T)), 1)) return load<V>(from);
  V v{};
  if (left > 0) __builtin_memcpy(&v, from, left * sizeof(T));
  return v;
}

template <class V, class T>
LOCKSTEP_INLINE void store(T* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

// Writes at most `left` elements.
template <class V, class T>
LOCKSTEP_INLINE void store(T* to, V v, int left) {
  if (__builtin_expect(left >= int(sizeof(V) / sizeof(T)), 1)) return store(to, v);
  const V copy = v;
  if (left > 0) __builtin_memcpy(to, &copy, left * sizeof(T));
}

// Subtracting +0 changes no value, -0 included, so this compiles to a broadcast.
LOCKSTEP_INLINE Floats splat(float value) { return value - Floats{}; }

LOCKSTEP_INLINE Ints lane_numbers() {
  constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

LOCKSTEP_INLINE bool any(Ints mask) {
  const auto words = (VectorOf<uint64_t, kLanes / 2>::type) mask;
  uint64_t all = 0;
  for (int i = 0; i < kLanes / 2; ++i) all |= words[i];
  return all != 0;
}

LOCKSTEP_INLINE Ints magnitude(Floats v) { return (Ints)v & 0x7FFFFFFF; }
LOCKSTEP_INLINE Ints not_finite(Floats v) { return magnitude(v) >= 0x7F800000; }

// A NaN in `candidate` never wins, so a maximum does not depend on the order it is taken in.
LOCKSTEP_INLINE Floats larger(Floats candidate, Floats best) {
  return candidate > best ? candidate : best;
}

// Combines lane i with lane i + half, for half = kLanes / 2, ..., 2, 1.
template <class V, class Combine>
LOCKSTEP_INLINE auto fold(V v, Combine combine) {
  if constexpr (sizeof v == 4 * sizeof(float)) {
    return combine(combine(v[0], v[2]), combine(v[1], v[3]));
  } else {
    typename VectorOf<decltype(+v[0]), sizeof v / sizeof(float) / 2>::type halves[2];
    __builtin_memcpy(halves, &v, sizeof v);
    return fold(combine(halves[0], halves[1]), combine);
  }
}

// No lane may be NaN.
LOCKSTEP_INLINE float largest_lane(Floats v) {
  return fold(v, [](auto a, auto b) { return a > b ? a : b; });
}

// To nearest even, with +0 below 2^-50 and a single NaN. The result is still float32.
LOCKSTEP_INLINE Floats round_to_bf16(Floats v) {
  const Bits bits = (Bits)v;
  Bits rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000;
  rounded = magnitude(v) < ((127 - 50) << 23) ? Bits{} : rounded;
  return (Floats)(magnitude(v) > 0x7F800000 ? Bits{} + 0x7FC00000 : rounded);
}

LOCKSTEP_INLINE Halves narrow(Floats rounded) {
  return __builtin_convertvector((Bits)rounded >> 16, Halves);
}

LOCKSTEP_INLINE Floats widen(Halves v) { return (Floats)(__builtin_convertvector(v, Bits) << 16); }

// The integers that ranks add. A double the size of `magic` has `unit` as its last place. So adding
// it rounds a value to whole units, ties to even, and the sum's bits are its own plus that integer.
struct FixedPoint {
  float unit;
  double magic;
  uint64_t bits;

  explicit FixedPoint(int version)
      : unit(version == 1 ? 0x1p-24f : 0x1p-20f),
        magic(0x1.8p+52 * unit),
        bits(__builtin_bit_cast(uint64_t, magic)) {}
};

// Arithmetic 1's sum across a row: element i goes to partial sum i mod 16, then one halving tree.
struct RowSum {
  Floats parts[kPerPanel] = {};

  LOCKSTEP_INLINE float total() const {
    RowSum sums = *this;
    for (int half = kPerPanel / 2; half; half /= 2)
      for (int i = 0; i < half; ++i) sums.parts[i] += sums.parts[i + half];
    return fold(sums.parts[0], [](auto a, auto b) { return a + b; });
  }
};

}  // namespace
}  // namespace lockstep
