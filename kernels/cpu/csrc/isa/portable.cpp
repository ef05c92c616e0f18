#include "prelude.h"

namespace lockstep {
namespace {

constexpr int kLanes = 4, kAccumulators = 12;

typedef float Four __attribute__((vector_size(16)));
typedef int32_t FourInts __attribute__((vector_size(16)));
typedef uint8_t SixteenBytes __attribute__((vector_size(16)));
typedef double TwoDoubles __attribute__((vector_size(16)));
typedef double FourDoubles __attribute__((vector_size(32)));

LOCKSTEP_INLINE Four fma(Four a, Four b, Four c) {
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

// The product of two bf16 has 16 bits, and a sum of two such short numbers that is rounded to
// double and then to float is the sum rounded once. So this needs no fused instruction.
LOCKSTEP_INLINE Four exact_fma(Four a, Four b, Four c) {
  return __builtin_convertvector(
      __builtin_convertvector(a, FourDoubles) * __builtin_convertvector(b, FourDoubles) +
          __builtin_convertvector(c, FourDoubles),
      Four);
}

LOCKSTEP_INLINE FourInts nearest_integers(Four v) {
  FourInts nearest;
  for (int i = 0; i < kLanes; ++i) nearest[i] = __builtin_bit_cast(int64_t, v[i] + 0x1.8p+52);
  return nearest;
}

LOCKSTEP_INLINE TwoDoubles load_doubles(const float* p) { return TwoDoubles{p[0], p[1]}; }

template <class T>
__attribute__((noinline)) FourInts load_signed(const char* p) {
  FourInts wide;
  for (int i = 0; i < kLanes; ++i) wide[i] = reinterpret_cast<const T*>(p)[i];
  return wide;
}

constexpr auto load_signed_bytes = load_signed<int8_t>, load_signed_halves = load_signed<int16_t>;

template <class Bytes>
__attribute__((noinline)) Bytes look_up(const uint8_t* table, Bytes indices) {
  for (int i = 0; i < 16; ++i) indices[i] = table[indices[i]];
  return indices;
}

template <int Half, class Bytes>
__attribute__((noinline)) Bytes join_bytes(Bytes lows, Bytes highs) {
  Bytes joined;
  for (int i = 0; i < 8; ++i) {
    joined[2 * i] = lows[8 * Half + i];
    joined[2 * i + 1] = highs[8 * Half + i];
  }
  return joined;
}

template <class Shorts>
__attribute__((noinline)) SixteenBytes to_bytes(Shorts a, Shorts b) {
  SixteenBytes bytes;
  for (int i = 0; i < 8; ++i) {
    bytes[i] = a[i];
    bytes[8 + i] = b[i];
  }
  return bytes;
}

}  // namespace
}  // namespace lockstep

#include "../vector/kernels.h"

const lockstep::Kernels lockstep::kPortable = kAllKernels;
