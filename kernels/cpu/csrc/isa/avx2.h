// What the AVX2 builds share.
#pragma once

#include <immintrin.h>

#include "prelude.h"

namespace lockstep {
namespace {

constexpr int kLanes = 8, kAccumulators = 12;

LOCKSTEP_INLINE __m256 fma(__m256 a, __m256 b, __m256 c) { return _mm256_fmadd_ps(a, b, c); }

// With the intrinsic, GCC reorders a full tile and then spills its accumulators.
LOCKSTEP_INLINE __m256 exact_fma(__m256 a, __m256 b, __m256 c) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
}

LOCKSTEP_INLINE __m256i nearest_integers(__m256 v) { return _mm256_cvtps_epi32(v); }

LOCKSTEP_INLINE __m256d load_doubles(const float* p) { return _mm256_cvtps_pd(_mm_loadu_ps(p)); }

}  // namespace
}  // namespace lockstep
