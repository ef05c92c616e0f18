// Multiplies rows of 16-bit integers by quantised weights. It needs what sums.h needs.
#pragma once

#include "../vector/matmul/codes.h"
#include "sums.h"

namespace lockstep {
namespace {
namespace codes {

constexpr int kFewRows = 4;
constexpr int kTurn = kCodeAlignment / 2;  // Pairs.

alignas(64) constexpr float kNothing[4 * kPanel] = {};

// Some of a product's rows, panels and blocks.
struct Part {
  int row, panel, block, end_block;
};

// Weights that are decoded as they are multiplied. It prefetches within its own panels, and at
// their end in the next task's.
template <class D, int Panels>
class Streamed {
 public:
  static constexpr int kVectors = Panels * kPerPanel, kTraded = 0;
  static constexpr const Ints* excess = nullptr;

  LOCKSTEP_INLINE Streamed(const CodedProduct& p, Part part)
      : coding_(*p.coding),
        panel_(p.w + part.panel * p.panel_bytes),
        panel_bytes_(p.panel_bytes),
        at_(panel_ + coding_.record_at(part.block, p.borders[part.block])),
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
  static constexpr ptrdiff_t kNear = (D::kPairs == 4 ? 9216 : 6144) / Panels;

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
  Ints excess[kGroup / kCodeAlignment][Vectors];
};

template <int Vectors>
struct Decoded {
  static constexpr int kVectors = Vectors, kTraded = traded_of(Vectors);
  const Bits (*at)[Vectors];
  const Floats (*own)[Vectors];
  const Ints* excess;
  Upcoming ahead;  // Its `pair` is what a turn takes.

  LOCKSTEP_INLINE void open_block() {}
  LOCKSTEP_INLINE void open_turn() {
    LOCKSTEP_UNROLL for (int p = 0; p < Vectors / kPerPanel; ++p) {
      __builtin_prefetch(ahead.at + p * ahead.panel, 0, 2);
    }
    ahead.at += ahead.pair;
  }
  LOCKSTEP_INLINE Bits pair(int nth, int v) const { return at[nth][v]; }
  LOCKSTEP_INLINE void close_turn() { at += kTurn; }
  LOCKSTEP_INLINE void close_block(Floats (&scales)[Vectors]) {
    LOCKSTEP_UNROLL for (int v = 0; v < Vectors; ++v) scales[v] = (*own)[v];
    ++own, excess += Vectors;
  }
};

template <int Rows, class Weights>
LOCKSTEP_INLINE void run_tile(const CodedProduct& p, Part part, Weights w) {
  constexpr int kVectors = Weights::kVectors;
  const uint16_t* x[Rows];
  LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) x[r] = p.x + (part.row + r) * p.x_stride;
  ptrdiff_t at = p.borders[part.block];
  for (int block = part.block; block < part.end_block; ++block) {
    const HeldGroup* held = p.held + block * p.rows + part.row;
    Sums<Rows, kVectors, Weights::kTraded> sums(held, w.excess);
    w.open_block();
    for (const ptrdiff_t end = p.borders[block + 1]; at != end; at += 2 * kTurn) {
      asm("" : "+r"(at));  // One index for all rows, not a pointer for each.
      w.open_turn();
      sums.template add<kTurn>(
          x, at, [&](int pair, int v) __attribute__((always_inline)) { return w.pair(pair, v); });
      w.close_turn();
    }
    Floats scales[kVectors];
    w.close_block(scales);
    const size_t stride = p.out_stride, from_stride = block == p.block ? 0 : stride;
    float* out = p.out + part.row * stride + part.panel * kPanel;
    const float* from = block == p.block ? kNothing : out;
    LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r, out += stride, from += from_stride) {
      const Floats unit = splat(held[r].unit);
      LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats sum = __builtin_convertvector(sums.values[r][v], Floats) * unit;
        store(out + v * kLanes, fma(sum, scales[v], load<Floats>(from + v * kLanes)));
      }
    }
  }
}

template <int Rows, class Weights>
__attribute__((noinline)) void streamed_tile(const CodedProduct& p, int panel) {
  const Part part{0, panel, p.block, p.end_block};
  run_tile<Rows>(p, part, Weights(p, part));
}

template <int Rows, int Vectors>
__attribute__((noinline)) void decoded_tile(const CodedProduct& p, const Part& part,
                                            const Piece<Vectors>& piece, const Upcoming& ahead) {
  run_tile<Rows>(p, part, Decoded<Vectors>{piece.integers, piece.scales, piece.excess[0], ahead});
}

template <int Rows = kRows, int Vectors>
LOCKSTEP_INLINE void any_decoded_tile(int rows, const CodedProduct& p, const Part& part,
                                      const Piece<Vectors>& piece, const Upcoming& ahead) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return any_decoded_tile<Rows - 1>(rows, p, part, piece, ahead);
  }
  decoded_tile<Rows>(p, part, piece, ahead);
}

template <class D, int Panels>
__attribute__((noinline)) void decode(const CodedProduct& p, Part part,
                                      Piece<Panels * kPerPanel>& piece) {
  constexpr int kTraded = traded_of(Panels * kPerPanel);
  Streamed<D, Panels> w(p, part);
  auto* to = piece.integers;
  for (int block = part.block; block < part.end_block; ++block) {
    w.open_block();
    Ints excess[Panels * kPerPanel] = {};
    for (int at = p.borders[block]; at < p.borders[block + 1]; at += 2 * kTurn, to += kTurn) {
      w.open_turn();
      LOCKSTEP_UNROLL for (int v = 0; v < Panels * kPerPanel; ++v) {
        LOCKSTEP_UNROLL for (int pair = 0; pair < kTurn; pair += 2) {
          const Bits a = w.pair(pair, v), b = w.pair(pair + 1, v);
          to[pair][v] = a, to[pair + 1][v] = b;
          if (v < kTraded) excess[v] = add_products(a, b, excess[v]);
        }
      }
      w.close_turn();
    }
    w.close_block(piece.scales[block - part.block]);
    LOCKSTEP_UNROLL for (int v = 0; v < kTraded; ++v) piece.excess[block - part.block][v] =
        excess[v];
  }
}

// The panels from `first` on.
template <int Panels = kPanels>
void multiply_decoded(const CodedProduct& p, int first) {
  const int tiles = ceil_div(p.rows, kRows), height = p.rows / tiles, taller = p.rows % tiles;
  const int rest = p.panels - (p.panels - first) % Panels;
  Piece<Panels * kPerPanel> piece;
  // All panels take a piece's inputs in turn, while those are in the first-level cache.
  for (int block = p.block, end; first < rest && block < p.end_block; block = end) {
    end = block + 1;
    while (end < p.end_block && p.borders[end + 1] - p.borders[block] <= kGroup) ++end;
    // The tiles share out the prefetching of this piece's like in the next task.
    const size_t at = p.coding->record_at(block, p.borders[block]);
    const int turns = (p.borders[end] - p.borders[block]) / (2 * kTurn);
    const int share = ceil_div(p.coding->record_at(end, p.borders[end]) - at, tiles * turns);
    for (int panel = first; panel < rest; panel += Panels) {
      Part part{0, panel, block, end};
      with_decoder(*p.coding, [&]<class D>(D) { decode<D, Panels>(p, part, piece); });
      Upcoming ahead{p.next + panel * p.panel_bytes + at, p.panel_bytes, min(share, 64)};
      for (int t = 0; t < tiles; ++t, ahead.at += turns * ahead.pair) {
        any_decoded_tile(height + (t < taller), p, part, piece, ahead);
        part.row += height + (t < taller);
      }
    }
  }
  if constexpr (Panels > 1) {
    if (rest < p.panels) multiply_decoded<Panels / 2>(p, rest);
  }
}

// Takes as many whole tiles as there are from `panel` on, and moves it past them.
template <int Rows, int Panels>
LOCKSTEP_INLINE void stream_panels(const CodedProduct& p, int& panel) {
  for (; panel + Panels <= p.panels; panel += Panels)
    with_decoder(*p.coding,
                 [&]<class D>(D) { streamed_tile<Rows, Streamed<D, Panels>>(p, panel); });
}

template <int Rows = kFewRows>
LOCKSTEP_INLINE void multiply_streamed(const CodedProduct& p, int& panel) {
  if constexpr (Rows > 1) {
    if (p.rows < Rows) return multiply_streamed<Rows - 1>(p, panel);
  }
  // Each panel is a stream from memory, and four are read faster than two.
  if constexpr (kPanels == 4 || Rows == 1) stream_panels<Rows, 4>(p, panel);
  if constexpr (Rows <= 2) stream_panels<Rows, 2>(p, panel);
  if constexpr (Rows > 2 && kPanels == 1) stream_panels<Rows, 1>(p, panel);
}

void multiply(const CodedProduct& p) {
  int panel = 0;
  if (p.rows <= kFewRows) multiply_streamed(p, panel);
  if (panel < p.panels) multiply_decoded(p, panel);
}

}  // namespace codes
}  // namespace
}  // namespace lockstep
