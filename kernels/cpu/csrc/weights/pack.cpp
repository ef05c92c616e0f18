#include "pack.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <vector>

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

void survey(const Context& context, const Compaction& op) {
  context.pool.run(op.count, [&](int panel, int) {
    const uint32_t* own = op.panels + size_t(panel) * op.pairs * kPanel;
    op.counts[panel] =
        std::min(op.kernels->choose_table(own, op.pairs, op.tables + 16 * size_t(panel)),
                 op.pairs / kQuadPairs);
  });
}

void compact(const Context& context, const Compaction& op) {
  Pool& pool = context.pool;
  const size_t from = panel_words(2 * op.pairs, false), to = panel_words(2 * op.pairs, true);
  std::vector<int32_t> firsts(op.count);
  std::exclusive_scan(op.counts, op.counts + op.count, firsts.begin(), 0);
  pool.reserve(from * sizeof(uint32_t));
  // A wave writes only over panels that earlier waves have read, or else is one panel, from a copy.
  for (int begin = 0, end; begin < op.count; begin = end) {
    end = std::clamp<int64_t>(begin * from / to, begin + 1, op.count);
    pool.run(end - begin, [&](int task, int thread) {
      const size_t panel = begin + task;
      const void* own = op.panels + panel * from;
      if (end == begin + 1) own = std::memcpy(pool.scratch(thread), own, from * sizeof(uint32_t));
      op.kernels->compact_panel(static_cast<const uint32_t*>(own), op.pairs, op.tables + 16 * panel,
                                op.escapes, firsts[panel], op.panels + panel * to);
    });
  }
}

void gather(const Context& context, const Gather& op) {
  const Matrix& matrix = op.matrix;
  const int pairs = matrix.inputs / 2;
  context.pool.reserve(size_t(pairs) * kPanel * sizeof(uint32_t));
  context.pool.run(op.count, [&](int task, int thread) {
    const int row = op.rows[task];
    float* out = op.out + size_t(task) * matrix.inputs;
    if (row < 0 || row >= matrix.outputs) return void(std::fill_n(out, matrix.inputs, 0));
    const uint32_t* panel = matrix.panels + row / kPanel * matrix.panel_stride;
    uint32_t* room = static_cast<uint32_t*>(context.pool.scratch(thread));
    const auto widen = [&](const uint32_t* from, int begin, int end) {
      for (int i = begin; i < end; i += 2, from += kPanel) {
        const uint32_t both[] = {from[row % kPanel] << 16, from[row % kPanel] & 0xFFFF0000};
        std::memcpy(out + i, both, sizeof both);
      }
    };
    if (matrix.escapes)
      op.kernels->expand(panel, matrix.escapes, 0, pairs / kQuadPairs, room,
                         reinterpret_cast<const char*>(panel));
    if (!matrix.coding) return widen(matrix.escapes ? room : panel, 0, matrix.inputs);
    for (int block = 0; block < matrix.groups.count; ++block) {
      const int begin = matrix.groups.borders[block], end = matrix.groups.borders[block + 1];
      float scales[kPanel];
      op.kernels->expand_codes(matrix, panel, block, room, scales);
      widen(room, begin, end);
      for (int i = begin; !matrix.coding->order_blocks && i < end; ++i)
        out[i] = out[i] * scales[row % kPanel] + 0.0f;
    }
  });
}

}  // namespace lockstep
