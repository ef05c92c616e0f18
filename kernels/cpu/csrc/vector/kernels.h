// Every kernel, for the instruction set that includes this file. It must first define:
//
//   kLanes, kAccumulators  floats in a vector, and vectors that a tile may keep in registers
//   fma(a, b, c)           a * b + c with one rounding
//   load_doubles(p)        kLanes / 2 floats, widened
//   nearest_integers(v)    as int32, ties to even; any fixed value for what is out of range
//   exact_fma(a, b, c)     fma for bf16 `a` and `b`, or else LOCKSTEP_PAIRED_DOT and
//   paired_dot(a, b, c)    two of those on a pair of bf16 in each lane, the odd element first
//
// Nothing here may use an inline function or template of the standard library: the linker would
// keep one copy of it, perhaps one built for instructions that this processor lacks.
#pragma once

#include "attention.h"
#include "experts.h"
#include "logits.h"
#include "matmul.h"
#include "routing.h"
#include "rowwise.h"

namespace lockstep {
namespace {

constexpr Kernels kAllKernels = {matmul,       gated_matmul,    exact_matmul,      route,
                                 expert_sums,  add_norm,        norm_across_heads, rotate_and_cache,
                                 attention,    to_listed_grids, extremes,          shares,
                                 total_weight, first_above};

}  // namespace
}  // namespace lockstep
