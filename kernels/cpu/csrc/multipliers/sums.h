// A tile's sums of products of 16-bit integers. The file that includes this must first define,
// beside what vector/kernels.h needs:
//
//   add_products(a, b, c)   c plus the two products of a pair of 16-bit integers, in each lane
//
// and, for a processor whose adders are idle while it multiplies, LOCKSTEP_WINOGRAD and:
//
//   add_products_of_sums(a, b, c, d, e)   add_products(a + b, c + d, e)
//
// Winograd's inner product trades one of two multiplications for two additions:
//
//   x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1
//
// The last two terms are the row's excess and the output's, which are each summed only once. The
// factors stay under 2^13, and a sum that wraps on the way still ends as the exact one.
#pragma once

#include "../vector/grids.h"

namespace lockstep {
namespace {

#ifdef LOCKSTEP_WINOGRAD
constexpr bool kWinograd = true;
#else
constexpr bool kWinograd = false;
#endif

constexpr int kRows = kWinograd ? 5 : 6;  // Its operands take the sixth row's registers.
constexpr int kPanels = kAccumulators / 6 / kPerPanel;

// How many of a tile's vectors go Winograd's way. With the rest, all pipes are about as busy.
constexpr int traded_of(int vectors) { return kWinograd ? vectors * 3 / 4 : 0; }

// Each pair's products with the next, over whole quads.
inline int32_t excess_of(const bf16* x, int count) {
  using Quads = VectorOf<uint64_t, kLanes / 2>::type;
  Ints sums = {};
  for (int i = 0; i < count; i += 2 * kLanes) {
    const Bits pairs = load<Bits>(x + i, count - i);
    sums = add_products(pairs, (Bits)((Quads)pairs >> 32), sums);
  }
  return fold(sums, [](auto a, auto b) { return a + b; });
}

template <int Rows, int Vectors, int Traded>
struct Sums {
  Ints values[Rows][Vectors];

  // `excess` has the outputs'.
  LOCKSTEP_INLINE Sums(const HeldGroup* rows, const Ints* excess) {
    LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
      LOCKSTEP_UNROLL for (int v = 0; v < Vectors; ++v) {
        values[r][v] = v < Traded ? -excess[v] - rows[r].excess : Ints{};
      }
    }
  }

  // Takes the inputs from `at`. `weight(pair, vector)` counts from there.
  template <int Pairs, class Weight>
  LOCKSTEP_INLINE void add(const bf16* const (&x)[Rows], ptrdiff_t at, Weight weight) {
    constexpr int kStep = Traded ? 2 : 1;
    static_assert(Pairs % kStep == 0);
    LOCKSTEP_UNROLL for (int pair = 0; pair < Pairs; pair += kStep) {
      Bits w[kStep][Vectors], own[kStep];
      LOCKSTEP_UNROLL for (int i = 0; i < kStep * Vectors; ++i) {
        w[i % kStep][i / kStep] = weight(pair + i % kStep, i / kStep);
      }
      LOCKSTEP_UNROLL for (int r = 0; r < Rows; ++r) {
        LOCKSTEP_UNROLL for (int i = 0; i < kStep; ++i) {
          own[i] = Bits{} + load<uint32_t>(x[r] + at + 2 * (pair + i));
        }
        LOCKSTEP_UNROLL for (int v = 0; v < Vectors; ++v) {
          Ints& sum = values[r][v];
          if constexpr (Traded > 0) {
            if (v < Traded) {
              sum = add_products_of_sums(own[0], w[1][v], own[1], w[0][v], sum);
              continue;
            }
          }
          LOCKSTEP_UNROLL for (int i = 0; i < kStep; ++i) sum = add_products(own[i], w[i][v], sum);
        }
      }
    }
  }
};

}  // namespace
}  // namespace lockstep
