// Arm's BFMMLA, which multiplies two rows by two outputs over four inputs.
#include "../isa/neon.h"
#include "../vector/lanes.h"

namespace lockstep {
namespace {

constexpr int kRows = 4;

// Four rows by a panel. Each sum holds two rows' results for two outputs.
LOCKSTEP_INLINE void tile(const Product& p, int row, int panel, int share) {
  float32x4_t sums[kRows / 2][kPanel / 2] = {};
  const bf16* x = p.x + row * p.x_stride;
  const uint32_t* w = p.w + panel * p.panel_stride;
  const char* ahead = p.ahead.from(0, panel).at + row / kRows * p.pairs * share;
  for (int pair = 0; pair < p.pairs; pair += 2, x += 4, w += 2 * kPanel, ahead += 2 * share) {
    __builtin_prefetch(ahead, 0, 2), __builtin_prefetch(ahead + share, 0, 2);
    bfloat16x8_t rows[kRows / 2];
    LOCKSTEP_UNROLL for (int r = 0; r < kRows / 2; ++r) {
      const bf16* upper = x + 2 * r * p.x_stride;
      rows[r] = (bfloat16x8_t)vcombine_u16(vld1_u16(upper), vld1_u16(upper + p.x_stride));
    }
    LOCKSTEP_UNROLL for (int v = 0; v < kPerPanel; ++v) {
      const uint32x4x2_t outputs =
          vzipq_u32(vld1q_u32(w + v * kLanes), vld1q_u32(w + kPanel + v * kLanes));
      LOCKSTEP_UNROLL for (int i = 0; i < kRows; ++i) {
        float32x4_t& sum = sums[i / 2][2 * v + i % 2];
        sum = vbfmmlaq_f32(sum, rows[i / 2], (bfloat16x8_t)outputs.val[i % 2]);
      }
    }
  }
  LOCKSTEP_UNROLL for (int r = 0; r < kRows; ++r) {
    if (row + r >= p.rows) break;
    float* out = p.out + (row + r) * p.out_stride + panel * kPanel;
    LOCKSTEP_UNROLL for (int v = 0; v < kPerPanel; ++v, out += kLanes) {
      const auto a = (float64x2_t)sums[r / 2][2 * v], b = (float64x2_t)sums[r / 2][2 * v + 1];
      const Floats sum = (Floats)(r % 2 ? vzip2q_f64(a, b) : vzip1q_f64(a, b));
      store(out, p.fades ? (Floats)fma(load<Floats>(out), splat(p.fades[row + r]), sum) : sum);
    }
  }
}

void multiply(const Product& p) {
  const int share = ceil_div(p.ahead.pair, ceil_div(p.rows, kRows));
  for (int panel = 0; panel < p.panels; ++panel)
    for (int row = 0; row < p.rows; row += kRows) tile(p, row, panel, share);
}

}  // namespace

const Multiplier kBfmmla = {kRows, 2, nullptr, nullptr, multiply};

}  // namespace lockstep
