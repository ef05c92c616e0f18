// Work on each row alone, and the kernels that normalise rows.
#pragma once

#include "functions.h"
#include "grids.h"

namespace lockstep {
namespace {

// Calls `body(row, buffer)` for each row, in tasks that are worth handing to another thread.
template <class Body>
void for_rows(Pool& pool, int rows, int width, Body body) {
  const int together = ceil_div(8192, width);
  pool.reserve(width * sizeof(float));
  pool.run(ceil_div(rows, together), [&](int task, int thread) {
    for (int row = task * together; row < min(rows, (task + 1) * together); ++row)
      body(size_t(row), static_cast<float*>(pool.scratch(thread)));
  });
}

// The processor's own prefetching stops at each page, and a row is about a page.
template <class T>
LOCKSTEP_INLINE void prefetch(const T* from, int count) {
  for (int i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(from + i);
}

// With one rounding. Most instruction sets have no vector form of that, but they have for a double,
// which holds any likely sum exactly.
inline void from_fixed_point(FixedPoint point, const int64_t* sums, int width, float* out) {
  uint64_t large = 0;
  for (int i = 0; i < width; ++i) {
    large |= (uint64_t(sums[i]) + (uint64_t(1) << 51)) >> 52;
    out[i] = float(__builtin_bit_cast(double, sums[i] + point.bits) - point.magic);
  }
  if (large)
    for (int i = 0; i < width; ++i) out[i] = float(sums[i]) * point.unit;
}

// Adds to the residual, and returns a sum of its bits before and after. That sum lets the rank
// check see a flipped bit even if a later addition rounds it away.
inline uint32_t add_to_residual(float* residual, const float* delta, int width) {
  Bits sum = {};
  for (int i = 0; i < width; i += kLanes) {
    const Floats before = load<Floats>(residual + i, width - i);
    const Floats after = before + load<Floats>(delta + i, width - i);
    store(residual + i, after, width - i);
    // Processors differ in the NaN they make.
    sum += not_finite(after) ? Bits{} : (Bits)before + 2 * (Bits)after;
  }
  uint32_t total = 0;
  for (int i = 0; i < kLanes; ++i) total += sum[i];
  return total;
}

void add_norm(const Context& context, const AddNorm& op) {
  const int width = op.width, version = context.version;
  for_rows(context.pool, op.rows, width, [&](size_t row, float* buffer) {
    float* residual = op.residual + row * width;
    if (op.sums) {
      const int64_t* sums = op.sums + row * (width + kTail);
      op.flags[row] |= sums[width] != 0;
      prefetch(residual, width);
      from_fixed_point(FixedPoint(version), sums, width, buffer);
      prefetch(sums + width + kTail, width + kTail);
      if (op.bias)
        for (int i = 0; i < width; ++i) buffer[i] += op.bias[i];
      if (op.post_norm) normalise(version, buffer, width, op.post_norm, op.eps, buffer);
      if (op.outer_norm) {
        for (int i = 0; i < width; ++i) buffer[i] += op.side[row * width + i];
        normalise(version, buffer, width, op.outer_norm, op.eps, buffer);
      }
      if (op.side && !op.outer_norm)
        __builtin_memcpy(op.side + row * width, buffer, width * sizeof(float));
      else
        op.checksums[row] = op.checksums[row] * 31 + add_to_residual(residual, buffer, width);
      if (op.scale)
        for (int i = 0; i < width; ++i) residual[i] *= *op.scale;
    }
    if (op.weight) normalise(version, residual, width, op.weight, op.eps, buffer);
    const float* result = op.weight ? buffer : residual;
    for (int i = 0; i < width; i += kLanes)
      store(op.out + row * width + i, narrow(round_to_bf16(load<Floats>(result + i, width - i))),
            width - i);
    if (version == 2) to_even_grids(op.out + row * width, width, kGroup);
  });
}

void gated(const Context& context, const Gated& op) {
  for_rows(context.pool, op.rows, op.width, [&](size_t row, float*) {
    for (int i = 0; i < op.width; i += kLanes) {
      const size_t at = row * op.width + i;
      const int left = op.width - i;
      Floats gate[] = {load<Floats>(op.gates + at, left)};
      if (op.gate.activation == Activation::kSigmoid)
        gate[0] = sigmoid(gate[0]);
      else
        activate(gate, op.gate);
      Floats value = widen(load<Halves>(op.values + row * op.values_stride + i, left));
      if (op.added) value += load<Floats>(op.added + at, left) * op.scale;
      store(op.out + at, narrow(round_to_bf16(gate[0] * value)), left);
    }
  });
}

void norm_across_heads(const Context& context, const NormAcrossHeads& op) {
  const int width = op.norms[0].width + op.norms[1].width + op.values;
  const int kept = op.norms[0].kept + op.norms[1].kept + op.values;
  for_rows(context.pool, op.rows, width, [&](size_t row, float* buffer) {
    const float* x = op.qkv + row * width;
    float* out = op.out + row * kept;
    for (const WideNorm& norm : op.norms) {
      normalise(context.version, x, norm.width, norm.weight, op.eps, buffer);
      __builtin_memcpy(out, buffer + norm.first, norm.kept * sizeof(float));
      x += norm.width, out += norm.kept;
    }
    __builtin_memcpy(out, x, op.values * sizeof(float));
  });
}

}  // namespace
}  // namespace lockstep
