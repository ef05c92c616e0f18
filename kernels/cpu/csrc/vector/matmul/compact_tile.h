// The tile of a few rows by compact weights, which it turns into operands in its registers.
#pragma once

#include "compact.h"
#include "tile.h"

namespace lockstep {
namespace {

constexpr int kCompactRows = 4;

// A third of the tile's usual registers go to the weights' bytes.
constexpr int compact_panels_for(int rows) {
  const int fit = 2 * kAccumulators / 3 / (rows * kPerPanel);
  return fit >= kTilePanels ? kTilePanels : fit >= 2 ? 2 : 1;
}

// In arithmetic 2, each group starts from zero and `out` gets their sum in order.
// In arithmetic 1 there is one. The chains' `x` and `w` are those of input 0.
struct CompactChains {
  const Chains& chains;  // Not a copy, whose wide loads would wait for the narrow stores before.
  Groups groups;
  bool grouped;
  float* out;
  bool resume;
  const Escape* escapes;
  const uint32_t* next;  // The next task's `w`.
  // If set, the weights that were read go here as bf16, for the tiles of further rows.
  uint32_t* kept = nullptr;
  size_t kept_stride = 0;
};

// As `add_pair`, for the two vectors from `nth` of a quad, in a panel whose sums start at `first`.
template <int Rows, int Vectors>
LOCKSTEP_INLINE void add_two(Floats (&acc)[Rows][Vectors], int first, int nth,
                             const Input* (&x)[Rows], const Bits (&two)[2]) {
  constexpr int kWide = min(kPerPanel, 2);  // How many of them are of one pair.
  first += nth % kPerPanel;
  LOCKSTEP_UNROLL for (int i = 0; i < 2; i += kWide) {
    const int at = (nth + i) / kPerPanel * 2;
#ifdef LOCKSTEP_PAIRED_DOT
    LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
      const Bits both = Bits{} + load<uint32_t>(x[r] + at);
      LOCKSTEP_UNROLL for (int v = 0; v < kWide; ++v) {
        acc[r][first + v] = paired_dot(both, two[i + v], acc[r][first + v]);
      }
    }
#else
    LOCKSTEP_UNROLL for (int odd = 1; odd >= 0; --odd) {
      Floats held[kWide];
      LOCKSTEP_UNROLL for (int v = 0; v < kWide; ++v) {
        held[v] = (Floats)(odd ? two[i + v] & kHighHalves : two[i + v] << 16);
      }
      LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats input = splat(x[r][at + odd]);
        LOCKSTEP_UNROLL for (int v = 0; v < kWide; ++v) {
          acc[r][first + v] = exact_fma(input, held[v], acc[r][first + v]);
        }
      }
    }
#endif
  }
}

template <int Rows, int Panels, bool Keep>
__attribute__((noinline)) void compact_tile(const CompactChains& all, int panel) {
  constexpr int kVectors = Panels * kPerPanel, kNearQuads = 32 / max(Panels, 2);
  const Chains& c = all.chains;
  const size_t panel_bytes = c.panel_stride * sizeof(uint32_t), kept_stride = all.kept_stride;
  const uint32_t *w = c.w + panel * c.panel_stride, *next = all.next + panel * c.panel_stride;
  float* const results = all.out + panel * kPanel;
  const Groups groups = all.groups;
  int quad = groups.borders[0] / (2 * kQuadPairs);
  Cursor cursors[Panels];
  LOCKSTEP_UNROLL for (int p = 0; p < Panels; ++p) {
    cursors[p] = Cursor(w + p * c.panel_stride, all.escapes, quad);
  }
  const Input* x[Rows];
  LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) x[r] = c.x + r * c.x_stride + groups.borders[0];
  const char* at = quad_of(w, quad);
  uint32_t* kept = all.kept + panel * kept_stride;
  // Alone, it prefetches within its own panels, and at their end in the next task's. Before other
  // tiles, it takes the first third of these quads in the next task's, and leaves them the rest.
  const int turn = c.pairs / kQuadPairs - kNearQuads;
  const ptrdiff_t near = kNearQuads * kQuadBytes;
  const ptrdiff_t far = near + (next - w) * sizeof(uint32_t) - panel_bytes;
  const char* third = reinterpret_cast<const char*>(next) + quad * kQuadBytes;
  for (int g = 0; g < groups.count; ++g) {
    Floats acc[Rows][kVectors];
    LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
      const float* start = all.resume && !all.grouped ? results + r * c.out_stride : kZeros;
      LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) acc[r][v] =
          load<Floats>(start + v * kLanes);
    }
    for (const int end = groups.borders[g + 1] / (2 * kQuadPairs); quad < end; ++quad) {
      const char* ahead = Keep ? third : at + (quad < turn ? near : far);
      LOCKSTEP_UNROLL for (int p = 0; p < Panels; ++p) {
        LOCKSTEP_UNROLL for (int i = 0; i < (Keep ? 1 : kQuadBytes); i += kLine) {
          __builtin_prefetch(ahead + p * panel_bytes + i, 0, 2);
        }
        const auto take = [&](int nth, const Bits(&two)[2]) __attribute__((always_inline)) {
          if (Keep) store_two(kept + p * kept_stride, nth, two);
          add_two(acc, p * kPerPanel, nth, x, two);
        };
        cursors[p].read(quad, at + p * panel_bytes, take);
        // Or the compiler spills inputs to keep them for the next panel.
        LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) asm volatile("" : "+r"(x[r]));
      }
      at += kQuadBytes;
      if (Keep) kept += kQuadPairs * kPanel, third += kLine;
      LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) x[r] += 2 * kQuadPairs;
    }
    const bool adding = all.grouped && (g || all.resume);
    LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
      float* out = results + r * c.out_stride;
      LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v, out += kLanes) {
        store(out, adding ? load<Floats>(out) + acc[r][v] : acc[r][v]);
      }
    }
  }
}

// To keep the weights, it must be given kCompactRows.
template <bool Keep, int Rows = kCompactRows, int Panels = compact_panels_for(Rows)>
LOCKSTEP_INLINE void run_compact(const CompactChains& all, int panel = 0) {
  if constexpr (!Keep && Rows > 1 && Panels == compact_panels_for(Rows)) {
    if (all.chains.rows < Rows) return run_compact<Keep, Rows - 1>(all);
  }
  for (; panel + Panels <= all.chains.panels; panel += Panels)
    compact_tile<Rows, Panels, Keep>(all, panel);
  if constexpr (Panels > 1) run_compact<Keep, Rows, Panels / 2>(all, panel);
}

}  // namespace
}  // namespace lockstep
