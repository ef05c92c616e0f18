// Intel's tile unit. A panel's 16 pairs by 16 outputs are one of its tiles as they lie.
#include "../isa/avx512.h"
#include "../vector/lanes.h"

namespace lockstep {
namespace {

constexpr int kSide = 16, kLine = 64;  // A tile is 16 rows of 64 bytes.

struct alignas(64) TileShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t bytes[16] = {kLine, kLine, kLine, kLine, kLine, kLine, kLine, kLine};
  uint8_t rows[16] = {kSide, kSide, kSide, kSide, kSide, kSide, kSide, kSide};
};
constexpr TileShapes kShapes;

// Each time, since another library on this thread may have set other shapes.
void open() { set_tile_shapes(&kShapes); }

struct Sums {
  alignas(64) float values[2 * kSide][2 * kPanel];
  int row, rows, panel, panels;
};

// Tiles 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the weights.
template <bool Tall, bool Wide>
LOCKSTEP_INLINE void sum_group(const Product& p, Sums& to) {
  const size_t x_bytes = p.x_stride * sizeof(bf16);
  const bf16* x = p.x + to.row * p.x_stride;
  const uint32_t* w = p.w + to.panel * p.panel_stride;
  zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>();
  for (int pair = 0; pair < p.pairs; pair += kSide, x += 2 * kSide, w += kSide * kPanel) {
    load_tile<4>(x, x_bytes), load_tile<6>(w, kLine), multiply_tiles<0, 4, 6>();
    if (Wide) load_tile<7>(w + p.panel_stride, kLine), multiply_tiles<1, 4, 7>();
    if (Tall) load_tile<5>(x + kSide * p.x_stride, x_bytes), multiply_tiles<2, 5, 6>();
    if (Tall && Wide) multiply_tiles<3, 5, 7>();
  }
  store_tile<0>(&to.values[0][0], sizeof to.values[0]);
  if (Wide) store_tile<1>(&to.values[0][kPanel], sizeof to.values[0]);
  if (Tall) store_tile<2>(&to.values[kSide][0], sizeof to.values[0]);
  if (Tall && Wide) store_tile<3>(&to.values[kSide][kPanel], sizeof to.values[0]);
}

LOCKSTEP_INLINE void add_sums(const Product& p, const Sums& from) {
  for (int r = 0; r < from.rows; ++r) {
    float* out = p.out + (from.row + r) * p.out_stride + from.panel * kPanel;
    for (int i = 0; i < from.panels * kPanel; i += kPanel) {
      const Floats sum = load<Floats>(&from.values[r][i]);
      store(out + i,
            p.fades ? fma(load<Floats>(out + i), splat(p.fades[from.row + r]), sum) : sum + 0.0f);
    }
  }
}

void multiply(const Product& p) {
  // The vector unit adds one block's sums while the tile unit works on the next.
  Sums sums[2];
  sums[1].rows = 0;
  int turn = 0;
  const int share = ceil_div(p.pairs, ceil_div(p.rows, 2 * kSide));
  for (int panel = 0; panel < p.panels; panel += 2)
    for (int row = 0, fetched = 0; row < p.rows; row += 2 * kSide, turn ^= 1) {
      Sums& own = sums[turn];
      own.row = row, own.rows = min(2 * kSide, p.rows - row);
      own.panel = panel, own.panels = min(2, p.panels - panel);
      if (own.rows > kSide)
        own.panels == 2 ? sum_group<true, true>(p, own) : sum_group<true, false>(p, own);
      else
        own.panels == 2 ? sum_group<false, true>(p, own) : sum_group<false, false>(p, own);
      for (const int end = min(fetched + share, p.pairs); fetched < end; ++fetched)
        for (int i = panel; i < panel + own.panels; ++i)
          __builtin_prefetch(p.ahead.from(fetched, i).at, 0, 2);
      add_sums(p, sums[turn ^ 1]);
    }
  add_sums(p, sums[turn ^ 1]);
}

}  // namespace

const Multiplier kAmx = {2 * kSide, kSide, nullptr, open, multiply};

}  // namespace lockstep
