// Instructions that multiply many rows faster than a vector tile, in an order of their own. Only
// arithmetic 2 may use them: its groups' sums are exact in any order.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lockstep {

// The weights that are needed next. They are prefetched, and never read.
struct Upcoming {
  const char* at;
  size_t panel;  // In bytes: from one panel to the next, and from one pair to the next.
  int pair;

  __attribute__((always_inline)) Upcoming from(int pairs, int panels = 0) const {
    return {at + ptrdiff_t(pairs) * pair + panels * panel, panel, pair};
  }
};

// What goes with a row's group or block, once it is integers.
struct HeldGroup {
  float unit;      // Of their products with a quantised matrix's codes, or else their own.
  int32_t excess;  // As in sums.h.
};

// One group of inputs, for some rows by some panels.
struct Product {
  const uint16_t* x;  // Readable up to a whole number of the multiplier's `rows`.
  size_t x_stride;
  const HeldGroup* held;  // Of each row, if `x` is integers.
  int rows;
  const uint32_t* w;
  size_t panel_stride;
  int panels;
  int pairs;
  float* out;
  size_t out_stride;
  const float* fades;  // If set, `out = fma(out, fades[row], sum)`. If not, `out = sum`.
  Upcoming ahead;
};

struct Coding;

// Some blocks of a quantised matrix, whose scaled sums are added in order, into `out`.
struct CodedProduct {
  const uint16_t* x;  // From input 0, as integers.
  size_t x_stride;
  const HeldGroup* held;  // [block][row]
  int rows;
  const Coding* coding;
  const int32_t* borders;
  int block, end_block;
  const char *w, *next;  // The first of these panels, and of the next task's.
  size_t panel_bytes;
  int panels;
  float* out;
  size_t out_stride;
};

struct Multiplier {
  int rows;   // Of its tile.
  int pairs;  // It takes only groups of a multiple of this many.
  // If set, turns a group on its grid into integers in place, and returns their unit.
  float (*to_integers)(uint16_t* x, int count);
  void (*open)();  // If set, a thread calls it before each run of products.
  void (*multiply)(const Product&);
  void (*multiply_codes)(const CodedProduct&) = nullptr;         // Set if it takes integers.
  int32_t (*excess_of)(const uint16_t* x, int count) = nullptr;  // Set if its products need it.
};

#if defined(__x86_64__)
extern const Multiplier kAmx, kVnni, kVnniWinograd, kAvx512Integers, kAvx2Integers;
#else
extern const Multiplier kBfmmla;
#endif

}  // namespace lockstep
