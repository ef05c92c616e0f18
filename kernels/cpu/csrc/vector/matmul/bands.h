// Cuts a matmul into patches, and holds its rows in the form that they are multiplied in.
#pragma once

#include "../grids.h"
#include "patches.h"

namespace lockstep {
namespace {

constexpr int kNear = 64;  // How many lines a few rows prefetch ahead, over all of a tile's panels.

inline const uint32_t* panel_of(const Matrix& matrix, int panel) {
  return matrix.panels + panel * matrix.panel_stride;
}

inline int element_bytes(const Multiplier* multiplier) {
  return multiplier ? sizeof(bf16) : sizeof(Input);
}

// Rows go in bands whose inputs stay in the second-level cache while the weights stream past.
// They are taller if each must turn the weights into integers, which costs more than cache misses.
inline int band_rows(int rows, int inputs, const Multiplier* multiplier) {
  const int budget = multiplier && multiplier->to_integers ? 1 << 20 : 256 << 10;
  const int tile_rows = multiplier ? multiplier->rows : kTileRows;
  const int fit = min(budget / (inputs * element_bytes(multiplier)), kPatchRows);
  const int most = max(fit / tile_rows * tile_rows, round_up(8 * kTileRows, tile_rows));
  return min(rows, round_up(ceil_div(rows, ceil_div(rows, most)), tile_rows));
}

// Some of a matmul's rows, and the form in which they are held: the rows, and then their groups.
struct Band {
  int row, height;
  const Multiplier* multiplier;
  size_t stride;  // In elements. It is padded, to keep rows out of one cache set.
  size_t groups_at, bytes;

  Band(int row, int height, const Multiplier* multiplier, const Matrix& matrix)
      : row(row),
        height(height),
        multiplier(multiplier),
        stride(round_up(matrix.inputs, 32) + kLine / element_bytes(multiplier)),
        groups_at(round_up(height, multiplier ? multiplier->rows : 1) * stride *
                  element_bytes(multiplier)),
        bytes(groups_at + round_up(height * matrix.groups.count * sizeof(HeldGroup), kLine)) {}

  int panels_together(const Matrix& matrix) const {
    if (multiplier || matrix.coding) return kTilePanels;
    if (!matrix.escapes) return panels_for(height);
    return height <= kCompactRows ? compact_panels_for(height) : panels_for(height - kCompactRows);
  }

  bf16* start_of(int r, char* held) const {
    return reinterpret_cast<bf16*>(held + r * stride * element_bytes(multiplier));
  }

  // Takes in row `r`. If it is not on its grids, it may already lie at its start, and `buffer` must
  // have room for it. Arithmetic 1 has no grids.
  void hold(int r, const bf16* from, bool on_grids, const Matrix& matrix, char* held,
            bf16* buffer) const {
    const Groups grids = matrix.grids;
    bf16* own = multiplier ? start_of(r, held) : buffer;
    if (grids.count && !on_grids) to_listed_grids(from, own, grids), from = own;
    if (!multiplier)
      return copy_inputs(from, matrix.inputs, reinterpret_cast<Input*>(start_of(r, held)));
    if (from != own) __builtin_memcpy(own, from, matrix.inputs * sizeof(bf16));
    HeldGroup* groups = reinterpret_cast<HeldGroup*>(held + groups_at);
    const auto excess_of = multiplier->excess_of;
    const int32_t* cuts = matrix.groups.borders;
    const float of_codes = matrix.coding ? unit_of_codes(matrix.coding->values) : 1;
    for (int g = 0, group = 0; multiplier->to_integers && g < grids.count; ++g) {
      const int begin = grids.borders[g], end = grids.borders[g + 1];
      const float unit = multiplier->to_integers(own + begin, end - begin) * of_codes;
      for (; cuts[group] < end; ++group) {
        const int at = cuts[group], count = cuts[group + 1] - at;
        groups[group * height + r] = {unit, excess_of ? excess_of(own + at, count) : 0};
      }
    }
  }

  // These rows by `count` panels. The calling thread must be the one that runs it.
  Patch patch(const Matrix& matrix, const char* held, int panel, int count, const uint32_t* after,
              Room& room) const {
    if (multiplier && multiplier->open) multiplier->open();
    const int pairs = matrix.inputs / 2;
    Chains chains{reinterpret_cast<const Input*>(held),
                  stride,
                  height,
                  panel_of(matrix, panel),
                  matrix.panel_stride,
                  count,
                  pairs,
                  room.results,
                  size_t(count * kPanel),
                  false};
    // A few rows prefetch within their own panels, and more rows prefetch the next ones.
    const int abreast = min(panels_for(height), count), near = kNear / max(abreast, 2);
    const bool streaming = height <= kTileRows;
    const Upcoming own = laid_out_as(chains, chains.w), next = laid_out_as(chains, after);
    chains.ahead = streaming ? own.from(near) : abreast == count ? next : own.from(0, abreast);
    return {row,
            panel * kPanel,
            count * kPanel,
            chains,
            next,
            streaming && abreast == count ? max(pairs - near, 0) : pairs,
            matrix,
            multiplier,
            reinterpret_cast<const HeldGroup*>(held + groups_at),
            &room,
            room.results + height * count * kPanel};
  }
};

// A thread's scratch: this, then a band, and then room for one row of bf16.
struct Workspace {
  alignas(64) int row_held;  // The band's first.
  Room room;

  static Workspace& of(Pool& pool, int thread) {
    return *static_cast<Workspace*>(pool.scratch(thread));
  }

  static void reserve(Pool& pool, size_t band_bytes, int inputs) {
    pool.reserve(sizeof(Workspace) + band_bytes + inputs * sizeof(bf16));
    for (int thread = 0; thread < pool.threads(); ++thread) of(pool, thread).row_held = -1;
  }

  char* held() { return reinterpret_cast<char*>(this + 1); }
  bf16* buffer(size_t band_bytes) { return reinterpret_cast<bf16*>(held() + band_bytes); }
};

struct Rows {
  const bf16* x;
  int count;
  bool on_grids;
};

template <class Body>
void for_patches(const Context& context, Rows all, const Matrix& matrix, int panels,
                 int panels_together, Body body) {
  const int rows = all.count;
  if (rows == 0 || panels == 0) return;
  Pool& pool = context.pool;
  const Multiplier* multiplier = context.multiplier_for(rows, matrix.coding);
  const Band whole(0, band_rows(rows, matrix.inputs, multiplier), multiplier, matrix);
  int together = max(whole.panels_together(matrix), panels_together);
  // A small product is cut finer, or the threads would end far apart.
  const int bands = ceil_div(rows, whole.height);
  const int64_t coarse = int64_t(bands) * ceil_div(panels, together);
  if (together > 2 && coarse < 8 * pool.threads() && coarse % pool.threads()) together = 2;
  const int across = ceil_div(panels, together);

  Workspace::reserve(pool, whole.bytes, matrix.inputs);
  pool.read_ahead(panel_of(matrix, panels));  // Matrices lie in order of use.
  pool.run(int64_t(bands) * across, [&](int task, int thread) {
    Workspace& space = Workspace::of(pool, thread);
    const int row = task / across * whole.height;
    const Band band =
        bands == 1 ? whole : Band(row, min(whole.height, rows - row), multiplier, matrix);
    if (space.row_held != row) {
      for (int r = 0; r < band.height; ++r)
        band.hold(r, all.x + size_t(row + r) * matrix.inputs, all.on_grids, matrix, space.held(),
                  space.buffer(whole.bytes));
      space.row_held = row;
    }
    const int panel = task % across * together, count = min(together, panels - panel);
    body(band.patch(matrix, space.held(), panel, count, panel_of(matrix, panel + count),
                    space.room));
  });
}

}  // namespace
}  // namespace lockstep
