// Puts a quantised matrix's rows into its panels.
#pragma once

#include "../ops.h"

namespace lockstep {

Coding coding_of(Values values, Scales scales, bool zeros, int order_blocks, const int32_t* orders);

struct PackCodes {
  const Kernels* kernels;
  Matrix matrix;  // Whose panels are written. They start as zeros.
  int first_output, rows;
  int first_panel, panel_step;  // As in `Pack`.
  const uint8_t* codes;         // [rows][inputs]
  // [rows][blocks], for the matrix's blocks or, with act-order, for the checkpoint's.
  const char* scales;
  const int8_t* zeros;
  float factor;
  // With act-order: the scales as float32, and which of the matrix's orders these rows have.
  const float* wide_scales;
  int order;
};

void pack_codes(const Context& context, const PackCodes& op);

}  // namespace lockstep
