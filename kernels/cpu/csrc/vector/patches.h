// Cuts a matmul into tasks, and gives each its dot products in either arithmetic.
#pragma once

#include "chains.h"
#include "grids.h"

namespace lockstep {
namespace {

constexpr int kNear = 32;  // How many lines a few rows prefetch ahead, over all of a tile's panels.
constexpr int kPatchRows = 32 * kTileRows;
constexpr int kPatchWidth = kTilePanels * kPanel;

constexpr struct Ones {
  float values[kPatchRows];
  constexpr Ones() : values() {
    for (float& value : values) value = 1;
  }
} kOnes;

// One task of a matmul: some rows by a few panels.
struct Patch {
  int row;
  int column;
  int width;
  Chains chains;  // Over all the inputs, into a buffer of the thread's own.
  int turn;       // From this pair on, the prefetching is in the next task's panels.
  Groups groups;  // None in arithmetic 1.
  const Multiplier* multiplier;
  const float* units;  // [group][row], if the multiplier takes integers.
  float* spare;        // Room for two more such buffers.

  int size() const { return chains.rows * width; }

  // The dot products over inputs `begin` to `end`. `group` is the one at `begin`, and moves on.
  void dot(int begin, int end, int& group, float* out) const {
    if (!groups.count) return chain(begin / 2, end / 2, out, nullptr);
    if (!multiplier) leading_groups(end, group, out);
    for (int at = groups.borders[group]; at < end; at = groups.borders[++group]) {
      const int first = at / 2, pairs = groups.borders[group + 1] / 2 - first;
      const float* fades = at == begin ? nullptr : kOnes.values;
      if (!multiplier || pairs % multiplier->pairs) {
        chain(first, first + pairs, out, fades);
        continue;
      }
      const uint32_t* w = chains.w + first * kPanel;
      multiplier->multiply({reinterpret_cast<const bf16*>(chains.x) + at, chains.x_stride,
                            units + group * chains.rows, chains.rows, w, chains.panel_stride,
                            chains.panels, pairs, out, chains.out_stride, fades,
                            w + chains.panels * chains.panel_stride});
    }
  }

 private:
  // As many groups as one pass of the tiles can take, if that is several.
  void leading_groups(int end, int& group, float* out) const {
    const int32_t* borders = groups.borders + group;
    int count = 0;
    while (borders[count] < end && borders[count + 1] <= 2 * turn &&
           (borders[count + 1] - borders[count]) % (2 * kLongStride) == 0)
      ++count;
    if (count < 2) return;
    const int first = borders[0] / 2;
    Chains part = chains;
    part.x += borders[0], part.w += first * kPanel, part.ahead += first * kPanel;
    part.pairs = borders[count] / 2 - first, part.out = out, part.groups = {borders, count};
    run_chains(part);
    group += count;
  }

  // One chain over some of the pairs. With `fades`, it is added to `out`.
  void chain(int begin, int end, float* out, const float* fades) const {
    Chains part = chains;
    part.out = fades ? spare : out, part.onto = out - part.out;
    for (int from = begin; from < end; from += part.pairs, part.resume = true) {
      part.pairs = (from < turn ? min(turn, end) : end) - from;
      part.fades = from + part.pairs == end ? fades : nullptr;
      part.x = chains.x + 2 * from;
      part.w = chains.w + from * kPanel;
      part.ahead = from < turn
                       ? chains.ahead + from * kPanel
                       : chains.w + chains.panels * chains.panel_stride + (from - turn) * kPanel;
      run_chains(part);
    }
  }
};

// Rows go in bands whose inputs stay in the second-level cache while the weights stream past.
inline int band_rows(int rows, int row_bytes, int tile_rows) {
  const int fit = (256 << 10) / row_bytes / tile_rows * tile_rows;
  const int most = min(max(fit, round_up(8 * kTileRows, tile_rows)), kPatchRows);
  return min(rows, round_up(ceil_div(rows, ceil_div(rows, most)), tile_rows));
}

// A matmul's rows, and the form in which each thread holds a band of them.
struct Rows {
  const bf16* x;
  int count;
  bool on_grids;  // Already. Arithmetic 1 has no grids, and ignores this.

  // Copies `height` rows to `held`, `stride` elements apart. `buffer` has room for one.
  void hold(int first, int height, const Matrix& matrix, const Multiplier* multiplier, void* held,
            size_t stride, float* units, bf16* buffer) const {
    const Groups groups = matrix.groups;
    for (int r = 0; r < height; ++r) {
      const bf16* from = x + size_t(first + r) * matrix.inputs;
      bf16* own = multiplier ? static_cast<bf16*>(held) + r * stride : buffer;
      if (groups.count && !on_grids) to_listed_grids(from, own, groups), from = own;
      if (!multiplier) {
        copy_inputs(from, matrix.inputs, static_cast<Input*>(held) + r * stride);
        continue;
      }
      if (from != own) __builtin_memcpy(own, from, matrix.inputs * sizeof(bf16));
      for (int g = 0; multiplier->to_integers && g < groups.count; ++g)
        units[g * height + r] = multiplier->to_integers(own + groups.borders[g],
                                                        groups.borders[g + 1] - groups.borders[g]);
    }
  }
};

template <class Body>
void for_patches(const Context& context, Rows all, const Matrix& matrix, int panels,
                 int panels_together, Body body) {
  const int rows = all.count, inputs = matrix.inputs;
  if (rows == 0 || panels == 0) return;
  Pool& pool = context.pool;
  const Multiplier* multiplier = context.multiplier_for(rows);
  const int element = multiplier ? sizeof(bf16) : sizeof(Input);
  const int tile_rows = multiplier ? multiplier->rows : kTileRows;
  const int band = band_rows(rows, inputs * element, tile_rows);
  int together = multiplier ? kTilePanels : max(panels_for(band), panels_together);
  // A small product is cut finer, or the threads would end far apart.
  const int bands = ceil_div(rows, band);
  const int64_t coarse = int64_t(bands) * ceil_div(panels, together);
  if (together > 2 && coarse < 8 * pool.threads() && coarse % pool.threads()) together = 2;
  const int across = ceil_div(panels, together);
  const size_t panel_stride = size_t(inputs / 2) * kPanel;
  // The padding keeps rows of a power-of-two size out of one cache set.
  const size_t x_stride = round_up(inputs, 32) + 64 / element;

  struct Workspace {
    alignas(64) int band_held;
    alignas(64) float results[3 * kPatchRows * kPatchWidth];
  };
  const size_t held_bytes = round_up(band, tile_rows) * x_stride * element;
  const size_t unit_count = size_t(band) * matrix.groups.count;
  pool.reserve(sizeof(Workspace) + held_bytes + unit_count * sizeof(float) + inputs * sizeof(bf16));
  for (int thread = 0; thread < pool.threads(); ++thread)
    static_cast<Workspace*>(pool.scratch(thread))->band_held = -1;

  pool.read_ahead(matrix.panels + panels * panel_stride);  // Matrices lie in order of use.
  pool.run(int64_t(bands) * across, [&](int task, int thread) {
    Workspace* space = static_cast<Workspace*>(pool.scratch(thread));
    Input* held = reinterpret_cast<Input*>(space + 1);
    float* units = reinterpret_cast<float*>(held + held_bytes / sizeof(Input));
    const int row = task / across * band, height = min(band, rows - row);
    if (space->band_held != row) {
      all.hold(row, height, matrix, multiplier, held, x_stride, units,
               reinterpret_cast<bf16*>(units + unit_count));
      space->band_held = row;
    }
    if (multiplier && multiplier->open) multiplier->open();
    const int panel = task % across * together, count = min(together, panels - panel);
    const uint32_t* w = matrix.panels + panel * panel_stride;
    // A few rows prefetch within their own panels, and more rows prefetch the next ones.
    const int abreast = min(panels_for(height), count), near = kNear / max(abreast, 2);
    const bool streaming = height <= kTileRows;
    body(Patch{row, panel * kPanel, count * kPanel,
               Chains{held, x_stride, height, w, panel_stride, count, inputs / 2, space->results,
                      size_t(count * kPanel), false,
                      streaming ? w + near * kPanel : w + abreast * panel_stride},
               streaming && abreast == count ? max(inputs / 2 - near, 0) : inputs / 2,
               matrix.groups, multiplier, units, space->results + height * count * kPanel});
  });
}

}  // namespace
}  // namespace lockstep
