// Checks the indices that a kernel's arrays hold. They may differ in each replay of a tape.
#pragma once

#include <algorithm>

#include "../ops.h"
#include "buffer.h"

namespace lockstep {

inline bool all_below(const int32_t* values, int64_t count, int64_t limit) {
  return std::all_of(values, values + count, [&](int32_t v) { return v >= 0 && v < limit; });
}

inline bool whole_quads(const int32_t* borders, int count) {
  return std::all_of(borders, borders + count,
                     [](int32_t at) { return at % (2 * kQuadPairs) == 0; });
}

template <class Op>
void check_indices(const Op&) {}

inline void check_indices(const Matmul& op) {
  const Groups groups = op.matrix.groups;
  for (int at = 0; groups.count && at < op.matrix.inputs; at += kSpan)
    require(std::binary_search(groups.borders, groups.borders + groups.count, at),
            "spans must be whole groups");
}

inline void check_slices(const Matrix& matrix, const int32_t* borders, int slices) {
  require(slices > 0 && borders[0] == 0 && borders[slices] == matrix.inputs,
          "the slices must cover the inputs");
  for (int s = 0; s < slices; ++s)
    require(borders[s] < borders[s + 1] && borders[s] % 2 == 0, "slices must be whole pairs");
  require(!matrix.escapes || whole_quads(borders, slices), "slices must be whole quads");
  const Groups groups = matrix.groups;
  const int32_t* end = groups.borders + groups.count + 1;
  require(!groups.count || std::includes(groups.borders, end, borders, borders + slices + 1),
          "slices must be whole groups");
}

inline void check_indices(const ExactMatmul& op) { check_slices(op.matrix, op.borders, op.slices); }
inline void check_indices(const ExpertSums& op) { check_slices(op.down, op.borders, op.slices); }

inline void check_indices(const RotateAndCache& op) {
  require(all_below(op.slots, op.rows, int64_t(op.cache.blocks) * kBlock),
          "a slot lies outside the cache");
}

inline void check_starts(const int32_t* starts, int sequences, int rows) {
  require(
      starts[0] == 0 && starts[sequences] == rows && std::is_sorted(starts, starts + sequences + 1),
      "the sequences must cover the rows");
}

inline void check_indices(const DeltaRule& op) {
  check_starts(op.starts, op.sequences, op.rows);
  for (const int32_t* table : {op.reads, op.writes})
    require(std::all_of(table, table + int64_t(op.rows) * op.table_width,
                        [&](int32_t page) { return page < op.pages; }),
            "a state lies outside the pool");
}

inline void check_indices(const Attention& op) {
  require(op.window >= 0 && all_below(op.head_map, op.heads, op.cache.heads) &&
              all_below(op.tables, int64_t(op.sequences) * op.table_width, op.cache.blocks) &&
              all_below(op.positions, op.rows, int64_t(op.table_width) * kBlock),
          "a head, block or position lies outside the cache");
  check_starts(op.starts, op.sequences, op.rows);
  for (int s = 0; s < op.sequences; ++s)
    for (int row = op.starts[s] + 1; row < op.starts[s + 1]; ++row)
      require(op.positions[row] == op.positions[row - 1] + 1, "positions must be consecutive");
}

}  // namespace lockstep
