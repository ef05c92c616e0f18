// What the two AVX-512 builds share.
#pragma once

#include <immintrin.h>

#include "prelude.h"

namespace lockstep {
namespace {

constexpr int kLanes = 16, kAccumulators = 24;

LOCKSTEP_INLINE __m512 fma(__m512 a, __m512 b, __m512 c) { return _mm512_fmadd_ps(a, b, c); }

// With the intrinsic, GCC reorders a full tile and then spills its accumulators.
LOCKSTEP_INLINE __m512 exact_fma(__m512 a, __m512 b, __m512 c) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

LOCKSTEP_INLINE __m512d load_doubles(const float* p) { return _mm512_cvtps_pd(_mm256_loadu_ps(p)); }

}  // namespace
}  // namespace lockstep
