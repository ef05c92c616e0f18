// The arguments that are more than one buffer: matrices, experts and caches, with their checks.
#pragma once

#include <algorithm>

#include "../weights/pack.h"
#include "../weights/pack_codes.h"
#include "buffer.h"
#include "indices.h"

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

struct CheckedCoding {
  CheckedCoding(int values, int scales, bool zeros, int order_blocks, Array orders_in)
      : orders("orders", orders_in, {kAny, kAny}),
        coding(coding_of(Values(values), Scales(scales), zeros, order_blocks, orders.data())) {
    const bool integers = coding.values == Values::kInt4 || coding.values == Values::kInt8;
    require(values >= 0 && values <= 3 && scales >= 0 && scales <= 4 &&
                (integers || !(zeros || order_blocks)) &&
                (coding.values != Values::kFp8 || coding.scales == Scales::kFloat32) &&
                (!order_blocks || coding.scales < Scales::kE4m3),
            "there is no such format");
    require(order_blocks >= 0 && order_blocks <= 1 << 16 && orders_in.is_none() == !order_blocks &&
                all_below(orders.data(), int64_t(orders.size()) * orders.size(1), order_blocks),
            "an input's block lies outside the scales");
  }

  int64_t panel_words(int inputs, int blocks) const {
    return (coding.record_at(blocks, inputs) + 63) / 64 * 16;
  }

  Buffer<const int32_t> orders;
  Coding coding;
};

// Packed weights, checked once. The panels are compact if they come with a list of escapes, and
// quantised if they come with a coding and its blocks.
struct PackedMatrix {
  PackedMatrix(Array panels_in, Array bias_in, Array groups_in, int outputs, int inputs, bool gated,
               Array escapes_in, const CheckedCoding* coding, Array blocks_in)
      : grids(groups_in, inputs),
        blocks(coding ? blocks_in : groups_in, inputs),
        panels("panels", panels_in,
               {panels_of(outputs) * (gated ? 2 : 1),
                coding ? coding->panel_words(inputs, blocks.groups.count)
                       : panel_words(inputs, !escapes_in.is_none())}),
        escapes("escapes", escapes_in, {kAny, kEscapeWords}),
        bias("bias", bias_in, {int64_t(panels.size()) * kPanel}),
        coding(coding),
        matrix{panels.data(),
               size_t(panels.size(1)),
               reinterpret_cast<const Escape*>(escapes.data()),
               outputs,
               inputs,
               bias.data(),
               blocks.groups,
               grids.groups,
               coding ? &coding->coding : nullptr},
        gated(gated) {
    require(inputs > 0 && inputs % 2 == 0, "a matrix needs pairs of inputs");
    const int32_t *cuts = blocks.borders.data(), *end = cuts + blocks.borders.size();
    require(escapes_in.is_none() || (matrix.escapes && !coding && whole_quads(&inputs, 1) &&
                                     whole_quads(cuts, end - cuts)),
            "compact weights must be cut into whole quads");
    if (!coding) return;
    require(grids.groups.count && std::includes(cuts, end, &grids.borders[0],
                                                &grids.borders[0] + grids.borders.size()),
            "quantised weights need arithmetic 2, and blocks within its groups");
    require(std::all_of(cuts, end, [](int32_t at) { return at % kCodeAlignment == 0; }),
            "quantised blocks must be multiples of 16 inputs");
    require(!coding->orders.size() || coding->orders.size(1) == inputs,
            "an order must name each input's block");
  }

  GroupBuffer grids, blocks;
  Buffer<const uint32_t> panels;
  Buffer<const int32_t> escapes;
  Buffer<const float> bias;
  const CheckedCoding* coding;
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

// Its blocks may lie apart, in the pages of a pool.
struct CacheBuffer {
  CacheBuffer(Array array, int head_dim, int version) : raw(array, PyBUF_STRIDES | PyBUF_WRITABLE) {
    require(version == 1 || head_dim <= kLargestGroup || head_dim == 2 * kLargestGroup,
            "arithmetic 2 takes heads of up to 256, or of 512");
    require(head_dim > 0 && head_dim % 2 == 0, "heads must have an even size");
    const Py_buffer& view = raw.view;
    const int64_t page = page_size(head_dim, version);
    require(view.itemsize == 2 && view.ndim == 3 && view.shape[0] <= INT32_MAX &&
                view.shape[1] > 0 && view.shape[2] == page && view.strides[2] == 2 &&
                (view.shape[1] == 1 || view.strides[1] == 2 * page) && view.strides[0] >= 0 &&
                view.strides[0] % 4 == 0,
            "cache has the wrong shape or item size");
    cache = {static_cast<bf16*>(view.buf),
             int(view.shape[0]),
             int(view.shape[1]),
             head_dim,
             size_t(page),
             size_t(view.strides[0] / 2)};
  }

  RawBuffer raw;
  Cache cache;
};

}  // namespace lockstep
