// Turns a checkpoint's rows into panels of bf16, on their grids in arithmetic 2.
#pragma once

#include "ops.h"

namespace lockstep {

enum class Stored { kBf16, kFloat16, kFloat32 };

struct Pack {
  const char* source;  // Need not be aligned.
  Stored type;
  int rows;
  int inputs;
  size_t row_bytes;
  int first_output;
  int panel_step;  // 2 when this source has every other panel.
  bf16* panels;
  Groups groups;
  decltype(Kernels::to_grids) to_grids;
};

void pack(const Context& context, const Pack& op);

}  // namespace lockstep
