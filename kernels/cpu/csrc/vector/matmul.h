// The three matmuls. They share the work out alike, and differ in what becomes of a chain's result.
#pragma once

#include "chains.h"
#include "functions.h"

namespace lockstep {
namespace {

constexpr int kNear = 32;  // How many lines a few rows prefetch ahead, over all of a tile's panels.
constexpr int kPatchRows = 32 * kTileRows;
constexpr int kPatchWidth = kTilePanels * kPanel;

// One task of a matmul: some rows by a few panels.
struct Patch {
  int row;
  int column;
  int width;
  Chains chains;  // Over all the inputs, into a buffer of the thread's own.
  int turn;       // From this pair on, the prefetching is in the next task's panels.

  // Runs the chains over some of the pairs.
  void run(int begin, int end) const {
    Chains part = chains;
    for (int from = begin; from < end; from += part.pairs, part.resume = true) {
      part.pairs = (from < turn ? min(turn, end) : end) - from;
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
inline int band_rows(int rows, int inputs) {
  const int fit = (256 << 10) / (inputs * int(sizeof(Input))) / kTileRows * kTileRows;
  const int most = min(max(fit, 8 * kTileRows), kPatchRows);
  return min(rows, round_up(ceil_div(rows, ceil_div(rows, most)), kTileRows));
}

template <class Body>
void for_patches(Pool& pool, const bf16* x, int rows, const Matrix& matrix, int panels,
                 int panels_together, Body body) {
  if (rows == 0 || panels == 0) return;
  const int inputs = matrix.inputs, band = band_rows(rows, inputs);
  int together = max(panels_for(band), panels_together);
  // A small product is cut finer, or the threads would end far apart.
  const int bands = ceil_div(rows, band);
  const int64_t coarse = int64_t(bands) * ceil_div(panels, together);
  if (together > 2 && coarse < 8 * pool.threads() && coarse % pool.threads()) together = 2;
  const int groups = ceil_div(panels, together);
  const size_t panel_stride = size_t(inputs / 2) * kPanel;
  // The padding keeps rows of a power-of-two size out of one cache set.
  const size_t x_stride = round_up(inputs, 32) + 64 / sizeof(Input);

  struct Workspace {
    alignas(64) int band_held;
    alignas(64) float results[kPatchRows * kPatchWidth];
  };
  pool.reserve(sizeof(Workspace) + band * x_stride * sizeof(Input));
  for (int thread = 0; thread < pool.threads(); ++thread)
    static_cast<Workspace*>(pool.scratch(thread))->band_held = -1;

  pool.read_ahead(matrix.panels + panels * panel_stride);  // Matrices lie in order of use.
  pool.run(int64_t(bands) * groups, [&](int task, int thread) {
    Workspace* space = static_cast<Workspace*>(pool.scratch(thread));
    Input* held = reinterpret_cast<Input*>(space + 1);
    const int row = task / groups * band, height = min(band, rows - row);
    if (space->band_held != row) {
      for (int r = 0; r < height; ++r)
        copy_inputs(x + size_t(row + r) * inputs, inputs, held + r * x_stride);
      space->band_held = row;
    }
    const int panel = task % groups * together, count = min(together, panels - panel);
    const uint32_t* w = matrix.panels + panel * panel_stride;
    // A few rows prefetch within their own panels, and more rows prefetch the next ones.
    const int abreast = min(panels_for(height), count), near = kNear / max(abreast, 2);
    const bool streaming = height <= kTileRows;
    body(Patch{row, panel * kPanel, count * kPanel,
               Chains{held, x_stride, height, w, panel_stride, count, inputs / 2, space->results,
                      size_t(count * kPanel), false,
                      streaming ? w + near * kPanel : w + abreast * panel_stride},
               streaming && abreast == count ? max(inputs / 2 - near, 0) : inputs / 2});
  });
}

// Runs the chains over all the inputs, and adds the bias if there is one.
inline void run_biased(const Patch& patch, const float* bias) {
  patch.run(0, patch.chains.pairs);
  if (!bias) return;
  for (int r = 0; r < patch.chains.rows; ++r)
    for (int i = 0; i < patch.width; i += kLanes) {
      float* at = patch.chains.out + r * patch.width + i;
      store(at, load<Floats>(at) + load<Floats>(bias + patch.column + i));
    }
}

void matmul(Pool& pool, const Matmul& op) {
  const int outputs = op.matrix.outputs;
  for_patches(pool, op.x, op.rows, op.matrix, ceil_div(outputs, kPanel), 1, [&](Patch patch) {
    run_biased(patch, op.matrix.bias);
    const float* results = patch.chains.out;
    const float softcap = op.softcap;
    const int width = patch.width, left = outputs - patch.column;
    for (int r = 0; r < patch.chains.rows; ++r, results += width) {
      float* out = op.out + size_t(patch.row + r) * outputs + patch.column;
      for (int i = 0; i < width; i += kLanes) {
        const Floats v = load<Floats>(results + i);
        store(out + i, softcap ? soft_cap(v, softcap) : v, left - i);
      }
    }
  });
}

// Panels of gates and of ups alternate. Each gate becomes its product with its up.
template <int N>
LOCKSTEP_INLINE void apply_gates(float* results, Activation activation) {
  const auto gate = [&](int i) { return results + i / kPerPanel * kPanel + i * kLanes; };
  Floats v[N];
  LOCKSTEP_EACH(i) v[i] = load<Floats>(gate(i));
  activate(v, activation);
  LOCKSTEP_EACH(i) store(gate(i), v[i] * load<Floats>(gate(i) + kPanel));
}

void gated_matmul(Pool& pool, const GatedMatmul& op) {
  const int outputs = op.matrix.outputs;
  for_patches(pool, op.x, op.rows, op.matrix, 2 * ceil_div(outputs, kPanel), 2, [&](Patch patch) {
    run_biased(patch, op.matrix.bias);
    float* results = patch.chains.out;
    const int width = patch.width, count = patch.chains.rows * width;
    int at = 0;
    for (; at + 2 * kAbreast * kLanes <= count; at += 2 * kAbreast * kLanes)
      apply_gates<kAbreast>(results + at, op.activation);
    for (; at < count; at += 2 * kPanel) apply_gates<kPerPanel>(results + at, op.activation);
    const int left = outputs - patch.column / 2;
    for (int r = 0; r < patch.chains.rows; ++r, results += width) {
      bf16* out = op.out + size_t(patch.row + r) * outputs + patch.column / 2;
      for (int i = 0; i < width / 2; i += kLanes)
        store(out + i, narrow(round_to_bf16(load<Floats>(results + i / kPanel * kPanel + i))),
              left - i);
    }
  });
}

using Words = VectorOf<uint64_t, kLanes / 2>::type;

LOCKSTEP_INLINE Ints out_of_range(Floats v) { return magnitude(v) >= ((127 + 27) << 23); }

LOCKSTEP_INLINE Words to_fixed_point(const float* results) {
  return (Words)(load_doubles(results) + kFixedPoint);
}

// Adds a slice's results to `totals`. One that the integers cannot hold is rare, so it is added
// with the rest, and then taken out again and flagged.
inline void add_slice(const Patch& patch, Words* totals, int64_t* flags, size_t flag_stride) {
  constexpr int kHalf = kLanes / 2;
  float* results = patch.chains.out;
  const int count = patch.chains.rows * patch.width;
  Ints largest = {};
  Words* total = totals;
  for (const float* at = results; at != results + count; at += kPanel)
    LOCKSTEP_UNROLL for (int i = 0; i < kPanel; i += kLanes) {
      const Ints size = magnitude(load<Floats>(at + i));
      largest = size > largest ? size : largest;
      *total++ += to_fixed_point(at + i);
      *total++ += to_fixed_point(at + i + kHalf);
    }
  if (!any(out_of_range((Floats)largest))) return;
  for (int i = 0; i < count; i += kLanes) {
    const Floats v = load<Floats>(results + i);
    if (!any(out_of_range(v))) continue;
    __atomic_store_n(flags + i / patch.width * flag_stride, 1, __ATOMIC_RELAXED);
    for (int at = i; at < i + kLanes; at += kHalf)
      totals[at / kHalf] -= to_fixed_point(results + at);
    store(results + i, out_of_range(v) ? Floats{} : v);
    for (int at = i; at < i + kLanes; at += kHalf)
      totals[at / kHalf] += to_fixed_point(results + at);
  }
}

void exact_matmul(Pool& pool, const ExactMatmul& op) {
  const int outputs = op.matrix.outputs;
  const size_t stride = outputs + kTail;
  for (int r = 0; r < op.rows; ++r) {
    int64_t* tail = op.sums + r * stride + outputs;
    __builtin_memset(tail, 0, kTail * sizeof(int64_t));
    tail[0] = op.flags[r] != 0;
  }
  for_patches(pool, op.x, op.rows, op.matrix, ceil_div(outputs, kPanel), 1, [&](Patch patch) {
    constexpr int kHalf = kLanes / 2;
    const int vectors = patch.chains.rows * patch.width / kHalf;
    int64_t* sums = op.sums + patch.row * stride;
    Words totals[kPatchRows * kPatchWidth / kHalf];
    const Words start = Words{} - op.slices * kFixedPointBits;
    for (int i = 0; i < vectors; ++i) totals[i] = start;
    for (int s = 0; s < op.slices; ++s) {
      // The sums' rows lie far apart, so nothing else would fetch them before they are written.
      for (int r = s; r < patch.chains.rows; r += op.slices)
        for (int i = 0; i < patch.width; i += kLine / sizeof(int64_t))
          __builtin_prefetch(sums + r * stride + patch.column + i, 1);
      patch.run(op.borders[s] / 2, op.borders[s + 1] / 2);
      add_slice(patch, totals, sums + outputs, stride);
    }
    const Words* total = totals;
    const int width = patch.width, left = outputs - patch.column;
    for (int r = 0; r < patch.chains.rows; ++r) {
      int64_t* out = sums + r * stride + patch.column;
      for (int i = 0; i < width; i += kHalf) store(out + i, *total++, left - i);
    }
  });
}

}  // namespace
}  // namespace lockstep
