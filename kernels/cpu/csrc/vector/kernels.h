// Every kernel, for the instruction set that includes this file. It must first define:
//
//   kLanes, kAccumulators  floats in a vector, and vectors that a tile may keep in registers
//   fma(a, b, c)           a * b + c with one rounding
//   load_doubles(p)        kLanes / 2 floats, widened
//   load_signed_bytes(p), load_signed_halves(p)   kLanes integers of 8 or 16 bits, widened
//   nearest_integers(v)    as int32, ties to even; any fixed value for what is out of range
//   look_up(table, v)      of 16 bytes, the one that each byte of v names
//   to_bytes(a, b)         two vectors of 16-bit numbers under 256 as one of bytes, in any order
//   join_bytes<N>(lo, hi)  the Nth of those two vectors again, from its low and its high bytes
//   exact_fma(a, b, c)     fma for bf16 `a` and `b`, or else LOCKSTEP_PAIRED_DOT and
//   paired_dot(a, b, c)    two of those on a pair of bf16 in each lane, the odd element first
//
// Nothing here may use an inline function or template of the standard library: the linker would
// keep one copy of it, perhaps one built for instructions that this processor lacks.
#pragma once

#include "attention/attention.h"
#include "delta.h"
#include "logits.h"
#include "matmul/experts.h"
#include "matmul/matmul.h"
#include "routing.h"
#include "rowwise.h"

namespace lockstep {
namespace {

constexpr Kernels kAllKernels = {
    matmul,       gated_matmul,      exact_matmul,     route,         expert_sums,
    add_norm,     norm_across_heads, rotate_and_cache, attention,     delta_rule,
    gated,        to_listed_grids,   choose_table,     compact_panel, expand,
    expand_codes, unit_of_grid,      extremes,         shares,        total_weight,
    first_above};

}  // namespace
}  // namespace lockstep
