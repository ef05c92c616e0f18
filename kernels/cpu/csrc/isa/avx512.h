// What the AVX-512 builds share: every instruction that they name.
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

LOCKSTEP_INLINE __m512i nearest_integers(__m512 v) { return _mm512_cvtps_epi32(v); }

LOCKSTEP_INLINE __m512d load_doubles(const float* p) { return _mm512_cvtps_pd(_mm256_loadu_ps(p)); }

LOCKSTEP_INLINE __m512i load_signed_bytes(const char* p) {
  return _mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)p));
}
LOCKSTEP_INLINE __m512i load_signed_halves(const char* p) {
  return _mm512_cvtepi16_epi32(_mm256_loadu_si256((const __m256i*)p));
}

template <class Bytes>
LOCKSTEP_INLINE Bytes look_up(const uint8_t* table, Bytes indices) {
  return (Bytes)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table)),
                                    (__m512i)indices);
}

template <int Half, class Bytes>
LOCKSTEP_INLINE __m512i join_bytes(Bytes lows, Bytes highs) {
  return Half ? _mm512_unpackhi_epi8((__m512i)lows, (__m512i)highs)
              : _mm512_unpacklo_epi8((__m512i)lows, (__m512i)highs);
}

template <class Shorts>
LOCKSTEP_INLINE __m512i to_bytes(Shorts a, Shorts b) {
  return _mm512_packus_epi16((__m512i)a, (__m512i)b);
}

template <class Pairs, class Sums>
LOCKSTEP_INLINE Sums add_products(Pairs a, Pairs b, Sums c) {
#ifdef __AVX512VNNI__
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
#else
  Sums products;
  asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
               : "+v"(c), "=&v"(products)
               : "v"(a), "v"(b));
#endif
  return c;
}

template <class Pairs, class Sums>
LOCKSTEP_INLINE Sums add_products_of_sums(Pairs a, Pairs b, Pairs c, Pairs d, Sums e) {
  Pairs left, right;
  asm volatile("vpaddw %4, %3, %1; vpaddw %6, %5, %2; vpdpwssd %2, %1, %0"
               : "+v"(e), "=&v"(left), "=&v"(right)
               : "v"(a), "v"(b), "v"(c), "v"(d));
  return e;
}

// AMX. GCC's intrinsics do not tell the compiler which memory they read.
LOCKSTEP_INLINE void set_tile_shapes(const void* shapes) {
  asm volatile("ldtilecfg (%0)" : : "r"(shapes) : "memory");
}

template <int Tile>
LOCKSTEP_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile>
LOCKSTEP_INLINE void load_tile(const void* from, size_t row_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(row_bytes), "i"(Tile) : "memory");
}

template <int Tile>
LOCKSTEP_INLINE void store_tile(void* to, size_t row_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(row_bytes), "i"(Tile) : "memory");
}

template <int Sums, int Rows, int Weights>
LOCKSTEP_INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Rows), "i"(Weights));
}

}  // namespace
}  // namespace lockstep
