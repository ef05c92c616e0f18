// The three matmuls. They share the work out alike, and differ in what becomes of a dot product.
#pragma once

#include "../functions.h"
#include "bands.h"

namespace lockstep {
namespace {

inline void add_bias(const Patch& patch, const float* bias) {
  for (int r = 0; r < patch.chains.rows; ++r)
    for (int i = 0; i < patch.width; i += kLanes) {
      float* at = patch.chains.out + r * patch.width + i;
      store(at, load<Floats>(at) + load<Floats>(bias + patch.column + i));
    }
}

// Takes the dot products of each `span` inputs and adds them up, and then the bias if there is one.
inline void run_biased(const Patch& patch, int span, const float* bias) {
  const int inputs = 2 * patch.chains.pairs;
  float *results = patch.chains.out, *later = patch.spare + patch.size();
  for (int at = 0, group = 0; at < inputs; at += span) {
    patch.dot(at, min(at + span, inputs), group, at ? later : results);
    for (int i = 0; at && i < patch.size(); i += kLanes)
      store(results + i, load<Floats>(results + i) + load<Floats>(later + i));
  }
  if (bias) add_bias(patch, bias);
}

void matmul(const Context& context, const Matmul& op) {
  const int outputs = op.matrix.outputs;
  const int span = context.version == 1 ? op.matrix.inputs : kSpan;
  const Rows rows{op.x, op.rows, true};
  for_patches(context, rows, op.matrix, ceil_div(outputs, kPanel), 1, [&](const Patch& patch) {
    run_biased(patch, span, op.matrix.bias);
    const float* results = patch.chains.out;
    const float softcap = op.softcap;
    const int width = patch.width, left = outputs - patch.column;
    for (int r = 0; r < patch.chains.rows; ++r, results += width) {
      float* out = op.out + size_t(patch.row + r) * outputs + patch.column;
      for (int i = 0; i < width; i += kLanes) {
        const Floats v = load<Floats>(results + i) + 0.0f;  // Spans are added to +0.
        store(out + i, softcap ? soft_cap(v, softcap) : v, left - i);
      }
    }
  });
}

// Panels of gates and of ups alternate. Each gate becomes its product with its up.
template <int N>
LOCKSTEP_INLINE void apply_gates(float* results, const Gate& kind) {
  const auto gate = [&](int i) { return results + i / kPerPanel * kPanel + i * kLanes; };
  Floats v[N];
  LOCKSTEP_EACH(i) v[i] = load<Floats>(gate(i));
  activate(v, kind);
  if (kind.activation == Activation::kClamped) LOCKSTEP_EACH(i)
  store(gate(i) + kPanel, clamped_up(load<Floats>(gate(i) + kPanel), kind.limit));
  LOCKSTEP_EACH(i) store(gate(i), v[i] * load<Floats>(gate(i) + kPanel));
}

// `out_of(r)` is where the patch's row `r` starts, of `outputs` in all.
template <class OutOf>
LOCKSTEP_INLINE void run_gated(const Patch& patch, const float* bias, Gate gate, int outputs,
                               OutOf out_of) {
  run_biased(patch, 2 * patch.chains.pairs, bias);
  float* results = patch.chains.out;
  const int width = patch.width, count = patch.chains.rows * width;
  int at = 0;
  for (; at + 2 * kAbreast * kLanes <= count; at += 2 * kAbreast * kLanes)
    apply_gates<kAbreast>(results + at, gate);
  for (; at < count; at += 2 * kPanel) apply_gates<kPerPanel>(results + at, gate);
  const int left = outputs - patch.column / 2;
  for (int r = 0; r < patch.chains.rows; ++r, results += width) {
    bf16* out = out_of(r) + patch.column / 2;
    for (int i = 0; i < width / 2; i += kLanes)
      store(out + i, narrow(round_to_bf16(load<Floats>(results + i / kPanel * kPanel + i))),
            left - i);
  }
}

void gated_matmul(const Context& context, const GatedMatmul& op) {
  const int outputs = op.matrix.outputs;
  const Rows rows{op.x, op.rows, true};
  for_patches(context, rows, op.matrix, 2 * ceil_div(outputs, kPanel), 2, [&](const Patch& patch) {
    run_gated(patch, op.matrix.bias, op.gate, outputs,
              [&](int r) { return op.out + size_t(patch.row + r) * outputs; });
  });
}

using Words = VectorOf<uint64_t, kLanes / 2>::type;

LOCKSTEP_INLINE Ints out_of_range(Floats v) { return magnitude(v) >= ((127 + 27) << 23); }

// Adds a slice's results to `totals`. One that the integers cannot hold is rare, so it is added
// with the rest, and then taken out again and flagged.
template <class FlagOf>
void add_slice(const Patch& patch, double magic, Words* totals, FlagOf flag_of) {
  constexpr int kHalf = kLanes / 2;
  const auto to_fixed_point = [=](const float* at) { return (Words)(load_doubles(at) + magic); };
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
    __atomic_store_n(flag_of(i / patch.width), 1, __ATOMIC_RELAXED);
    for (int at = i; at < i + kLanes; at += kHalf)
      totals[at / kHalf] -= to_fixed_point(results + at);
    store(results + i, out_of_range(v) ? Floats{} : v);
    for (int at = i; at < i + kLanes; at += kHalf)
      totals[at / kHalf] += to_fixed_point(results + at);
  }
}

// Arithmetic 2's unit is coarse enough for most results to be added as 32-bit integers, which takes
// a third of the instructions. Adds a slice's results to `totals` if all of them are that small.
inline bool add_small_slice(const Patch& patch, float unit, int slices, Ints* totals) {
  const float scale = 1 / unit;
  const int32_t bound = bits_of(0x1p+30f / slices * unit);
  const float* results = patch.chains.out;
  const int vectors = patch.size() / kLanes;
  const auto fixed = [=](int i) {
    return nearest_integers(load<Floats>(results + i * kLanes) * scale);
  };
  Ints largest = {};
  for (int i = 0; i < vectors; ++i) {
    const Ints size = magnitude(load<Floats>(results + i * kLanes));
    largest = size > largest ? size : largest;
    totals[i] = (Ints)((Bits)totals[i] + (Bits)fixed(i));
  }
  if (!any(largest > bound)) return true;
  for (int i = 0; i < vectors; ++i) totals[i] = (Ints)((Bits)totals[i] - (Bits)fixed(i));
  return false;
}

inline void start_tails(int64_t* sums, int rows, int outputs, const int32_t* flags) {
  for (int r = 0; r < rows; ++r) {
    int64_t* tail = sums + size_t(r) * (outputs + kTail) + outputs;
    __builtin_memset(tail, 0, kTail * sizeof(int64_t));
    tail[0] = flags[r] != 0;
  }
}

// Turns each slice's results into integers, once `finish(slice)` has had them. Their total is
// stored in, or added to, the sums of the patch's row `r`, which start at `sums_of(r)`.
template <bool Adding, class SumsOf, class Finish>
void sum_slices(const Patch& patch, int version, const int32_t* borders, int slices, int outputs,
                SumsOf sums_of, Finish finish) {
  constexpr int kHalf = kLanes / 2;
  const FixedPoint point(version);
  const int vectors = patch.chains.rows * patch.width / kHalf;
  // Each slice goes into one of these. The wide ones are set up when a slice first needs them.
  Ints small[kPatchRows * kPatchWidth / kLanes];
  Words totals[kPatchRows * kPatchWidth / kHalf];
  const bool try_small = version == 2;
  for (int i = 0; try_small && i < vectors / 2; ++i) small[i] = Ints{};
  int wide = 0;
  for (int s = 0, group = 0; s < slices; ++s) {
    // The sums' rows lie far apart, so nothing else would fetch them before they are written.
    for (int r = s; r < patch.chains.rows; r += slices)
      for (int i = 0; i < patch.width; i += kLine / sizeof(int64_t))
        __builtin_prefetch(sums_of(r) + patch.column + i, 1);
    patch.dot(borders[s], borders[s + 1], group, patch.chains.out);
    finish(s);
    if (try_small && add_small_slice(patch, point.unit, slices, small)) continue;
    for (int i = 0; !wide && i < vectors; ++i) totals[i] = Words{};
    add_slice(patch, point.magic, totals, [&](int r) { return sums_of(r) + outputs; });
    ++wide;
  }
  using Half = VectorOf<int32_t, kHalf>::type;
  using Longs = VectorOf<int64_t, kHalf>::type;
  const int32_t* halves = reinterpret_cast<const int32_t*>(small);
  const int width = patch.width, left = outputs - patch.column;
  for (int r = 0, at = 0; r < patch.chains.rows; ++r) {
    int64_t* out = sums_of(r) + patch.column;
    for (int i = 0; i < width; i += kHalf, ++at) {
      Words total = wide ? totals[at] - wide * point.bits : Words{};
      if (try_small)
        total += (Words) __builtin_convertvector(load<Half>(halves + at * kHalf), Longs);
      store(out + i, Adding ? total + load<Words>(out + i, left - i) : total, left - i);
    }
  }
}

void exact_matmul(const Context& context, const ExactMatmul& op) {
  const int outputs = op.matrix.outputs;
  start_tails(op.sums, op.rows, outputs, op.flags);
  const Rows rows{op.x, op.rows, false};
  for_patches(context, rows, op.matrix, ceil_div(outputs, kPanel), 1, [&](const Patch& patch) {
    const size_t stride = outputs + kTail;
    int64_t* sums = op.sums + patch.row * stride;
    sum_slices<false>(
        patch, context.version, op.borders, op.slices, outputs,
        [=](int r) { return sums + r * stride; }, [](int) {});
  });
}

}  // namespace
}  // namespace lockstep
