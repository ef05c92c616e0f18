// How a quantised matrix lies in its panels. kernels/quantised.py has the formats.
//
// A panel is a header, and then a record for each block: 16 scales, 16 zeros if the format has
// them, and the codes. A line of codes has a word for each output, whose low half has the even
// inputs of two or four pairs, first pair lowest, and whose high half has the odd ones.
//
// The header has 16 factors for e4m3 scales. With act-order, it has the panel's number among the
// orders and then every scale and zero, and a record's scales are the bf16 units of its grids.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lockstep {

// An fp8 is held as an integer, in units that its scale includes: its top 5 bits, signed, shifted
// left by its low 3.
enum class Values { kInt4, kFp4, kInt8, kFp8 };
enum class Scales { kFloat32, kFloat16, kBf16, kE4m3, kE8m0 };

constexpr int kCodeAlignment = 16;

struct Coding {
  Values values;
  Scales scales;
  bool zeros;
  int order_blocks;       // How many scales a row has with act-order, or else 0.
  const int32_t* orders;  // [any][inputs]: each input's block.
  // In bytes, for a panel's 16 outputs.
  int scale_bytes, header_bytes, record_head_bytes, input_bytes;

  __attribute__((always_inline)) size_t record_at(int block, int input) const {
    return header_bytes + size_t(block) * record_head_bytes + size_t(input) * input_bytes;
  }

  // With act-order, where a block's scales and then its zeros lie in the header.
  __attribute__((always_inline)) size_t ordered_at(int block) const {
    return 16 + size_t(block) * (scale_bytes + 16 * zeros);
  }
};

}  // namespace lockstep
