// Covers any number of rows and panels with tiles, and paces their prefetching.
#pragma once

#include "tile.h"

namespace lockstep {
namespace {

LOCKSTEP_INLINE Upcoming laid_out_as(const Chains& c, const uint32_t* weights) {
  return {reinterpret_cast<const char*>(weights), c.panel_stride * sizeof(uint32_t), kLine};
}

// Rows cut into tiles of even height.
struct Column {
  int tiles, height, taller;

  explicit Column(int rows)
      : tiles(ceil_div(rows, kTileRows)), height(rows / tiles), taller(rows % tiles) {}

  // The tiles share out the prefetching, so memory is busy for as long as they are.
  template <class Run>
  LOCKSTEP_INLINE void for_tiles(Chains c, Paced& ahead, Run run) const {
    for (int t = 0; t < tiles; ++t) {
      c.rows = height + (t < taller);
      run(c, ahead);
      c.x += c.rows * c.x_stride, c.out += c.rows * c.out_stride;
      if (c.fades) c.fades += c.rows;
      ahead.at += c.pairs * ahead.pair;
    }
  }
};

#ifdef LOCKSTEP_WIDEN_ONCE
// Widens a piece that fits the first-level cache, and runs all the tiles on it.
inline void run_widened(const Chains& all, const Column& column, Paced& ahead) {
  constexpr int kPairs = 32;
  alignas(64) float piece[2 * kPairs * Widened::kWidth];
  Packed packed{all.w, all.panel_stride};
  Chains c = all;
  for (int left = all.pairs; left; left -= c.pairs) {
    c.pairs = min(left, kPairs);
    c.fades = c.pairs == left ? all.fades : nullptr;
    float* to = piece;
    for (int pair = 0; pair < c.pairs; ++pair, packed.skip(1))
      LOCKSTEP_UNROLL for (int i = 0; i < 2 * kTilePanels; ++i, to += kLanes) {
        store(to, packed.half(0, i / kTilePanels, i % kTilePanels, kHighHalves));
      }
    column.for_tiles(c, ahead, [&](const Chains& part, const Paced& paced) {
      if (part.rows == kTileRows)
        tile<kTileRows, kTilePanels, kLongStride>(part, Widened{piece}, paced);
      else
        tile<kTileRows - 1, kTilePanels, kLongStride>(part, Widened{piece}, paced);
    });
    c.x += 2 * c.pairs, c.resume = true;
  }
}
#endif

inline void run_chains(const Chains& all) {
  const Column column(all.rows);
  const size_t share = ceil_div(all.ahead.pair, column.tiles);
  const bool slow = kLongStride * share <= kLine;
  Chains c = all;
  c.panels = panels_for(column.height + (column.taller > 0));
  for (int panel = 0; panel < all.panels; panel += c.panels) {
    while (c.panels > all.panels - panel) c.panels /= 2;
    c.w = all.w + panel * all.panel_stride;
    c.out = all.out + panel * kPanel;
    const char* next = all.ahead.from(0, panel).at;
    Paced ahead = all.ahead_is_whole ? Paced{next, share * c.panels, kLine, slow}
                                     : Paced{next, share, all.ahead.panel, slow};
#ifdef LOCKSTEP_WIDEN_ONCE
    // From five tiles on, each is at most one row short.
    if (column.tiles >= 5 && c.panels == kTilePanels && c.pairs % kLongStride == 0 &&
        !c.groups.count) {
      run_widened(c, column, ahead);
      continue;
    }
#endif
    column.for_tiles(c, ahead,
                     [](const Chains& part, const Paced& paced) { any_tile(part, paced); });
  }
}

// For weights in scattered pieces of one size, of which `next` lists the following kStreams. A few
// rows wait on memory alone, so they fetch a part of each, and the nearest piece's last part.
// It uses `c` up.
inline void run_piece(Chains& c, const uint32_t* const* next, size_t piece_bytes) {
  if (c.rows > kTileRows || c.pairs % kStreams) {
    c.ahead = laid_out_as(c, next[0]), c.ahead_is_whole = true;
    return run_chains(c);
  }
  Streams ahead = {};
  for (int s = 0; s < kStreams; ++s)
    ahead.starts[s] =
        reinterpret_cast<const char*>(next[s]) + (kStreams - 1 - s) * (piece_bytes / kStreams);
  int left = c.panels;
  for (c.panels = panels_for(c.rows); left; left -= c.panels) {
    while (c.panels > left) c.panels /= 2;
    any_tile(c, ahead);
    c.w += c.panels * c.panel_stride, c.out += c.panels * kPanel;
    ahead.fetched += c.panels * c.pairs * kLine / kStreams;
  }
}

}  // namespace
}  // namespace lockstep
