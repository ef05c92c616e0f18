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
  Chains chains;         // Over all the inputs, into a buffer of the thread's own.
  const uint32_t* next;  // The next task's panels.
  int turn;              // From this pair on, the prefetching is in those.
  Groups groups;         // None in arithmetic 1.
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
                            next + first * kPanel});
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
      part.ahead = from < turn ? chains.ahead + from * kPanel : next + (from - turn) * kPanel;
      run_chains(part);
    }
  }
};

inline const uint32_t* panel_of(const Matrix& matrix, int panel) {
  return matrix.panels + size_t(panel) * (matrix.inputs / 2) * kPanel;
}

inline int element_bytes(const Multiplier* multiplier) {
  return multiplier ? sizeof(bf16) : sizeof(Input);
}

// Rows go in bands whose inputs stay in the second-level cache while the weights stream past.
inline int band_rows(int rows, int inputs, const Multiplier* multiplier) {
  const int tile_rows = multiplier ? multiplier->rows : kTileRows;
  const int fit = (256 << 10) / (inputs * element_bytes(multiplier)) / tile_rows * tile_rows;
  const int most = min(max(fit, round_up(8 * kTileRows, tile_rows)), kPatchRows);
  return min(rows, round_up(ceil_div(rows, ceil_div(rows, most)), tile_rows));
}

// Some of a matmul's rows, and the form in which they are held: the rows, and then their units.
struct Band {
  int row, height;
  const Multiplier* multiplier;
  size_t
      stride;  // In elements. Its padding keeps rows of a power-of-two size out of one cache set.
  size_t units_at, bytes;

  Band(int row, int height, const Multiplier* multiplier, const Matrix& matrix)
      : row(row),
        height(height),
        multiplier(multiplier),
        stride(round_up(matrix.inputs, 32) + kLine / element_bytes(multiplier)),
        units_at(round_up(height, multiplier ? multiplier->rows : 1) * stride *
                 element_bytes(multiplier)),
        bytes(units_at + round_up(height * matrix.groups.count * sizeof(float), kLine)) {}

  int panels_together() const { return multiplier ? kTilePanels : panels_for(height); }

  bf16* start_of(int r, char* held) const {
    return reinterpret_cast<bf16*>(held + r * stride * element_bytes(multiplier));
  }

  // Takes in row `r`. If it is not on its grids, it may already lie at its start, and `buffer` must
  // have room for it. Arithmetic 1 has no grids.
  void hold(int r, const bf16* from, bool on_grids, const Matrix& matrix, char* held,
            bf16* buffer) const {
    const Groups groups = matrix.groups;
    bf16* own = multiplier ? start_of(r, held) : buffer;
    if (groups.count && !on_grids) to_listed_grids(from, own, groups), from = own;
    if (!multiplier)
      return copy_inputs(from, matrix.inputs, reinterpret_cast<Input*>(start_of(r, held)));
    if (from != own) __builtin_memcpy(own, from, matrix.inputs * sizeof(bf16));
    float* units = reinterpret_cast<float*>(held + units_at);
    for (int g = 0; multiplier->to_integers && g < groups.count; ++g)
      units[g * height + r] = multiplier->to_integers(own + groups.borders[g],
                                                      groups.borders[g + 1] - groups.borders[g]);
  }

  // These rows by `count` panels. The calling thread must be the one that runs it.
  Patch patch(const Matrix& matrix, const char* held, int panel, int count, const uint32_t* next,
              float* results) const {
    if (multiplier && multiplier->open) multiplier->open();
    const int pairs = matrix.inputs / 2;
    const size_t panel_stride = size_t(pairs) * kPanel;
    const uint32_t* w = panel_of(matrix, panel);
    // A few rows prefetch within their own panels, and more rows prefetch the next ones.
    const int abreast = min(panels_for(height), count), near = kNear / max(abreast, 2);
    const bool streaming = height <= kTileRows;
    const uint32_t* ahead = streaming          ? w + near * kPanel
                            : abreast == count ? next
                                               : w + abreast * panel_stride;
    return {row,
            panel * kPanel,
            count * kPanel,
            Chains{reinterpret_cast<const Input*>(held), stride, height, w, panel_stride, count,
                   pairs, results, size_t(count * kPanel), false, ahead},
            next,
            streaming && abreast == count ? max(pairs - near, 0) : pairs,
            matrix.groups,
            multiplier,
            reinterpret_cast<const float*>(held + units_at),
            results + height * count * kPanel};
  }
};

// A thread's scratch: this, then a band, and then room for one row of bf16.
struct Workspace {
  alignas(64) int row_held;  // The band's first.
  alignas(64) float results[3 * kPatchRows * kPatchWidth];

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
  const Multiplier* multiplier = context.multiplier_for(rows);
  const Band whole(0, band_rows(rows, matrix.inputs, multiplier), multiplier, matrix);
  int together = max(whole.panels_together(), panels_together);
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
                    space.results));
  });
}

}  // namespace
}  // namespace lockstep
