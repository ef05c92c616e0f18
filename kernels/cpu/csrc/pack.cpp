#include "pack.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace lockstep {
namespace {

template <class T>
T read(const char* row, int i) {
  T value;
  std::memcpy(&value, row + i * sizeof(T), sizeof(T));
  return value;
}

uint32_t widen_float16(uint32_t half) {
  const uint32_t sign = (half & 0x8000) << 16, size = half & 0x7FFF;
  const uint32_t subnormal = std::bit_cast<uint32_t>(float(int(size)) * 0x1p-24f);
  const uint32_t shifted = (size << 13) + ((size >= 0x7C00 ? 255 - 31 : 127 - 15) << 23);
  return sign | (size < 0x400 ? subnormal : shifted);
}

bf16 round_to_bf16(uint32_t bits) {
  const int32_t size = bits & 0x7FFFFFFF;
  const uint32_t rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return size > 0x7F800000 ? 0x7FC0 : size < ((127 - 50) << 23) ? 0 : rounded;
}

void round_row(const char* row, Stored type, int count, bf16* out) {
  if (type == Stored::kBf16)
    for (int i = 0; i < count; ++i) out[i] = round_to_bf16(uint32_t(read<uint16_t>(row, i)) << 16);
  else if (type == Stored::kFloat16)
    for (int i = 0; i < count; ++i) out[i] = round_to_bf16(widen_float16(read<uint16_t>(row, i)));
  else
    for (int i = 0; i < count; ++i) out[i] = round_to_bf16(read<uint32_t>(row, i));
}

}  // namespace

void pack(const Context& context, const Pack& op) {
  Pool& pool = context.pool;
  const size_t inputs = op.inputs;
  const int first = op.first_output, end = first + op.rows;
  pool.reserve(kPanel * inputs * sizeof(bf16));
  pool.run((end + kPanel - 1) / kPanel - first / kPanel, [&](int task, int thread) {
    const int panel = first / kPanel + task;
    const int from = std::max(first - panel * kPanel, 0),
              to = std::min(end - panel * kPanel, kPanel);
    bf16* rounded = static_cast<bf16*>(pool.scratch(thread));
    for (int lane = from; lane < to; ++lane) {
      bf16* row = rounded + lane * inputs;
      round_row(op.source + (panel * kPanel + lane - first) * op.row_bytes, op.type, op.inputs,
                row);
      op.to_grids(row, row, op.groups);
    }
    bf16* out = op.panels + size_t(panel) * op.panel_step * kPanel * inputs;
    for (size_t i = 0; i < inputs; i += 2)
      for (int lane = from; lane < to; ++lane)
        std::memcpy(out + i * kPanel + 2 * lane, rounded + lane * inputs + i, 2 * sizeof(bf16));
  });
}

}  // namespace lockstep
