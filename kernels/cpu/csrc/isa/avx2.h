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

LOCKSTEP_INLINE __m256i load_signed_bytes(const char* p) {
  return _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)p));
}
LOCKSTEP_INLINE __m256i load_signed_halves(const char* p) {
  return _mm256_cvtepi16_epi32(_mm_loadu_si128((const __m128i*)p));
}

template <class Bytes>
LOCKSTEP_INLINE Bytes look_up(const uint8_t* table, Bytes indices) {
  return (Bytes)_mm256_shuffle_epi8(
      _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table)), (__m256i)indices);
}

template <int Half, class Bytes>
LOCKSTEP_INLINE __m256i join_bytes(Bytes lows, Bytes highs) {
  return Half ? _mm256_unpackhi_epi8((__m256i)lows, (__m256i)highs)
              : _mm256_unpacklo_epi8((__m256i)lows, (__m256i)highs);
}

template <class Shorts>
LOCKSTEP_INLINE __m256i to_bytes(Shorts a, Shorts b) {
  return _mm256_packus_epi16((__m256i)a, (__m256i)b);
}

}  // namespace
}  // namespace lockstep
