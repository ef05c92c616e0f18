// Multiplies a group as 16-bit integers, which takes half the instructions or the registers of
// float32. sums.h says what the file that includes this must first define.
//
// A group's unit is not stored. It is at least 2^-11 of the largest element's leading bit, so that
// serves as well: the integers are then at most 4,080, and 128 products still fit 32 bits.
#pragma once

#include "codes.h"

namespace lockstep {
namespace {

// From the size of a group's largest element. NaN for a group of NaN.
template <class Sizes>
LOCKSTEP_INLINE Floats unit_of(Sizes sizes) {
  const Ints top = (Ints)sizes & 0x7F800000;
  return (Floats)(top == 0x7F800000 ? top | 0x400000 : top) * 0x1p-11f;
}

// Adding 1.5 * 2^23 units leaves a multiple of the unit in the low bits.
LOCKSTEP_INLINE Bits as_integers(Bits pairs, Floats unit) {
  const Floats magic = unit * 0x1.8p+23f;
  return ((Bits)(even_of(pairs) + magic) & 0xFFFF) | (Bits)(odd_of(pairs) + magic) << 16;
}

float to_integers(bf16* x, int count) {
  const Floats unit = unit_of(Ints{} + largest_size(x, count));
  for (int i = 0; i < count; i += 2 * kLanes)
    store(x + i, as_integers(load<Bits>(x + i, count - i), unit), count - i);
  return unit[0];
}

// A tile's weights for one group, which stay in the first-level cache while all rows pass.
template <int Vectors>
struct Piece {
  Bits integers[kGroup / 2][Vectors];
  Floats units[Vectors];
  Ints excess[Vectors];

  LOCKSTEP_INLINE Piece(const uint32_t* w, size_t panel_stride, int pairs) {
    const auto both = [&](int pair, int v) {
      return load<Bits>(w + pair * kPanel + v / kPerPanel * panel_stride + v % kPerPanel * kLanes);
    };
    Sizes tops[Vectors] = {};
    for (int pair = 0; pair < pairs; ++pair) LOCKSTEP_UNROLL for (int v = 0; v < Vectors; ++v) {
        tops[v] = with_sizes(tops[v], both(pair, v));
      }
    Floats own[Vectors];
    LOCKSTEP_UNROLL for (int v = 0; v < Vectors; ++v) {
      units[v] = own[v] = unit_of(larger_of_pairs(tops[v]));
    }
    Ints sums[Vectors] = {};
    int pair = 0;
    for (; kWinograd && pair + 2 <= pairs; pair += 2)
      LOCKSTEP_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Bits a = as_integers(both(pair, v), own[v]),
                   b = as_integers(both(pair + 1, v), own[v]);
        integers[pair][v] = a, integers[pair + 1][v] = b;
        if (v < traded_of(Vectors)) sums[v] = add_products(a, b, sums[v]);
      }
    for (; pair < pairs; ++pair) LOCKSTEP_UNROLL for (int v = 0; v < Vectors; ++v) {
        integers[pair][v] = as_integers(both(pair, v), own[v]);
      }
    LOCKSTEP_UNROLL for (int v = 0; v < Vectors; ++v) excess[v] = sums[v];
  }
};

// Each pair of inputs moves the prefetching on by `share` bytes. A turn takes `Stride` pairs.
template <int Rows, int Stride, int Vectors>
__attribute__((noinline)) void tile(const Product& p, const Piece<Vectors>& piece, int share) {
  Sums<Rows, Vectors, (Stride > 1 ? traded_of(Vectors) : 0)> sums(p.held, piece.excess);
  const bf16* x[Rows];
  LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) x[r] = p.x + r * p.x_stride + 2 * p.pairs;
  const char* ahead = p.ahead.at;
  const size_t panel_bytes = p.ahead.panel;
  const Bits* w = piece.integers[0];
  ptrdiff_t at = -2 * p.pairs;
  while (at) {
    LOCKSTEP_UNROLL for (int panel = 0; panel < Vectors / kPerPanel; ++panel) {
      __builtin_prefetch(ahead + panel * panel_bytes, 0, 2);
    }
    sums.template add<Stride>(x, at, [=](int pair, int v) { return w[pair * Vectors + v]; });
    at += 2 * Stride, w += Stride * Vectors, ahead += Stride * share;
    asm("" : "+r"(at));  // One index for all rows, not a pointer for each.
  }
  float* out = p.out;
  const size_t out_stride = p.out_stride;
  const float* fades = p.fades;
  const HeldGroup* held = p.held;
  LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r, out += out_stride) {
    const Floats unit = splat(held[r].unit), fade = splat(fades ? fades[r] : 0);
    LOCKSTEP_UNROLL for (int v = 0; v < Vectors; ++v) {
      const Floats sum =
          __builtin_convertvector(sums.values[r][v], Floats) * (piece.units[v] * unit);
      store(out + v * kLanes, fades ? fma(load<Floats>(out + v * kLanes), fade, sum) : sum);
    }
  }
}

template <int Rows = kRows, int Vectors>
LOCKSTEP_INLINE void any_tile(const Product& p, const Piece<Vectors>& piece, int share) {
  if constexpr (Rows > 1) {
    if (p.rows < Rows) return any_tile<Rows - 1>(p, piece, share);
  }
  // A longer turn takes fewer instructions, but its one prefetch must skip no line.
  if constexpr (Rows >= kRows - 2) {
    if (p.pairs % 4 == 0 && share <= 16) return tile<Rows, 4>(p, piece, share);
  }
  tile<Rows, 1>(p, piece, share);
}

template <int Panels>
void multiply_panels(const Product& all, int first) {
  const int tiles = ceil_div(all.rows, kRows), share = ceil_div(all.ahead.pair, tiles);
  const int height = all.rows / tiles, taller = all.rows % tiles;
  for (; first + Panels <= all.panels; first += Panels) {
    const Piece<Panels * kPerPanel> piece(all.w + first * all.panel_stride, all.panel_stride,
                                          all.pairs);
    Product p = all;
    p.out += first * kPanel, p.ahead = all.ahead.from(0, first);
    for (int t = 0; t < tiles; ++t) {
      p.rows = height + (t < taller);
      any_tile(p, piece, share);
      p.x += p.rows * p.x_stride, p.held += p.rows, p.out += p.rows * p.out_stride;
      p.ahead.at += p.pairs * share;
      if (p.fades) p.fades += p.rows;
    }
  }
  if constexpr (Panels > 1) multiply_panels<Panels / 2>(all, first);
}

void multiply(const Product& all) { multiply_panels<kPanels>(all, 0); }

constexpr Multiplier kIntegers = {
    kRows, 1, to_integers, nullptr, multiply, codes::multiply, kWinograd ? excess_of : nullptr};

}  // namespace
}  // namespace lockstep
