// The one inner loop. Matmuls and attention are both made of these chains.
#pragma once

#include "../lanes.h"

namespace lockstep {
namespace {

constexpr int kTileRows = 6;
constexpr int kTilePanels = 4;
constexpr int kLongStride = 4;
constexpr int kStreams = 4;  // Prefetched at once: one is too few to saturate memory bandwidth.
constexpr size_t kLine = kPanel * sizeof(uint32_t);
alignas(64) constexpr float kZeros[kTilePanels * kPanel] = {};
constexpr Bits kHighHalves = Bits{} + 0xFFFF0000;

// The tile reads its inputs in the form its multiply takes: bf16 pairs, or widened beforehand.
#ifdef LOCKSTEP_PAIRED_DOT
using Input = bf16;
LOCKSTEP_INLINE Halves to_input(Floats rounded) { return narrow(rounded); }
#else
using Input = float;
LOCKSTEP_INLINE Floats to_input(Floats rounded) { return rounded; }
#endif

inline void copy_inputs(const bf16* from, int count, Input* to) {
#ifdef LOCKSTEP_PAIRED_DOT
  for (int i = 0; i < count; i += 2 * kLanes)
    store(to + i, load<Bits>(from + i, count - i), count - i);
#else
  for (int i = 0; i < count; i += kLanes)
    store(to + i, widen(load<Halves>(from + i, count - i)), count - i);
#endif
}

struct Chains {
  const Input* x;
  size_t x_stride;
  int rows;
  const uint32_t* w;
  size_t panel_stride;
  int panels;
  int pairs;  // At least one.
  float* out;
  size_t out_stride;
  bool resume;  // Go on from the values in `out` instead of from zero.
  Upcoming ahead = {};
  bool ahead_is_whole = false;  // It has no gaps, so it is fetched as one stream, which is faster.
  // If set, the results do not go to `out`. Each is added to the total that lies `onto` floats from
  // there, as `fma(total, fades[row], result)`.
  const float* fades = nullptr;
  ptrdiff_t onto = 0;
  // If set, the inputs are these groups, each a multiple of kLongStride pairs. Each is a chain from
  // zero, and `out` gets their sum in order, from its own values if it resumes.
  Groups groups = {};
};

// Prefetches a line for each of a tile's panels at every turn.
struct Paced {
  const char* at;
  size_t pair, panel;  // In bytes: from one pair to the next, and from one panel to the next.
  bool slow;           // A turn of kLongStride pairs would skip no line.

  template <int Panels, int Stride>
  LOCKSTEP_INLINE void turn() {
    LOCKSTEP_UNROLL for (int p = 0; p < Panels; ++p) __builtin_prefetch(at + p * panel, 0, 2);
    at += Stride * pair;
  }
};

// Prefetches a line from each of several places at every turn.
struct Streams {
  const char* starts[kStreams];
  size_t fetched;

  template <int Panels, int Stride>
  LOCKSTEP_INLINE void turn() {
    static_assert(Panels * Stride == kStreams);
    LOCKSTEP_UNROLL for (const char* start : starts) __builtin_prefetch(start + fetched, 0, 2);
    fetched += kLine;
  }
};

// A tile's weights as they are stored: panels of bf16 pairs.
struct Packed {
  const uint32_t* at;
  size_t panel_stride;

  LOCKSTEP_INLINE Bits both(int pair, int vector) const {
    return load<Bits>(at + pair * kPanel + vector / kPerPanel * panel_stride +
                      vector % kPerPanel * kLanes);
  }
  LOCKSTEP_INLINE Floats half(int pair, int odd, int vector, Bits high) const {
    return (Floats)(odd ? both(pair, vector) & high : both(pair, vector) << 16);
  }
  LOCKSTEP_INLINE void skip(int pairs) { at += pairs * kPanel; }
};

// The weights of kTilePanels panels as float32, laid out [input][output].
struct Widened {
  static constexpr int kWidth = kTilePanels * kPanel;
  const float* at;

  LOCKSTEP_INLINE Floats half(int pair, int odd, int vector, Bits) const {
    return load<Floats>(at + (2 * pair + odd) * kWidth + vector * kLanes);
  }
  LOCKSTEP_INLINE void skip(int pairs) { at += 2 * pairs * kWidth; }
};

// Adds one pair of inputs to each chain. Lanes run across outputs and never along the inputs, so
// neither the vector width nor the tile's shape can change a bit. The odd element goes first, as
// in vdpbf16ps.
template <int Rows, int Vectors, class Weights>
LOCKSTEP_INLINE void add_pair(Floats (&acc)[Rows][Vectors], const Input* const (&x)[Rows],
                              ptrdiff_t at, Weights& w, int pair) {
#ifdef LOCKSTEP_PAIRED_DOT
  Bits held[Vectors];
  LOCKSTEP_UNROLL for (int v = 0; v < Vectors; ++v) held[v] = w.both(pair, v);
  LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
    const Bits both = Bits{} + load<uint32_t>(x[r] + at + 2 * pair);
    LOCKSTEP_UNROLL for (int v = 0; v < Vectors; ++v) {
      acc[r][v] = paired_dot(both, held[v], acc[r][v]);
    }
  }
#else
  LOCKSTEP_UNROLL for (int odd = 1; odd >= 0; --odd) {
    // In a full tile the mask is read again at each use, since it would need the last register.
    constexpr bool kFull = Rows * Vectors == kAccumulators && kAccumulators < 16;
    const auto mask = [] { return kFull ? *(const volatile Bits*)&kHighHalves : kHighHalves; };
    // Whichever operand has fewer vectors stays in registers.
    if constexpr (Rows < Vectors) {
      Floats held[Rows];
      LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) held[r] = splat((x[r] + at)[2 * pair + odd]);
      LOCKSTEP_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Floats weight = w.half(pair, odd, v, odd ? mask() : Bits{});
        LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
          acc[r][v] = exact_fma(held[r], weight, acc[r][v]);
        }
      }
    } else {
      const Bits high = odd ? mask() : Bits{};
      Floats held[Vectors];
      LOCKSTEP_UNROLL for (int v = 0; v < Vectors; ++v) held[v] = w.half(pair, odd, v, high);
      LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats input = splat((x[r] + at)[2 * pair + odd]);
        LOCKSTEP_UNROLL for (int v = 0; v < Vectors; ++v) {
          acc[r][v] = exact_fma(input, held[v], acc[r][v]);
        }
      }
    }
    // Makes the compiler read the weights again instead of spilling accumulators to keep them.
    asm volatile("" : "+r"(w.at));
  }
#endif
}

// Takes `Stride` pairs, which divides their number, for each prefetch and each turn of the loop.
// A core that shares its front end with another thread is bound by the count of instructions.
template <int Rows, int Panels, int Stride, class Weights, class Ahead>
__attribute__((noinline)) void tile(const Chains& c, Weights w, const Ahead& wanted) {
  constexpr int kVectors = Panels * kPerPanel;
  Floats acc[Rows][kVectors];
  LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
    // One path for both starts: a branch here makes GCC keep accumulators on the stack.
    const float* start = c.resume ? c.out + r * c.out_stride : kZeros;
    LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) acc[r][v] = load<Floats>(start + v * kLanes);
  }
  const Input* x[Rows];
  LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) x[r] = c.x + r * c.x_stride + 2 * c.pairs;
  Ahead ahead = wanted;
  ptrdiff_t at = -2 * c.pairs;
  do {
    ahead.template turn<Panels, Stride>();
    LOCKSTEP_UNROLL for (int pair = 0; pair < Stride; ++pair) add_pair(acc, x, at, w, pair);
    at += 2 * Stride, w.skip(Stride);
    asm("" : "+r"(at));  // One index for all rows, not a pointer for each.
  } while (at);
  float* out = c.out;
  const size_t out_stride = c.out_stride;
  if (const float* fades = c.fades) {
    out += c.onto;
    LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r, out += out_stride) {
      const Floats fade = splat(fades[r]);
      LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(out + v * kLanes, fma(load<Floats>(out + v * kLanes), fade, acc[r][v]));
      }
    }
    return;
  }
  LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
    LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(out + r * out_stride + v * kLanes, acc[r][v]);
    }
  }
}

// The same for several groups. One's sums are added to `out` while the next one's chains begin.
template <int Rows, int Panels, int Stride>
__attribute__((noinline)) void grouped_tile(const Chains& c, const Paced& wanted) {
  constexpr int kVectors = Panels * kPerPanel;
  const Input* x[Rows];
  LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) x[r] = c.x + r * c.x_stride;
  Packed w{c.w, c.panel_stride};
  Paced ahead = wanted;
  ptrdiff_t at = 0;
  for (int g = 0; g < c.groups.count; ++g) {
    Floats acc[Rows][kVectors];
    LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
      LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) acc[r][v] = Floats{};
    }
    const ptrdiff_t end = c.groups.borders[g + 1] - c.groups.borders[0];
    while (at != end) {  // As a do-while, GCC would copy and spill the accumulators at every turn.
      ahead.turn<Panels, Stride>();
      LOCKSTEP_UNROLL for (int pair = 0; pair < Stride; ++pair) add_pair(acc, x, at, w, pair);
      at += 2 * Stride, w.skip(Stride);
      asm("" : "+r"(at));
    }
    float* out = c.out;
    const size_t stride = c.out_stride, from_stride = g || c.resume ? stride : 0;
    const float* from = g || c.resume ? out : kZeros;
    LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r, out += stride, from += from_stride) {
      LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(out + v * kLanes, load<Floats>(from + v * kLanes) + acc[r][v]);
      }
    }
  }
}

// How many panels fit the registers beside this many rows.
constexpr int panels_for(int rows) {
  const int fit = kAccumulators / (min(rows, kTileRows) * kPerPanel);
  return fit >= kTilePanels ? kTilePanels : fit >= 2 ? 2 : 1;
}

template <int Rows, int Panels>
LOCKSTEP_INLINE void strided_tile(const Chains& c, const Paced& ahead) {
  if constexpr (Rows >= kTileRows - 1) {
    if (c.pairs % kLongStride == 0 && ahead.slow)
      return c.groups.count
                 ? grouped_tile<Rows, Panels, kLongStride>(c, ahead)
                 : tile<Rows, Panels, kLongStride>(c, Packed{c.w, c.panel_stride}, ahead);
  }
  if (c.groups.count) return grouped_tile<Rows, Panels, 1>(c, ahead);
  tile<Rows, Panels, 1>(c, Packed{c.w, c.panel_stride}, ahead);
}

template <int Rows, int Panels>
LOCKSTEP_INLINE void strided_tile(const Chains& c, const Streams& ahead) {
  tile<Rows, Panels, kStreams / Panels>(c, Packed{c.w, c.panel_stride}, ahead);
}

template <int Rows = kTileRows, int Panels = panels_for(Rows), class Ahead>
LOCKSTEP_INLINE void any_tile(const Chains& c, const Ahead& ahead) {
  if constexpr (Rows > 1) {
    if (c.rows < Rows) return any_tile<Rows - 1>(c, ahead);
  }
  if constexpr (Panels > 1) {
    if (c.panels < Panels) return any_tile<Rows, Panels / 2>(c, ahead);
  }
  strided_tile<Rows, Panels>(c, ahead);
}

}  // namespace
}  // namespace lockstep
