// Weights in 12 bits, with no bit lost. A bf16 keeps its low byte, and its high byte becomes an
// index into its panel's table of 16. A quad with a high byte that the table lacks is an escape:
// all of its high bytes lie in a list beside the matrix.
//
// A quad is a run of steps. A step is a vector of indices and two of low bytes, and gives four
// vectors of pairs. The order within them is whatever `join_bytes` needs, so it is not portable.
#pragma once

#include "../lanes.h"

namespace lockstep {
namespace {

constexpr int kSteps = kPerPanel;
constexpr int32_t kNoEscape = -1;

// Reads one compact panel, quad after quad.
class Cursor {
 public:
  Cursor() = default;

  LOCKSTEP_INLINE Cursor(const void* panel, const Escape* escapes, int quad)
      : header_(static_cast<const CompactHeader*>(panel)),
        escape_(escapes + header_->escape),
        escaped_(header_->escaped_quad) {
    while (uint32_t(escaped_) < uint32_t(quad)) escaped_ = escape_++->next_quad;
    if (escaped_ != kNoEscape) prefetch_escape();
  }

  // Calls `take(nth, two)` for each two vectors of the quad at `at`, in the order of a bf16 panel.
  template <class Take>
  LOCKSTEP_INLINE void read(int quad, const char* at, Take take) {
    const bool escaped = quad == escaped_;
    LOCKSTEP_UNROLL for (int step = 0; step < kSteps; ++step, at += 3 * sizeof(Bytes)) {
      Bytes highs[2];
      if (__builtin_expect(escaped, 0)) {
        highs[0] = load<Bytes>(escape_->highs + 2 * step * sizeof(Bytes));
        highs[1] = load<Bytes>(escape_->highs + (2 * step + 1) * sizeof(Bytes));
        if (step == kSteps - 1) escaped_ = escape_++->next_quad, prefetch_escape();
      } else {
        const Bytes indices = load<Bytes>(at);
        highs[0] = look_up(header_->table, indices & 15);
        highs[1] = look_up(header_->table, indices >> 4);
      }
      LOCKSTEP_UNROLL for (int half = 0; half < 2; ++half) {
        const Bytes lows = load<Bytes>(at + (1 + half) * sizeof(Bytes));
        const Bits two[] = {(Bits)join_bytes<0>(lows, highs[half]),
                            (Bits)join_bytes<1>(lows, highs[half])};
        take(4 * step + 2 * half, two);
      }
    }
  }

 private:
  LOCKSTEP_INLINE void prefetch_escape() const {
    const char* at = reinterpret_cast<const char*>(escape_);
    __builtin_prefetch(at), __builtin_prefetch(at + 64), __builtin_prefetch(at + 128);
  }

  const CompactHeader* header_;
  const Escape* escape_;
  int32_t escaped_;  // The next quad that is.
};

LOCKSTEP_INLINE const char* quad_of(const void* panel, int quad) {
  return static_cast<const char*>(panel) + sizeof(CompactHeader) + size_t(quad) * kQuadBytes;
}

LOCKSTEP_INLINE void store_two(uint32_t* quad, int nth, const Bits (&two)[2]) {
  store(quad + nth * kLanes, two[0]), store(quad + (nth + 1) * kLanes, two[1]);
}

// Some quads of a panel, as bf16. Each prefetches one line from `ahead` on.
inline void expand(const void* panel, const Escape* escapes, int first, int count, uint32_t* out,
                   const char* ahead) {
  Cursor cursor(panel, escapes, first);
  const char* at = quad_of(panel, first);
  for (int quad = first; quad < first + count; ++quad) {
    __builtin_prefetch(ahead, 0, 2);
    cursor.read(quad, at, [=](int nth, const Bits(&two)[2]) { store_two(out, nth, two); });
    at += kQuadBytes, out += kQuadPairs * kPanel, ahead += 64;
  }
}

// Fills in the 16 commonest high bytes, and returns how many weights have another.
inline int choose_table(const uint32_t* panel, int pairs, uint8_t* table) {
  // Neighbours are often equal, and each count would then wait for the one before.
  int32_t apart[4][256] = {}, counts[256];
  for (const uint32_t* at = panel; at != panel + pairs * kPanel; at += 2) {
    const uint8_t* bytes = reinterpret_cast<const uint8_t*>(at);
    LOCKSTEP_UNROLL for (int i = 0; i < 4; ++i)++ apart[i][bytes[2 * i + 1]];
  }
  // With the byte below its count, the largest number names the commonest.
  for (int i = 0; i < 256; ++i)
    counts[i] = (apart[0][i] + apart[1][i] + apart[2][i] + apart[3][i]) << 8 | i;
  int missing = 2 * pairs * kPanel;
  for (int nth = 0; nth < 16; ++nth) {
    int best = 0;
    for (const int32_t count : counts) best = max(best, count);
    table[nth] = best & 255, missing -= best >> 8, counts[best & 255] = -1;
  }
  return missing;
}

// The panel's escapes go to `escapes`, from number `first` on.
inline void compact_panel(const uint32_t* panel, int pairs, const uint8_t* table, Escape* escapes,
                          int first, void* out) {
  CompactHeader* header = static_cast<CompactHeader*>(out);
  *header = {{}, kNoEscape, first, {}};
  __builtin_memcpy(header->table, table, sizeof header->table);
  int32_t* link = &header->escaped_quad;
  uint8_t* to = reinterpret_cast<uint8_t*>(header + 1);
  for (int quad = 0; quad < pairs / kQuadPairs; ++quad) {
    Bytes highs[2 * kSteps], wrong = {};
    for (int step = 0; step < kSteps; ++step, to += 3 * sizeof(Bytes)) {
      Bytes indices[2] = {};
      LOCKSTEP_UNROLL for (int half = 0; half < 2; ++half, panel += 2 * kLanes) {
        const Shorts a = load<Shorts>(panel), b = load<Shorts>(panel + kLanes);
        store(to + (1 + half) * sizeof(Bytes), to_bytes(a & 255, b & 255));
        const Bytes high = highs[2 * step + half] = (Bytes)to_bytes(a >> 8, b >> 8);
        LOCKSTEP_UNROLL for (uint8_t i = 1; i < 16; ++i) indices[half] |=
            (Bytes)(high == table[i]) & i;
        wrong |= look_up(table, indices[half]) ^ high;
      }
      store(to, indices[0] | indices[1] << 4);
    }
    if (!any((Ints)wrong)) continue;
    Escape& escape = escapes[first++];
    __builtin_memcpy(escape.highs, highs, sizeof highs);
    *link = quad, link = &escape.next_quad, *link = kNoEscape;
  }
}

}  // namespace
}  // namespace lockstep
