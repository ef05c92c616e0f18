// Stands in for isa/avx512.h on a processor without AVX-512: the same vector width, tiles and pair
// layout, with each instruction written out as its manual defines it.
#pragma once

#include "prelude.h"

typedef float __m512 __attribute__((vector_size(64)));
typedef double __m512d __attribute__((vector_size(64)));
typedef uint32_t __m512bh __attribute__((vector_size(64)));

namespace lockstep {
namespace {

constexpr int kLanes = 16, kAccumulators = 24;

__attribute__((noinline)) __m512 fma(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

LOCKSTEP_INLINE __m512 exact_fma(__m512 a, __m512 b, __m512 c) { return fma(a, b, c); }

LOCKSTEP_INLINE __m512d load_doubles(const float* p) {
  return __m512d{p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7]};
}

[[maybe_unused]] __attribute__((noinline)) __m512 _mm512_dpbf16_ps(__m512 c, __m512bh a,
                                                                   __m512bh b) {
  c = fma((__m512)(a & 0xFFFF0000), (__m512)(b & 0xFFFF0000), c);
  return fma((__m512)(a << 16), (__m512)(b << 16), c);
}

}  // namespace
}  // namespace lockstep
