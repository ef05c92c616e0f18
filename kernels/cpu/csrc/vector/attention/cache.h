// The KV cache's layout, and the kernel that turns queries and keys and writes to it.
#pragma once

#include "../rowwise.h"

namespace lockstep {
namespace {

inline size_t half_block(const Cache& cache) { return kBlock * round_up(cache.head_dim, kPanel); }

inline bf16* keys_of(const Cache& cache, int block, int head) {
  return cache.data + block * cache.stride + head * cache.page;
}

inline float* units_of(const Cache& cache, int block, int head) {
  return reinterpret_cast<float*>(keys_of(cache, block, head) + half_block(cache));
}

inline bf16* values_of(const Cache& cache, int block, int head) {
  return keys_of(cache, block, head) + cache.page - half_block(cache);
}

// Element i turns with element i + size / 2.
inline void rotate(const float* x, const float* angles, const float* gains, int size, bf16* out) {
  const int half = size / 2;
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const Floats a = load<Floats>(x + i, left), b = load<Floats>(x + half + i, left);
    const Floats cos = load<Floats>(angles + i, left), sin = load<Floats>(angles + half + i, left);
    const Floats gain = gains ? load<Floats>(gains + i, left) : splat(1);
    store(out + i, narrow(round_to_bf16((a * cos - b * sin) * gain)), left);
    store(out + half + i, narrow(round_to_bf16((b * cos + a * sin) * gain)), left);
  }
}

// Zeroes what is not finite, since a zero probability would not mask it. Returns whether any was.
inline bool clear_non_finite(bf16* x, int count) {
  if (largest_size(x, count) < 0x7F800000) return false;
  for (int i = 0; i < count; ++i) x[i] = (x[i] & 0x7FFF) < 0x7F80 ? x[i] : 0;
  return true;
}

// Zeroes each head that has a group of NaN.
inline void clear_heads(bf16* x, int heads, int size) {
  for (; heads--; x += size)
    if (largest_size(x, size) >= 0x7F800000) __builtin_memset(x, 0, size * sizeof(bf16));
}

// A value head as the cache holds it, in float32.
struct Value {
  float unit;
  bool bad;

  Value(const float* x, int size, int version, float* out) : unit(1) {
    Ints tops = {};
    for (int i = 0; i < size; i += kLanes) {
      const Floats v = round_to_bf16(load<Floats>(x + i, size - i));
      tops = magnitude(v) > tops ? magnitude(v) : tops;
      store(out + i, not_finite(v) ? Floats{} : v);
    }
    const int32_t top = fold(tops, [](auto a, auto b) { return a > b ? a : b; });
    bad = top >= (version == 1 ? 0x7F800000 : kTooLarge);
    if (version == 1) return;
    unit = leading_bit(as_float(bad ? kLeastSize : max(top, kLeastSize))) * 0x1p-8f;
    const float inverse = bad ? 0 : as_float((254 << 23) - bits_of(unit));
    for (int i = 0; i < size; i += kLanes)
      store(out + i, whole_units(load<Floats>(out + i) * inverse, 1));
  }
};

// Returns whether a head was bad. `buffer` has room for two.
inline bool cache_values(const RotateAndCache& op, int version, size_t row, float* buffer) {
  const int size = op.cache.head_dim, kv_heads = op.kv_heads;
  const int width = (op.heads + 2 * kv_heads) * size;
  const auto value_of = [&](const float* x, float* out) {
    if (op.value_norm) normalise(version, x, size, nullptr, op.eps, out);
    return Value(op.value_norm ? out : x, size, version, out);
  };
  const int slot = op.slots[row], block = slot / kBlock, at = slot % kBlock;
  // Two positions' values share each word, so an even position writes the next one's too, or else
  // clears the stale half.
  const bool odd = at % 2, written = odd && row > 0 && op.slots[row - 1] == slot - 1;
  const bool with_next = !odd && int(row) + 1 < op.rows && op.slots[row + 1] == slot + 1;
  float* const following = buffer + round_up(size, kLanes);
  bool bad = false;
  for (int head = 0; head < kv_heads; ++head) {
    const float* x = op.qkv + row * width + (op.heads + kv_heads + head) * size;
    const Value value = value_of(x, buffer);
    bad |= value.bad;
    if (version == 2) units_of(op.cache, block, head)[at] = value.unit;
    if (written) continue;
    if (with_next) value_of(x + width, following);
    bf16* pairs = values_of(op.cache, block, head) + at / 2 * 2 * kPanel;
    for (int i = 0; i < size; i += kLanes) {
      bf16* to = pairs + i / kPanel * kPanel * kBlock + i % kPanel * 2;
      const Bits own = load<Bits>(buffer + i),
                 next = with_next ? load<Bits>(following + i) : Bits{};
      store(to, odd ? own | (load<Bits>(to) & 0xFFFF) : next | own >> 16);
    }
  }
  return bad;
}

void rotate_and_cache(const Context& context, const RotateAndCache& op) {
  const int size = op.cache.head_dim, kv_heads = op.kv_heads;
  const int width = (op.heads + 2 * kv_heads) * size;
  for_rows(context.pool, op.rows, width + 2 * kLanes, [&](size_t row, float* buffer) {
    const float* x = op.qkv + row * width;
    // Returns whether a head is too large for its grid.
    const auto turn = [&](int first, int count, const float* norm, bf16* out) {
      for (int head = first; head < first + count; ++head) {
        prefetch(x + width + head * size, size);
        if (norm) normalise(context.version, x + head * size, size, norm, op.eps, buffer);
        rotate(norm ? buffer : x + head * size, op.angles + row * size,
               op.gains ? op.gains + head * size / 2 : nullptr, size, out + (head - first) * size);
      }
      return context.version == 2 && to_even_grids(out, count * size, min(size, kLargestGroup));
    };
    bf16* queries = op.queries + row * op.heads * size;
    bf16* keys = reinterpret_cast<bf16*>(buffer + size);
    bool bad = turn(0, op.heads, op.query_norm, queries);
    if (bad) clear_heads(queries, op.heads, size);
    if (turn(op.heads, kv_heads, op.key_norm, keys)) clear_heads(keys, kv_heads, size), bad = true;
    if (context.version == 1) bad |= clear_non_finite(keys, kv_heads * size);
    const int block = op.slots[row] / kBlock, at = op.slots[row] % kBlock;
    for (int head = 0; head < kv_heads; ++head, keys += size) {
      bf16* key = keys_of(op.cache, block, head) + at / kPanel * kPanel * size + at % kPanel * 2;
      for (int i = 0; i < size; i += 2) __builtin_memcpy(key + i * kPanel, keys + i, 4);
    }
    op.flags[row] |= cache_values(op, context.version, row, buffer) || bad;
  });
}

}  // namespace
}  // namespace lockstep
