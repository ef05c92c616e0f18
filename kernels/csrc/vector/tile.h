// The one inner loop. Matmuls and attention are both made of these chains.
#pragma once

#include "lanes.h"

namespace lockstep {
namespace {

constexpr int kTileRows = 6;
constexpr int kTilePanels = 4;
constexpr int kLongStride = 4;
constexpr int kStreams = 4;  // One stream does not keep a core's memory requests full.
constexpr size_t kLine = kPanel * sizeof(uint32_t);
alignas(64) constexpr float kZeros[kTilePanels * kPanel] = {};
constexpr Bits kHighHalves = Bits{} + 0xFFFF0000;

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
  bool resume;  // Go on from the values in `out` instead of from zero.
  const uint32_t* ahead =
      nullptr;  // The weights that are needed next, laid out as `w`. Never read.
  bool ahead_is_whole =
      false;  // They have no gaps, so they are fetched as one stream, which is faster.
};

// Prefetches a line for each of a tile's panels at every turn.
struct Paced {
  const char* at;
  size_t pair, panel;  // In bytes: from one pair to the next, and from one panel to the next.
  bool slow;           // A turn of kLongStride pairs would skip no line.

  template <int Panels, int Stride>
  LOCKSTEP_INLINE void turn() {
    LOCKSTEP_UNROLL for (int p = 0; p < Panels; ++p) __builtin_prefetch(at + p * panel, 0, 2);
    at += Stride * pair;
  }
};

// Prefetches a line from each of several places at every turn.
struct Streams {
  const char* starts[kStreams];
  size_t fetched;

  template <int Panels, int Stride>
  LOCKSTEP_INLINE void turn() {
    static_assert(Panels * Stride == kStreams);
    LOCKSTEP_UNROLL for (const char* start : starts) __builtin_prefetch(start + fetched, 0, 2);
    fetched += kLine;
  }
};

LOCKSTEP_INLINE Bits weights_at(const uint32_t* w, int vector, size_t panel_stride) {
  return load<Bits>(w + vector / kPerPanel * panel_stride + vector % kPerPanel * kLanes);
}

LOCKSTEP_INLINE Floats half_of(Bits pairs, bool odd, Bits high) {
  return (Floats)(odd ? pairs & high : pairs << 16);
}

// Adds one pair of inputs to each chain. Lanes run across outputs and never along the inputs, so
// neither the vector width nor the tile's shape can change a bit. The odd element goes first, as
// in vdpbf16ps.
template <int Rows, int Vectors>
LOCKSTEP_INLINE void add_pair(Floats (&acc)[Rows][Vectors], const Input* const (&x)[Rows],
                              ptrdiff_t at, const uint32_t*& w, int pair, size_t panel_stride) {
#ifdef LOCKSTEP_PAIRED_DOT
  Bits held[Vectors];
  LOCKSTEP_UNROLL for (int v = 0; v < Vectors; ++v) {
    held[v] = weights_at(w + pair * kPanel, v, panel_stride);
  }
  LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
    const Bits both = Bits{} + load<uint32_t>(x[r] + at + 2 * pair);
    LOCKSTEP_UNROLL for (int v = 0; v < Vectors; ++v) {
      acc[r][v] = paired_dot(both, held[v], acc[r][v]);
    }
  }
#else
  LOCKSTEP_UNROLL for (int odd = 1; odd >= 0; --odd) {
    // In a full tile the mask is read again at each use, since it would need the last register.
    constexpr bool kFull = Rows * Vectors == kAccumulators && kAccumulators < 16;
    const auto mask = [] { return kFull ? *(const volatile Bits*)&kHighHalves : kHighHalves; };
    // Whichever operand has fewer vectors stays in registers.
    if constexpr (Rows < Vectors) {
      Floats held[Rows];
      LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) held[r] = splat((x[r] + at)[2 * pair + odd]);
      LOCKSTEP_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Bits high = odd ? mask() : Bits{};
        const Floats weight = half_of(weights_at(w + pair * kPanel, v, panel_stride), odd, high);
        LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
          acc[r][v] = exact_fma(held[r], weight, acc[r][v]);
        }
      }
    } else {
      const Bits high = odd ? mask() : Bits{};
      Floats held[Vectors];
      LOCKSTEP_UNROLL for (int v = 0; v < Vectors; ++v) {
        held[v] = half_of(weights_at(w + pair * kPanel, v, panel_stride), odd, high);
      }
      LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats input = splat((x[r] + at)[2 * pair + odd]);
        LOCKSTEP_UNROLL for (int v = 0; v < Vectors; ++v) {
          acc[r][v] = exact_fma(input, held[v], acc[r][v]);
        }
      }
    }
    // Makes the compiler read the weights again instead of spilling accumulators to keep them.
    asm volatile("" : "+r"(w));
  }
#endif
}

// Takes `Stride` pairs, which divides their number, for each prefetch and each turn of the loop.
// A core that shares its front end with another thread is bound by the count of instructions.
template <int Rows, int Panels, int Stride, class Ahead>
__attribute__((noinline)) void tile(const Chains& c, const Ahead& wanted) {
  constexpr int kVectors = Panels * kPerPanel;
  Floats acc[Rows][kVectors];
  LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
    // One path for both starts: a branch here makes GCC keep accumulators on the stack.
    const float* start = c.resume ? c.out + r * c.out_stride : kZeros;
    LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) acc[r][v] = load<Floats>(start + v * kLanes);
  }
  const Input* x[Rows];
  LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) x[r] = c.x + r * c.x_stride + 2 * c.pairs;
  const uint32_t* w = c.w;
  Ahead ahead = wanted;
  const size_t panel_stride = c.panel_stride;
  ptrdiff_t at = -2 * c.pairs;
  do {
    ahead.template turn<Panels, Stride>();
    LOCKSTEP_UNROLL for (int pair = 0; pair < Stride; ++pair) {
      add_pair(acc, x, at, w, pair, panel_stride);
    }
    at += 2 * Stride, w += Stride * kPanel;
    asm("" : "+r"(at));  // One index for all rows, not a pointer for each.
  } while (at);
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

template <int Rows, int Panels>
LOCKSTEP_INLINE void strided_tile(const Chains& c, const Paced& ahead) {
  if constexpr (Rows >= kTileRows - 1) {
    if (c.pairs % kLongStride == 0 && ahead.slow) return tile<Rows, Panels, kLongStride>(c, ahead);
  }
  tile<Rows, Panels, 1>(c, ahead);
}

template <int Rows, int Panels>
LOCKSTEP_INLINE void strided_tile(const Chains& c, const Streams& ahead) {
  tile<Rows, Panels, kStreams / Panels>(c, ahead);
}

template <int Rows = kTileRows, int Panels = panels_for(Rows), class Ahead>
LOCKSTEP_INLINE void any_tile(const Chains& c, const Ahead& ahead) {
  if constexpr (Rows > 1) {
    if (c.rows < Rows) return any_tile<Rows - 1>(c, ahead);
  }
  if constexpr (Panels > 1) {
    if (c.panels < Panels) return any_tile<Rows, Panels / 2>(c, ahead);
  }
  strided_tile<Rows, Panels>(c, ahead);
}

// Covers any number of rows and panels with tiles of even height. The tiles of one column share out
// the prefetching, so memory is busy for as long as they are.
inline void run_chains(const Chains& all) {
  const int tiles = ceil_div(all.rows, kTileRows);
  const int height = all.rows / tiles, taller = all.rows % tiles;
  const size_t share = ceil_div(kLine, tiles);
  const bool slow = kLongStride * share <= kLine;
  Chains c = all;
  c.panels = panels_for(height + (taller > 0));
  for (int panel = 0; panel < all.panels; panel += c.panels) {
    while (c.panels > all.panels - panel) c.panels /= 2;
    c.w = all.w + panel * all.panel_stride;
    const char* next = reinterpret_cast<const char*>(all.ahead + panel * all.panel_stride);
    Paced ahead = all.ahead_is_whole
                      ? Paced{next, share * c.panels, kLine, slow}
                      : Paced{next, share, all.panel_stride * sizeof(uint32_t), slow};
    for (int t = 0, row = 0; t < tiles; ++t, row += c.rows) {
      c.rows = height + (t < taller);
      c.x = all.x + row * all.x_stride;
      c.out = all.out + row * all.out_stride + panel * kPanel;
      any_tile(c, ahead);
      ahead.at += all.pairs * ahead.pair;
    }
  }
}

// For weights in scattered pieces of one size, of which `next` lists the following kStreams. A few
// rows wait on memory alone, so they fetch a part of each, and the nearest piece's last part.
inline void run_piece(Chains all, const uint32_t* const* next, size_t piece_bytes) {
  if (all.rows > kTileRows || all.pairs % kStreams) {
    all.ahead = next[0], all.ahead_is_whole = true;
    return run_chains(all);
  }
  Streams ahead = {};
  for (int s = 0; s < kStreams; ++s)
    ahead.starts[s] =
        reinterpret_cast<const char*>(next[s]) + (kStreams - 1 - s) * (piece_bytes / kStreams);
  Chains c = all;
  c.panels = panels_for(all.rows);
  for (int panel = 0; panel < all.panels; panel += c.panels) {
    while (c.panels > all.panels - panel) c.panels /= 2;
    c.w = all.w + panel * all.panel_stride;
    c.out = all.out + panel * kPanel;
    any_tile(c, ahead);
    ahead.fetched += c.panels * c.pairs * kLine / kStreams;
  }
}

}  // namespace
}  // namespace lockstep
