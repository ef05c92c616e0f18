// Turns a checkpoint's rows into panels of bf16, on their grids in arithmetic 2. Makes those
// compact, and reads rows back from either.
#pragma once

#include "../ops.h"

namespace lockstep {

enum class Stored { kBf16, kFloat16, kFloat32 };

inline bf16 round_to_bf16(uint32_t bits) {
  const int32_t size = bits & 0x7FFFFFFF;
  const uint32_t rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return size > 0x7F800000 ? 0x7FC0 : size < ((127 - 50) << 23) ? 0 : rounded;
}

struct Pack {
  const char* source;  // Need not be aligned.
  Stored type;
  int rows;
  int inputs;
  size_t row_bytes;
  int first_output;
  int panel_step;  // 2 when this source has every other panel.
  bf16* panels;
  Groups groups;
  decltype(Kernels::to_grids) to_grids;
};

void pack(const Context& context, const Pack& op);

constexpr int kEscapeWords = sizeof(Escape) / sizeof(int32_t);
constexpr int kMostCompactInputs = 1 << 18;  // A panel's counts must fit 23 bits.

inline int64_t panel_words(int inputs, bool compact) {
  const int64_t quads = inputs / (2 * kQuadPairs);
  return compact ? (sizeof(CompactHeader) + quads * kQuadBytes) / 4 : int64_t(inputs / 2) * kPanel;
}

struct Compaction {
  const Kernels* kernels;
  uint32_t* panels;
  int count;
  int pairs;
  uint8_t* tables;  // [count][16]
  int32_t* counts;  // Of each panel: the most escapes that it can have.
  Escape* escapes;
};

// Fills in the tables and the counts.
void survey(const Context& context, const Compaction& op);

// In place, so that loading a matrix never takes more than its size in bf16.
void compact(const Context& context, const Compaction& op);

struct Gather {
  const Kernels* kernels;
  Matrix matrix;
  const int32_t* rows;  // One that the matrix lacks gives zeros.
  int count;
  float* out;  // [count][inputs]
};

void gather(const Context& context, const Gather& op);

}  // namespace lockstep
