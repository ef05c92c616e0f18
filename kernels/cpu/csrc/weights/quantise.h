// Quantises a checkpoint's rows, with the bits of kernels/reference/quantise.py.
#pragma once

#include <nanobind/nanobind.h>

namespace lockstep {

// `source` is [rows, inputs] with any strides, and `stored` is its `Stored`. `values` is "int4",
// "int8" or "fp8". It fills in `codes` [rows, inputs] and `scales` [rows, blocks], which are
// float32 for fp8 and bf16 for integers.
void quantise(nanobind::handle source, int stored, const char* values, int block, int threads,
              bool portable, nanobind::handle codes, nanobind::handle scales);

}  // namespace lockstep
