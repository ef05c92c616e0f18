// The one inner loop. Matmuls and attention are both made of these chains.
#pragma once

#include "lanes.h"

namespace lockstep {
namespace {

constexpr int kTileRows = 6;
constexpr int kTilePanels = 4;
alignas(64) constexpr float kZeros[kTilePanels * kPanel] = {};

// The tile reads its inputs in the form its multiply takes: bf16 pairs, or widened beforehand.
#ifdef LOCKSTEP_PAIRED_DOT
using Input = bf16;
LOCKSTEP_INLINE Halves to_input(Floats rounded) { return narrow(rounded); }
#else
using Input = float;
LOCKSTEP_INLINE Floats to_input(Floats rounded) { return rounded; }
#endif

inline void copy_inputs(const bf16* from, int count, Input* to) {
  for (int i = 0; i < count; i += kLanes)
    store(to + i, to_input(widen(load<Halves>(from + i, count - i))), count - i);
}

struct Chains {
  const Input* x;
  size_t x_stride;
  int rows;
  const uint32_t* w;
  size_t panel_stride;
  int panels;
  int pairs;  // At least one.
  float* out;
  size_t out_stride;
  bool resume;            // Go on from the values in `out` instead of from zero.
  const uint32_t* ahead;  // The weights that are needed next, laid out as `w`. Never read.
};

// Lanes run across outputs and never along the inputs, so neither the vector width nor the tile's
// shape can change a bit. The odd element of a pair goes first, as in vdpbf16ps.
template <int Rows, int Panels>
__attribute__((noinline)) void tile(const Chains& c, size_t ahead_step) {
  constexpr int kVectors = Panels * kPerPanel;
  Floats acc[Rows][kVectors];
  LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
    // One path for both starts: a branch here makes GCC keep accumulators on the stack.
    const float* start = c.resume ? c.out + r * c.out_stride : kZeros;
    LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) acc[r][v] = load<Floats>(start + v * kLanes);
  }
  const Input* x = c.x;
  const uint32_t* w = c.w;
  const char* ahead = reinterpret_cast<const char*>(c.ahead);
  const size_t x_stride = c.x_stride, panel_stride = c.panel_stride;
  const auto weights = [&](int v) {
    return load<Bits>(w + v / kPerPanel * panel_stride + v % kPerPanel * kLanes);
  };
  const Input* const end = x + 2 * c.pairs;
  do {
    LOCKSTEP_UNROLL for (int p = 0; p < Panels; ++p) {
      __builtin_prefetch(ahead + p * panel_stride * sizeof(uint32_t), 0, 2);
    }
#ifdef LOCKSTEP_PAIRED_DOT
    Bits held[kVectors];
    LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) held[v] = weights(v);
    LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
      const Bits pair = Bits{} + load<uint32_t>(x + r * x_stride);
      LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) {
        acc[r][v] = paired_dot(pair, held[v], acc[r][v]);
      }
    }
#else
    LOCKSTEP_UNROLL for (int odd = 1; odd >= 0; --odd) {
      const auto half = [&](int v) {
        return (Floats)(odd ? weights(v) & 0xFFFF0000 : weights(v) << 16);
      };
      // Whichever operand has fewer vectors stays in registers.
      if constexpr (Rows < kVectors) {
        Floats held[Rows];
        LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) held[r] = splat(x[r * x_stride + odd]);
        LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Floats weight = half(v);
          LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
            acc[r][v] = exact_fma(held[r], weight, acc[r][v]);
          }
        }
      } else {
        Floats held[kVectors];
        LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) held[v] = half(v);
        LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
          const Floats input = splat(x[r * x_stride + odd]);
          LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) {
            acc[r][v] = exact_fma(input, held[v], acc[r][v]);
          }
        }
      }
      // Makes the compiler read the weights again instead of spilling accumulators to keep them.
      asm volatile("" : "+r"(w));
    }
#endif
    x += 2, w += kPanel, ahead += ahead_step;
  } while (x != end);
  float* const out = c.out;
  const size_t out_stride = c.out_stride;
  LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
    LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(out + r * out_stride + v * kLanes, acc[r][v]);
    }
  }
}

// How many panels fit the registers beside this many rows.
constexpr int panels_for(int rows) {
  const int fit = kAccumulators / (min(rows, kTileRows) * kPerPanel);
  return fit >= kTilePanels ? kTilePanels : fit >= 2 ? 2 : 1;
}

template <int Rows = kTileRows, int Panels = panels_for(Rows)>
LOCKSTEP_INLINE void any_tile(const Chains& c, size_t ahead_step) {
  if constexpr (Rows > 1) {
    if (c.rows < Rows) return any_tile<Rows - 1>(c, ahead_step);
  }
  if constexpr (Panels > 1) {
    if (c.panels < Panels) return any_tile<Rows, Panels / 2>(c, ahead_step);
  }
  tile<Rows, Panels>(c, ahead_step);
}

// Covers any number of rows and panels with tiles of even height. The tiles of one column share out
// the prefetching, so memory is busy for as long as they are.
inline void run_chains(const Chains& all) {
  const int tiles = ceil_div(all.rows, kTileRows);
  const int height = all.rows / tiles, taller = all.rows % tiles;
  const int ahead_step = ceil_div(kPanel * sizeof(uint32_t), tiles);
  Chains c = all;
  c.panels = panels_for(height + (taller > 0));
  for (int panel = 0; panel < all.panels; panel += c.panels) {
    while (c.panels > all.panels - panel) c.panels /= 2;
    c.w = all.w + panel * all.panel_stride;
    c.ahead = all.ahead + panel * all.panel_stride;
    for (int t = 0, row = 0; t < tiles; ++t, row += c.rows) {
      c.rows = height + (t < taller);
      c.x = all.x + row * all.x_stride;
      c.out = all.out + row * all.out_stride + panel * kPanel;
      any_tile(c, ahead_step);
      c.ahead += all.pairs * ahead_step / sizeof(uint32_t);
    }
  }
}

}  // namespace
}  // namespace lockstep
