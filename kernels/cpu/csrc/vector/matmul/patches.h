// One task of a matmul, and its dot products: in either arithmetic, from weights in any format.
#pragma once

#include "chains.h"
#include "compact_tile.h"
#include "expand_codes.h"

namespace lockstep {
namespace {

constexpr int kPatchRows = 32 * kTileRows;
constexpr int kPatchWidth = kTilePanels * kPanel;
constexpr int kExpandedInputs = 1024;

constexpr struct Ones {
  float values[kPatchRows];
  constexpr Ones() : values() {
    for (float& value : values) value = 1;
  }
} kOnes;

// What a thread needs to run patches.
struct Room {
  alignas(64) float results[3 * kPatchRows * kPatchWidth];
  alignas(64) uint32_t expanded[(kExpandedInputs / 2 + 1) * kPatchWidth];
};

// Some rows by a few panels.
struct Patch {
  int row;
  int column;
  int width;
  Chains chains;  // Over all the inputs, into the room's results.
  Upcoming next;  // The next task's panels.
  int turn;       // From this pair on, the prefetching is in those.
  const Matrix& matrix;
  const Multiplier* multiplier;
  const HeldGroup* held;  // [group][row], if the multiplier takes integers.
  Room* room;
  float* spare;  // Room for two more results.

  int size() const { return chains.rows * width; }

  // The dot products over inputs `begin` to `end`. `group` is the one at `begin`, and moves on.
  void dot(int begin, int end, int& group, float* out) const {
    if (matrix.coding) return dot_codes(begin, end, group, out);
    if (!matrix.escapes) return add_bf16(begin, end, group, out, false);
    if (!multiplier && chains.rows <= kCompactRows) {
      const int32_t ends[] = {begin, end};
      run_compact<false>(compact_chains(ends, group, out, false));
      group = group_at(end, group);
      return;
    }
    // The weights become bf16 once, a piece at a time.
    const int most = multiplier ? kGroup : kExpandedInputs;
    for (int from = begin, to; from < end; from = to) {
      to = min(from + most, end);
      if (matrix.groups.count) to = matrix.groups.borders[group_at(to, group)];
      add_piece(from, to, group, out, from > begin);
    }
  }

 private:
  // The one that has this input, or the count of groups for their end.
  int group_at(int input, int from) const {
    while (from < matrix.groups.count && matrix.groups.borders[from + 1] <= input) ++from;
    return from;
  }

  CompactChains compact_chains(const int32_t (&ends)[2], int group, float* out, bool resume) const {
    const Groups groups = matrix.groups.count ? Groups{matrix.groups.borders + group,
                                                       group_at(ends[1], group) - group}
                                              : Groups{ends, 1};
    return {chains,
            groups,
            matrix.groups.count > 0,
            out,
            resume,
            matrix.escapes,
            reinterpret_cast<const uint32_t*>(next.at)};
  }

  // The first third of this piece's like in the next task's panels is prefetched while it is
  // expanded, and the rest while it is multiplied.
  void add_piece(int begin, int end, int& group, float* out, bool resume) const {
    const int first = begin / (2 * kQuadPairs), quads = (end - begin) / (2 * kQuadPairs);
    const char* ahead = next.at + first * kQuadBytes;
    Patch rest = on_expanded(begin, end, {ahead + quads * kLine, next.panel, kLine / 2});
    const size_t stride = rest.chains.panel_stride;
    if (multiplier) {
      for (int p = 0; p < chains.panels; ++p)
        expand(chains.w + p * chains.panel_stride, matrix.escapes, first, quads,
               room->expanded + p * stride, ahead + p * next.panel);
    } else {
      // The first rows' multiply-adds hide the work.
      const int32_t ends[] = {begin, end};
      CompactChains leading = compact_chains(ends, group, out, resume);
      leading.kept = room->expanded, leading.kept_stride = stride;
      run_compact<true>(leading);
      rest.chains.rows -= kCompactRows, rest.chains.x += kCompactRows * chains.x_stride;
      out += kCompactRows * width;
    }
    rest.add_bf16(begin, end, group, out, resume);
  }

  void dot_codes(int begin, int end, int& block, float* out) const {
    const Coding& coding = *matrix.coding;
    const int32_t* borders = matrix.groups.borders;
    const int end_block = group_at(end, block);
    const char* w = reinterpret_cast<const char*>(chains.w);
    if (multiplier && multiplier->multiply_codes && !coding.order_blocks) {
      multiplier->multiply_codes({reinterpret_cast<const bf16*>(chains.x), chains.x_stride, held,
                                  chains.rows, &coding, borders, block, end_block, w, next.at,
                                  next.panel, chains.panels, out, chains.out_stride});
      block = end_block;
      return;
    }
    __builtin_memset(out, 0, size() * sizeof(float));
    for (int at = begin; at < end; at = borders[block]) {
      alignas(64) float scales[kPatchWidth];
      const int stop = borders[block + 1];
      const Patch part = on_expanded(
          at, stop, {next.at + coding.record_at(block, at), next.panel, 2 * coding.input_bytes});
      for (int p = 0; p < chains.panels; ++p)
        expand_codes(matrix, w + p * next.panel, block,
                     room->expanded + p * part.chains.panel_stride, scales + p * kPanel);
      if (coding.order_blocks) {
        part.add_bf16(at, stop, block, out, true);
        continue;
      }
      part.add_bf16(at, stop, block, spare, false);
      for (int r = 0; r < size(); r += width)
        for (int i = 0; i < width; i += kLanes)
          store(out + r + i, fma(load<Floats>(spare + r + i), load<Floats>(scales + i),
                                 load<Floats>(out + r + i)));
    }
  }

  // The same patch, with only these inputs' weights, which lie in the room as bf16.
  Patch on_expanded(int begin, int end, Upcoming ahead) const {
    Patch part = *this;
    part.chains.w = room->expanded - begin / 2 * kPanel;
    // The padding keeps the panels out of one cache set.
    part.chains.panel_stride = size_t((end - begin) / 2 + 1) * kPanel;
    part.chains.ahead = part.next = ahead.from(-begin / 2), part.turn = end / 2;
    return part;
  }

  // Goes on from the values in `out` if it is to `resume`.
  void add_bf16(int begin, int end, int& group, float* out, bool resume) const {
    if (!matrix.groups.count) return chain(begin / 2, end / 2, out, nullptr, resume);
    if (!multiplier) leading_groups(end, group, out, resume);
    for (int at = matrix.groups.borders[group]; at < end; at = matrix.groups.borders[++group]) {
      const int first = at / 2, pairs = matrix.groups.borders[group + 1] / 2 - first;
      const float* fades = at == begin && !resume ? nullptr : kOnes.values;
      if (!multiplier || pairs % multiplier->pairs) {
        chain(first, first + pairs, out, fades, false);
        continue;
      }
      multiplier->multiply({reinterpret_cast<const bf16*>(chains.x) + at, chains.x_stride,
                            held + group * chains.rows, chains.rows, chains.w + first * kPanel,
                            chains.panel_stride, chains.panels, pairs, out, chains.out_stride,
                            fades, next.from(first)});
    }
  }

  // As many groups as one pass of the tiles can take, if that is several.
  void leading_groups(int end, int& group, float* out, bool resume) const {
    const int32_t* borders = matrix.groups.borders + group;
    int count = 0;
    while (borders[count] < end && borders[count + 1] <= 2 * turn &&
           (borders[count + 1] - borders[count]) % (2 * kLongStride) == 0)
      ++count;
    if (count < 2) return;
    const int first = borders[0] / 2;
    Chains part = chains;
    part.x += borders[0], part.w += first * kPanel, part.ahead = chains.ahead.from(first);
    part.pairs = borders[count] / 2 - first, part.groups = {borders, count};
    part.out = out, part.resume = resume;
    run_chains(part);
    group += count;
  }

  // One chain over some of the pairs. With `fades`, it is added to `out`.
  void chain(int begin, int end, float* out, const float* fades, bool resume) const {
    Chains part = chains;
    part.out = fades ? spare : out, part.onto = out - part.out, part.resume = resume;
    for (int from = begin; from < end; from += part.pairs, part.resume = true) {
      part.pairs = (from < turn ? min(turn, end) : end) - from;
      part.fades = from + part.pairs == end ? fades : nullptr;
      part.x = chains.x + 2 * from;
      part.w = chains.w + from * kPanel;
      part.ahead = from < turn ? chains.ahead.from(from) : next.from(from - turn);
      run_chains(part);
    }
  }
};

}  // namespace
}  // namespace lockstep
