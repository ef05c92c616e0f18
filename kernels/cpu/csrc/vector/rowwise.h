// Kernels that treat each row alone: the residual with its norm, and rotary with the cache write.
#pragma once

#include "functions.h"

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
inline void from_fixed_point(const int64_t* sums, int width, float* out) {
  uint64_t large = 0;
  for (int i = 0; i < width; ++i) {
    large |= (uint64_t(sums[i]) + (uint64_t(1) << 51)) >> 52;
    out[i] = float(__builtin_bit_cast(double, sums[i] + kFixedPointBits) - kFixedPoint);
  }
  if (large)
    for (int i = 0; i < width; ++i) out[i] = float(sums[i]) * 0x1p-24f;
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

void add_norm(Pool& pool, const AddNorm& op) {
  const int width = op.width;
  for_rows(pool, op.rows, width, [&](size_t row, float* buffer) {
    float* residual = op.residual + row * width;
    if (op.sums) {
      const int64_t* sums = op.sums + row * (width + kTail);
      op.flags[row] |= sums[width] != 0;
      prefetch(residual, width);
      from_fixed_point(sums, width, buffer);
      prefetch(sums + width + kTail, width + kTail);
      if (op.bias)
        for (int i = 0; i < width; ++i) buffer[i] += op.bias[i];
      if (op.post_norm) normalise(buffer, width, op.post_norm, op.eps, buffer);
      op.checksums[row] = op.checksums[row] * 31 + add_to_residual(residual, buffer, width);
    }
    normalise(residual, width, op.weight, op.eps, buffer);
    for (int i = 0; i < width; i += kLanes)
      store(op.out + row * width + i, narrow(round_to_bf16(load<Floats>(buffer + i, width - i))),
            width - i);
  });
}

// Element i turns with element i + size / 2.
inline void rotate(const float* x, const float* angles, int size, float* out) {
  const int half = size / 2;
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const Floats a = load<Floats>(x + i, left), b = load<Floats>(x + half + i, left);
    const Floats cos = load<Floats>(angles + i, left), sin = load<Floats>(angles + half + i, left);
    store(out + i, a * cos - b * sin, left);
    store(out + half + i, b * cos + a * sin, left);
  }
}

// Rounds part of a key or value. What is not finite becomes zero, since a zero probability would
// not mask it, and is marked in `bad`.
LOCKSTEP_INLINE Bits round_for_cache(const float* x, int left, Ints& bad) {
  const Floats v = round_to_bf16(load<Floats>(x, left));
  bad |= not_finite(v);
  return not_finite(v) ? Bits{} : (Bits)v;
}

inline size_t half_block(const Cache& cache) { return kBlock * round_up(cache.head_dim, kPanel); }

inline bf16* keys_of(const Cache& cache, int block, int head) {
  return cache.data + (size_t(block) * cache.heads + head) * 2 * half_block(cache);
}

inline bf16* values_of(const Cache& cache, int block, int head) {
  return keys_of(cache, block, head) + half_block(cache);
}

void rotate_and_cache(Pool& pool, const RotateAndCache& op) {
  const int size = op.cache.head_dim, kv_heads = op.cache.heads;
  const int width = (op.heads + 2 * kv_heads) * size;
  for_rows(pool, op.rows, width, [&](size_t row, float* buffer) {
    const float* x = op.qkv + row * width;
    const auto turn = [&](int head, const float* norm) {
      prefetch(x + width + head * size, size);
      if (norm) normalise(x + head * size, size, norm, op.eps, buffer);
      rotate(norm ? buffer : x + head * size, op.angles + row * size, size, buffer);
    };
    for (int head = 0; head < op.heads; ++head) {
      turn(head, op.query_norm);
      bf16* query = op.queries + (row * op.heads + head) * size;
      for (int i = 0; i < size; i += kLanes)
        store(query + i, narrow(round_to_bf16(load<Floats>(buffer + i, size - i))), size - i);
    }
    const int slot = op.slots[row], block = slot / kBlock, at = slot % kBlock;
    // Two positions' values share each word, so an even position writes the next one's too, or
    // else clears the stale half.
    const bool odd = at % 2, written = odd && row > 0 && op.slots[row - 1] == slot - 1;
    const bool with_next = !odd && int(row) + 1 < op.rows && op.slots[row + 1] == slot + 1;
    bf16* rounded = reinterpret_cast<bf16*>(buffer + size);
    Ints bad = {}, bad_in_next = {};
    for (int head = 0; head < kv_heads; ++head) {
      turn(op.heads + head, op.key_norm);
      for (int i = 0; i < size; i += kLanes)
        store(rounded + i, narrow((Floats)round_for_cache(buffer + i, size - i, bad)), size - i);
      bf16* key = keys_of(op.cache, block, head) + at / kPanel * kPanel * size + at % kPanel * 2;
      for (int i = 0; i < size; i += 2) __builtin_memcpy(key + i * kPanel, rounded + i, 4);

      const float* value = x + (op.heads + kv_heads + head) * size;
      bf16* pairs = values_of(op.cache, block, head) + at / 2 * 2 * kPanel;
      for (int i = 0; i < size; i += kLanes) {
        const Bits own = round_for_cache(value + i, size - i, bad);
        if (written) continue;
        bf16* to = pairs + i / kPanel * kPanel * kBlock + i % kPanel * 2;
        const Bits next =
            with_next ? round_for_cache(value + width + i, size - i, bad_in_next) : Bits{};
        store(to, odd ? own | (load<Bits>(to) & 0xFFFF) : next | own >> 16);
      }
    }
    op.flags[row] |= any(bad);
  });
}

}  // namespace
}  // namespace lockstep
