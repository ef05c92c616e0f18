// The arguments that are more than one buffer: matrices, experts and caches, with their checks.
#pragma once

#include <algorithm>

#include "buffer.h"
#include "indices.h"
#include "pack.h"

namespace lockstep {

using Array = nanobind::handle;

inline int panels_of(int outputs) { return (outputs + kPanel - 1) / kPanel; }

// The borders of a matrix's groups, or None in arithmetic 1.
struct GroupBuffer {
  GroupBuffer(Array borders_in, int inputs)
      : borders("groups", borders_in, {kAny}),
        groups{borders.data(), std::max(borders.size() - 1, 0)} {
    require(
        borders_in.is_none() || (groups.count && !borders[0] && borders[groups.count] == inputs),
        "the groups must cover the inputs");
    for (int g = 0; g < groups.count; ++g)
      require(borders[g] < borders[g + 1] && borders[g + 1] - borders[g] <= kGroup &&
                  borders[g] % 2 == 0,
              "a group must be 1 to 64 whole pairs");
  }

  Buffer<const int32_t> borders;
  Groups groups;
};

// Packed weights, checked once. The panels are compact if they come with a list of escapes.
struct PackedMatrix {
  PackedMatrix(Array panels_in, Array escapes_in, Array bias_in, Array groups_in, int outputs,
               int inputs, bool gated)
      : panels("panels", panels_in,
               {panels_of(outputs) * (gated ? 2 : 1), panel_words(inputs, !escapes_in.is_none())}),
        escapes("escapes", escapes_in, {kAny, kEscapeWords}),
        bias("bias", bias_in, {int64_t(panels.size()) * kPanel}),
        groups(groups_in, inputs),
        matrix{panels.data(),
               size_t(panels.size(1)),
               reinterpret_cast<const Escape*>(escapes.data()),
               outputs,
               inputs,
               bias.data(),
               groups.groups},
        gated(gated) {
    require(inputs > 0 && inputs % 2 == 0, "a matrix needs pairs of inputs");
    require(escapes_in.is_none() || (matrix.escapes && whole_quads(&inputs, 1) &&
                                     whole_quads(groups.borders.data(), groups.borders.size())),
            "compact weights must be cut into whole quads");
  }

  Buffer<const uint32_t> panels;
  Buffer<const int32_t> escapes;
  Buffer<const float> bias;
  GroupBuffer groups;
  Matrix matrix;
  bool gated;
};

// Some experts' slices. Each matrix is all of theirs, with each expert padded to whole panels.
struct PackedExperts {
  PackedExperts(int first, int count, const PackedMatrix& gate_up, const PackedMatrix& down,
                Array borders_in, int activation, float limit, float alpha)
      : first(first),
        count(count),
        gate_up(gate_up),
        down(down),
        borders("borders", borders_in, {kAny}),
        gate{Activation(activation), limit, alpha} {
    require(first >= 0 && count > 0 && count <= kMostExperts, "the experts' ids are out of range");
    require(activation >= 0 && activation <= 2, "there is no such activation");
    const auto stacked = [=](int outputs) { return int64_t(count) * panels_of(outputs) * kPanel; };
    require(gate_up.gated && gate_up.matrix.outputs == stacked(down.matrix.inputs) &&
                down.matrix.outputs == stacked(gate_up.matrix.inputs),
            "the experts' matrices do not fit each other");
  }

  int first, count;
  const PackedMatrix &gate_up, &down;
  Buffer<const int32_t> borders;
  Gate gate;
};

inline Router checked_router(int experts, int chosen, bool sigmoid, bool renormalised, float scale,
                             int groups, int kept_groups, int shared) {
  require(experts > 0 && experts <= kMostExperts && shared >= 0 && shared <= 2,
          "the router is out of range");
  require(kept_groups > 0 && kept_groups <= groups && experts % groups == 0 &&
              (groups == 1 || experts / groups >= 2),
          "groups must be equal, with at least two experts each");
  require(chosen > 0 && chosen <= experts / groups * kept_groups,
          "there are not so many experts to choose");
  return {experts, chosen, sigmoid, renormalised, scale, groups, kept_groups, Shared(shared)};
}

// In 16-bit elements.
inline int page_size(int head_dim, int version) {
  return 2 * kBlock * (panels_of(head_dim) * kPanel + (version == 2));
}

struct CacheBuffer {
  CacheBuffer(Array array, int head_dim, int version)
      : buffer("cache", array, {kAny, kAny, page_size(head_dim, version)}),
        cache{buffer.data(), buffer.size(), buffer.size(1), head_dim, size_t(buffer.size(2))} {
    require(version == 1 || head_dim <= 256, "arithmetic 2 takes heads of up to 256");
    require(head_dim > 0 && head_dim % 2 == 0 && cache.heads > 0, "heads must have an even size");
  }

  Buffer<bf16> buffer;
  Cache cache;
};

}  // namespace lockstep
