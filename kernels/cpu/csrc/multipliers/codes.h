// Multiplies rows of 16-bit integers by quantised weights. It needs what integers.h needs.
#pragma once

#include "../vector/matmul/codes.h"

namespace lockstep {
namespace {
namespace codes {

constexpr int kRows = 6, kWidePanels = kAccumulators / kRows / kPerPanel;
constexpr int kFewRows = 4;
constexpr int kTurn = kCodeAlignment / 2;  // Pairs.

// Weights that are decoded as they are multiplied. It prefetches within its own panels, and at
// their end in the next task's.
template <class D, int Panels>
class Streamed {
 public:
  static constexpr int kVectors = Panels * kPerPanel;

  LOCKSTEP_INLINE explicit Streamed(const CodedProduct& p)
      : coding_(*p.coding),
        panel_(p.w),
        panel_bytes_(p.panel_bytes),
        at_(p.w + coding_.record_at(p.block, p.borders[p.block])),
        far_(p.next - p.w - p.panel_bytes + kNear) {}

  LOCKSTEP_INLINE void open_block() {
    record_ = at_, at_ += coding_.record_head_bytes;
    ahead_ = record_ + kNear < panel_ + panel_bytes_ ? kNear : far_;
    LOCKSTEP_UNROLL for (int p = 0; p < Panels; ++p)
        __builtin_prefetch(record_ + ahead_ + p * panel_bytes_, 0, 2);
    LOCKSTEP_UNROLL for (int v = 0; D::kZeros && v < kVectors; ++v) {
      zeros_[v] = paired_zeros(of_panel(record_, v) + coding_.scale_bytes, output(v));
    }
  }

  LOCKSTEP_INLINE void open_turn() const {
    const char* ahead = at_ + (at_ + kNear < panel_ + panel_bytes_ ? kNear : far_);
    LOCKSTEP_UNROLL for (int p = 0; p < Panels; ++p) {
      LOCKSTEP_UNROLL for (int i = 0; i < kTurnBytes; i += 64)
          __builtin_prefetch(ahead + p * panel_bytes_ + i, 0, 2);
    }
  }

  LOCKSTEP_INLINE Bits pair(int nth, int v) const {
    return D::pair(of_panel(at_, v) + output(v) * sizeof(uint32_t), nth, zeros_[v]);
  }

  LOCKSTEP_INLINE void close_turn() { at_ += kTurnBytes; }

  LOCKSTEP_INLINE void close_block(Floats (&scales)[kVectors]) const {
    const auto all = [&](Scales kind) __attribute__((always_inline)) {
      LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) {
        scales[v] = scales_of(kind, of_panel(panel_, v), of_panel(record_, v), output(v));
      }
    };
    coding_.scales == Scales::kBf16 ? all(Scales::kBf16) : all(coding_.scales);
  }

 private:
  static constexpr int kTurnBytes = kTurn / D::kPairs * 64;
  static constexpr ptrdiff_t kNear = 3072 / Panels;

  static constexpr int output(int v) { return v % kPerPanel * kLanes; }
  LOCKSTEP_INLINE const char* of_panel(const char* at, int v) const {
    return at + v / kPerPanel * panel_bytes_;
  }

  const Coding& coding_;
  const char* const panel_;
  const size_t panel_bytes_;
  const char *at_, *record_;
  const ptrdiff_t far_;
  ptrdiff_t ahead_;
  Bits zeros_[kVectors] = {};
};

// Some blocks' weights, which stay in the first-level cache while all rows pass.
template <int Vectors>
struct Piece {
  Bits integers[kGroup / 2][Vectors];
  Floats scales[kGroup / kCodeAlignment][Vectors];
};

template <int Vectors>
struct Decoded {
  static constexpr int kVectors = Vectors;
  const Bits (*at)[Vectors];
  const Floats (*own)[Vectors];

  LOCKSTEP_INLINE void open_block() {}
  LOCKSTEP_INLINE void open_turn() const {}
  LOCKSTEP_INLINE Bits pair(int nth, int v) const { return at[nth][v]; }
  LOCKSTEP_INLINE void close_turn() { at += kTurn; }
  LOCKSTEP_INLINE void close_block(Floats (&scales)[Vectors]) {
    LOCKSTEP_UNROLL for (int v = 0; v < Vectors; ++v) scales[v] = (*own)[v];
    ++own;
  }
};

template <int Rows, class Weights>
LOCKSTEP_INLINE void run_tile(const CodedProduct& p, Weights w) {
  constexpr int kVectors = Weights::kVectors;
  const uint16_t* x[Rows];
  LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) x[r] = p.x + r * p.x_stride;
  ptrdiff_t at = p.borders[p.block];
  for (int block = p.block; block < p.end_block; ++block) {
    Ints sums[Rows][kVectors] = {};
    w.open_block();
    for (const ptrdiff_t end = p.borders[block + 1]; at != end; at += 2 * kTurn) {
      asm("" : "+r"(at));  // One index for all rows, not a pointer for each.
      w.open_turn();
      LOCKSTEP_UNROLL for (int pair = 0; pair < kTurn; ++pair) {
        Bits held[kVectors];
        LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) held[v] = w.pair(pair, v);
        LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
          const Bits both = Bits{} + load<uint32_t>(x[r] + at + 2 * pair);
          LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
              add_products(both, held[v], sums[r][v]);
        }
      }
      w.close_turn();
    }
    Floats scales[kVectors];
    w.close_block(scales);
    const float* units = p.units + block * p.units_stride;
    float* out = p.out;
    const size_t out_stride = p.out_stride;
    LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r, out += out_stride) {
      const Floats unit = splat(units[r]);
      LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats sum = __builtin_convertvector(sums[r][v], Floats) * unit;
        store(out + v * kLanes, fma(sum, scales[v], load<Floats>(out + v * kLanes)));
      }
    }
  }
}

template <int Rows, class Weights>
__attribute__((noinline)) void streamed_tile(const CodedProduct& p) {
  run_tile<Rows>(p, Weights(p));
}

template <int Rows, int Vectors>
__attribute__((noinline)) void decoded_tile(const CodedProduct& p, const Piece<Vectors>& piece) {
  run_tile<Rows>(p, Decoded<Vectors>{piece.integers, piece.scales});
}

template <int Rows = kRows, int Vectors>
LOCKSTEP_INLINE void any_decoded_tile(const CodedProduct& p, const Piece<Vectors>& piece) {
  if constexpr (Rows > 1) {
    if (p.rows < Rows) return any_decoded_tile<Rows - 1>(p, piece);
  }
  decoded_tile<Rows>(p, piece);
}

template <class D, int Panels>
__attribute__((noinline)) void decode(const CodedProduct& p, Piece<Panels * kPerPanel>& piece) {
  Streamed<D, Panels> w(p);
  auto* to = piece.integers;
  for (int block = p.block; block < p.end_block; ++block) {
    w.open_block();
    for (int at = p.borders[block]; at < p.borders[block + 1]; at += 2 * kTurn, to += kTurn) {
      w.open_turn();
      LOCKSTEP_UNROLL for (int v = 0; v < Panels * kPerPanel; ++v) {
        LOCKSTEP_UNROLL for (int pair = 0; pair < kTurn; ++pair) to[pair][v] = w.pair(pair, v);
      }
      w.close_turn();
    }
    w.close_block(piece.scales[block - p.block]);
  }
}

LOCKSTEP_INLINE void skip_panels(CodedProduct& p, int count) {
  p.panels -= count, p.out += count * kPanel;
  p.w += count * p.panel_bytes, p.next += count * p.panel_bytes;
}

template <int Panels = kWidePanels>
void multiply_decoded(CodedProduct all) {
  const int tiles = ceil_div(all.rows, kRows), height = all.rows / tiles, taller = all.rows % tiles;
  Piece<Panels * kPerPanel> piece;
  // All panels take a piece's inputs in turn, while those are in the first-level cache.
  for (int block = all.block, end; all.panels >= Panels && block < all.end_block; block = end) {
    end = block + 1;
    while (end < all.end_block && all.borders[end + 1] - all.borders[block] <= kGroup) ++end;
    CodedProduct some = all;
    some.block = block, some.end_block = end;
    for (; some.panels >= Panels; skip_panels(some, Panels)) {
      with_decoder(*all.coding, [&]<class D>(D) { decode<D, Panels>(some, piece); });
      CodedProduct p = some;
      for (int t = 0; t < tiles; ++t) {
        p.rows = height + (t < taller);
        any_decoded_tile(p, piece);
        p.x += p.rows * p.x_stride, p.units += p.rows, p.out += p.rows * p.out_stride;
      }
    }
  }
  skip_panels(all, all.panels / Panels * Panels);
  if constexpr (Panels > 1) multiply_decoded<Panels / 2>(all);
}

// Takes as many whole tiles as there are, and leaves the other panels in `p`.
template <int Rows, int Panels>
LOCKSTEP_INLINE void stream_panels(CodedProduct& p) {
  for (; p.panels >= Panels; skip_panels(p, Panels))
    with_decoder(*p.coding, [&]<class D>(D) { streamed_tile<Rows, Streamed<D, Panels>>(p); });
}

template <int Rows = kFewRows>
LOCKSTEP_INLINE void multiply_streamed(CodedProduct& p) {
  if constexpr (Rows > 1) {
    if (p.rows < Rows) return multiply_streamed<Rows - 1>(p);
  }
  // Each panel is a stream from memory, and four are read faster than two.
  if constexpr (kWidePanels == 4 || Rows == 1) stream_panels<Rows, 4>(p);
  if constexpr (Rows <= 2) stream_panels<Rows, 2>(p);
  if constexpr (Rows > 2 && kWidePanels == 1) stream_panels<Rows, 1>(p);
}

void multiply(const CodedProduct& all) {
  CodedProduct p = all;
  if (p.rows <= kFewRows) multiply_streamed(p);
  if (p.panels) multiply_decoded(p);
}

}  // namespace codes
}  // namespace
}  // namespace lockstep
