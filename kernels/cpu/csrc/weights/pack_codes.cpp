#include "pack_codes.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "pack.h"

namespace lockstep {
namespace {

float widened(bf16 bits) { return std::bit_cast<float>(uint32_t(bits) << 16); }

constexpr auto kE4m3 = [] {
  std::array<bf16, 256> table = {};
  for (int code = 0; code < 256; ++code) {
    const int size = code & 127;
    const uint32_t bits =
        size < 8 ? std::bit_cast<uint32_t>(size * 0x1p-9f) >> 16 : (size << 4) + (120 << 7);
    table[code] = size == 127 ? 0x7FC0 : bits | (code & 128) << 8;
  }
  return table;
}();

// For each integer from -2047 that has at most 4 significant bits.
constexpr auto kShifted = [] {
  std::array<uint8_t, 4096> table = {};
  for (int shift = 0; shift < 8; ++shift)
    for (int top = -15; top <= 15; ++top) table[2048 + top * (1 << shift)] = top * 8 + shift;
  return table;
}();

// Puts a block on its grid, as integers under 2^11. Returns their unit, or NaN.
float regrid_fp8(const Kernels& kernels, const uint8_t* codes, int count, uint8_t* out) {
  bf16 values[kGroup] = {}, top = (127 - 9) << 7;
  for (int i = 0; i < count; ++i) values[i] = kE4m3[codes[i]];
  for (int i = 0; i < count; ++i) top = std::max<bf16>(top, values[i] & 0x7F80);
  const float grid = kernels.unit_of_grid(values, count), finest = widened(top) * 0x1p-10f;
  if (std::isnan(grid)) return std::fill_n(out, count, 0), grid;
  const float magic = std::max(grid, finest) * 0x1.8p+23f, inverse = 1 / finest;
  int32_t integers[kGroup];
  for (int i = 0; i < count; ++i) integers[i] = (widened(values[i]) + magic - magic) * inverse;
  for (int i = 0; i < count; ++i) out[i] = kShifted[2048 + integers[i]];
  return finest;
}

// As bf16: the unit of the grid that these inputs of a row have once they are multiplied out.
bf16 ordered_unit(const PackCodes& op, size_t row, int begin, int count) {
  const Coding& coding = *op.matrix.coding;
  const int32_t* order = coding.orders + size_t(op.order) * op.matrix.inputs + begin;
  const uint8_t* codes = op.codes + row * op.matrix.inputs + begin;
  bf16 values[kGroup];
  for (int i = 0; i < count; ++i) {
    const size_t at = row * coding.order_blocks + order[i];
    const float weight = (int8_t(codes[i]) - (op.zeros ? op.zeros[at] : 0)) * op.wide_scales[at];
    values[i] = round_to_bf16(std::bit_cast<uint32_t>(weight));
  }
  return std::bit_cast<uint32_t>(op.kernels->unit_of_grid(values, count)) >> 16;
}

// `out` is this output's word in the first line.
void put_codes(const uint8_t* codes, int count, bool nibbles, char* out) {
  constexpr int kLine = kPanel * sizeof(uint32_t);
  const auto put = [&](uint32_t word) { std::memcpy(out, &word, sizeof word), out += kLine; };
  const auto gathered = [](uint64_t spread) {  // The low nibbles of four 16-bit numbers.
    spread &= 0x000F000F000F000F, spread |= spread >> 12;
    return uint32_t((spread | spread >> 24) & 0xFFFF);
  };
  const auto swapped = [](uint32_t word) {  // Its two middle bytes.
    return (word & 0xFF0000FF) | (word >> 8 & 0xFF00) | (word & 0xFF00) << 8;
  };
  for (int i = 0; i < count; i += 8) {
    uint64_t eight;
    std::memcpy(&eight, codes + i, sizeof eight);
    if (nibbles)
      put(gathered(eight) | gathered(eight >> 8) << 16);
    else
      put(swapped(eight)), put(swapped(eight >> 32));
  }
}

void pack_row(const PackCodes& op, size_t row, int lane, char* panel) {
  const Coding& coding = *op.matrix.coding;
  const Groups blocks = op.matrix.groups;
  const int size = coding.scale_bytes / kPanel;
  const auto put_scale = [&](char* to, size_t from) {
    std::copy_n(op.scales + from * size, size, to + lane * size);
    if (op.zeros) to[coding.scale_bytes + lane] = op.zeros[from];
  };
  if (coding.scales == Scales::kE4m3)
    std::memcpy(panel + lane * sizeof(float), &op.factor, sizeof(float));
  if (coding.order_blocks) std::memcpy(panel, &op.order, sizeof op.order);
  for (int block = 0; block < coding.order_blocks; ++block)
    put_scale(panel + coding.ordered_at(block), row * coding.order_blocks + block);
  for (int block = 0; block < blocks.count; ++block) {
    const int begin = blocks.borders[block], count = blocks.borders[block + 1] - begin;
    char* record = panel + coding.record_at(block, begin);
    const uint8_t* codes = op.codes + row * op.matrix.inputs + begin;
    uint8_t regridded[kGroup];
    if (coding.order_blocks) {
      const bf16 unit = ordered_unit(op, row, begin, count);
      std::memcpy(record + lane * sizeof unit, &unit, sizeof unit);
    } else if (coding.values == Values::kFp8) {
      float scale;
      std::memcpy(&scale, op.scales + (row * blocks.count + block) * sizeof scale, sizeof scale);
      scale = (std::abs(scale) < 0x1p-100f ? 0 : scale) *
              regrid_fp8(*op.kernels, codes, count, regridded);
      std::memcpy(record + lane * sizeof scale, &scale, sizeof scale);
      codes = regridded;
    } else {
      put_scale(record, row * blocks.count + block);
    }
    put_codes(codes, count, coding.input_bytes < kPanel,
              record + coding.record_head_bytes + lane * sizeof(uint32_t));
  }
}

}  // namespace

Coding coding_of(Values values, Scales scales, bool zeros, int order_blocks,
                 const int32_t* orders) {
  const int size = scales == Scales::kFloat32 ? 4 : scales >= Scales::kE4m3 ? 1 : 2;
  Coding coding{values, scales, zeros, order_blocks, orders, size * kPanel, 0, 0, 0};
  coding.header_bytes = order_blocks              ? coding.ordered_at(order_blocks)
                        : scales == Scales::kE4m3 ? 4 * kPanel
                                                  : 0;
  coding.record_head_bytes = order_blocks ? 2 * kPanel : (size + zeros) * kPanel;
  coding.input_bytes = values == Values::kInt4 || values == Values::kFp4 ? kPanel / 2 : kPanel;
  return coding;
}

void pack_codes(const Context& context, const PackCodes& op) {
  const int first = op.first_output, end = first + op.rows;
  context.pool.run((end + kPanel - 1) / kPanel - first / kPanel, [&](int task, int) {
    const int panel = first / kPanel + task;
    const uint32_t* own = op.matrix.panels +
                          (size_t(panel) * op.panel_step + op.first_panel) * op.matrix.panel_stride;
    for (int row = std::max(panel * kPanel, first); row < std::min((panel + 1) * kPanel, end);
         ++row)
      pack_row(op, row - first, row % kPanel, reinterpret_cast<char*>(const_cast<uint32_t*>(own)));
  });
}

}  // namespace lockstep
