// Stands in for isa/avx512.h on a processor without AVX-512 or AMX: the same vector width, tiles
// and pair layout, with each instruction written out as its manual defines it.
#pragma once

#include <cstdlib>

#include "prelude.h"

typedef float __m512 __attribute__((vector_size(64)));
typedef double __m512d __attribute__((vector_size(64)));
typedef uint32_t __m512bh __attribute__((vector_size(64)));
typedef uint8_t SixtyFourBytes __attribute__((vector_size(64)));

namespace lockstep {
namespace {

constexpr int kLanes = 16, kAccumulators = 24;

__attribute__((noinline)) __m512 fma(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

LOCKSTEP_INLINE __m512 exact_fma(__m512 a, __m512 b, __m512 c) { return fma(a, b, c); }

LOCKSTEP_INLINE __m512bh nearest_integers(__m512 v) {
  __m512bh nearest;
  for (int i = 0; i < kLanes; ++i)
    nearest[i] = __builtin_fabsf(v[i]) < 0x1p+31f ? int32_t(__builtin_rintf(v[i])) : INT32_MIN;
  return nearest;
}

LOCKSTEP_INLINE __m512d load_doubles(const float* p) {
  return __m512d{p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7]};
}

[[maybe_unused]] __attribute__((noinline)) __m512 _mm512_dpbf16_ps(__m512 c, __m512bh a,
                                                                   __m512bh b) {
  c = fma((__m512)(a & 0xFFFF0000), (__m512)(b & 0xFFFF0000), c);
  return fma((__m512)(a << 16), (__m512)(b << 16), c);
}

template <class T>
__attribute__((noinline)) __m512bh load_signed(const char* p) {
  __m512bh wide;
  for (int i = 0; i < kLanes; ++i) wide[i] = reinterpret_cast<const T*>(p)[i];
  return wide;
}

constexpr auto load_signed_bytes = load_signed<int8_t>, load_signed_halves = load_signed<int16_t>;

template <class Bytes>
__attribute__((noinline)) Bytes look_up(const uint8_t* table, Bytes indices) {
  for (int i = 0; i < 64; ++i) indices[i] = indices[i] & 128 ? 0 : table[indices[i] & 15];
  return indices;
}

// These two work within each 16 bytes.
template <int Half, class Bytes>
__attribute__((noinline)) Bytes join_bytes(Bytes lows, Bytes highs) {
  Bytes joined;
  for (int i = 0; i < 64; ++i)
    joined[i] = (i % 2 ? highs : lows)[i / 16 * 16 + 8 * Half + i % 16 / 2];
  return joined;
}

template <class Shorts>
__attribute__((noinline)) SixtyFourBytes to_bytes(Shorts a, Shorts b) {
  SixtyFourBytes bytes;
  for (int i = 0; i < 64; ++i) {
    const int16_t value = (i % 16 < 8 ? a : b)[i / 16 * 8 + i % 8];
    bytes[i] = value < 0 ? 0 : value > 255 ? 255 : value;
  }
  return bytes;
}

template <class Pairs, class Sums>
__attribute__((noinline)) Sums add_products(Pairs a, Pairs b, Sums c) {
  for (int i = 0; i < kLanes; ++i)
    c[i] =
        uint32_t(c[i]) + int16_t(a[i]) * int16_t(b[i]) + int16_t(a[i] >> 16) * int16_t(b[i] >> 16);
  return c;
}

template <class Pairs, class Sums>
__attribute__((noinline)) Sums add_products_of_sums(Pairs a, Pairs b, Pairs c, Pairs d, Sums e) {
  typedef uint16_t Shorts __attribute__((vector_size(sizeof a)));
  return add_products((Pairs)((Shorts)a + (Shorts)b), (Pairs)((Shorts)c + (Shorts)d), e);
}

struct Tile {
  int rows, bytes;  // Zero until shapes are set. The processor would then fault.
  __m512bh data[16];
};

[[maybe_unused]] Tile& tile_register(int number, bool shaped = true) {
  static thread_local Tile tiles[8];
  if (shaped && !tiles[number].rows) abort();
  return tiles[number];
}

[[maybe_unused]] void set_tile_shapes(const void* shapes) {
  const uint8_t* at = static_cast<const uint8_t*>(shapes);
  if (at[0] != 1 || at[1]) abort();
  for (int i = 0; i < 8; ++i) {
    const Tile shaped{at[48 + i], at[16 + 2 * i] | at[17 + 2 * i] << 8, {}};
    if (shaped.rows > 16 || shaped.bytes > 64) abort();
    tile_register(i, false) = shaped;
  }
}

template <int Number>
void zero_tile() {
  for (__m512bh& row : tile_register(Number).data) row = __m512bh{};
}

template <int Number>
void load_tile(const void* from, size_t row_bytes) {
  zero_tile<Number>();
  Tile& tile = tile_register(Number);
  for (int r = 0; r < tile.rows; ++r)
    __builtin_memcpy(tile.data + r, static_cast<const char*>(from) + r * row_bytes, tile.bytes);
}

template <int Number>
void store_tile(void* to, size_t row_bytes) {
  const Tile& tile = tile_register(Number);
  for (int r = 0; r < tile.rows; ++r)
    __builtin_memcpy(static_cast<char*>(to) + r * row_bytes, tile.data + r, tile.bytes);
}

// Even and odd elements have a chain each, which meet only at the end.
template <int Sums, int Rows, int Weights>
void multiply_tiles() {
  Tile &c = tile_register(Sums), &a = tile_register(Rows), &b = tile_register(Weights);
  if (a.rows != c.rows || b.bytes != c.bytes || 4 * b.rows != a.bytes) abort();
  for (int r = 0; r < c.rows; ++r) {
    __m512 even = {}, odd = {};
    for (int k = 0; k < b.rows; ++k) {
      const __m512bh pair = __m512bh{} + a.data[r][k];
      even = fma((__m512)(pair << 16), (__m512)(b.data[k] << 16), even);
      odd = fma((__m512)(pair & 0xFFFF0000), (__m512)(b.data[k] & 0xFFFF0000), odd);
    }
    c.data[r] = (__m512bh)((__m512)c.data[r] + (even + odd));
  }
}

}  // namespace
}  // namespace lockstep
