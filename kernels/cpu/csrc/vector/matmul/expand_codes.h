// A quantised block as bf16, for the tiles and multipliers that take no integers.
#pragma once

#include "codes.h"

namespace lockstep {
namespace {

// With act-order, `out` gets the weights themselves, on their grids. Otherwise it gets the exact
// operands, and `scales` those of the 16 outputs.
inline void expand_codes(const Matrix& matrix, const void* panel_in, int block, uint32_t* out,
                         float* scales) {
  const Coding& coding = *matrix.coding;
  const int begin = matrix.groups.borders[block],
            pairs = (matrix.groups.borders[block + 1] - begin) / 2;
  const char *panel = static_cast<const char*>(panel_in),
             *record = panel + coding.record_at(block, begin);
  const auto for_pairs = [&]<class D>(D, int output, Bits zeros, auto finish) {
    const char* at = record + coding.record_head_bytes + output * sizeof(uint32_t);
    for (int first = 0; first < pairs; first += 4, at += 8 * coding.input_bytes)
      LOCKSTEP_UNROLL for (int nth = 0; nth < 4; ++nth) {
        const Bits both = D::pair(at, nth, zeros);
        const Bits even = (Bits)finish(even_integers(both), 2 * (first + nth));
        const Bits odd = (Bits)finish(odd_integers(both), 2 * (first + nth) + 1);
        store(out + (first + nth) * kPanel + output, even >> 16 | (odd & 0xFFFF0000));
      }
  };
  for (int output = 0; output < kPanel; output += kLanes) {
    if (!coding.order_blocks) {
      store(scales + output, scales_of(coding.scales, panel, record, output));
      const Bits zeros = coding.zeros ? paired_zeros(record + coding.scale_bytes, output) : Bits{};
      const float unit = unit_of_codes(coding.values);
      with_decoder(coding, [&](auto decoder) {
        for_pairs(decoder, output, zeros, [=](Floats value, int) { return value * unit; });
      });
      continue;
    }
    const int32_t* order = coding.orders + size_t(load<int32_t>(panel)) * matrix.inputs + begin;
    const Floats magic = scales_of(Scales::kBf16, panel, record, output) * 0x1.8p+23f;
    const auto weight = [&](Floats value, int input) {
      const char* own = panel + coding.ordered_at(order[input]);
      if (coding.zeros)
        value -= __builtin_convertvector((Ints)load_signed_bytes(own + coding.scale_bytes + output),
                                         Floats);
      return round_to_bf16(value * scales_of(coding.scales, panel, own, output)) + magic - magic;
    };
    if (coding.values == Values::kInt4)
      for_pairs(Decoder<Values::kInt4>(), output, Bits{}, weight);
    else
      for_pairs(Decoder<Values::kInt8>(), output, Bits{}, weight);
  }
}

inline float unit_of_grid(const bf16* x, int count) {
  return unit_of_group(x, count, largest_size(x, count));
}

}  // namespace
}  // namespace lockstep
