// Turns a checkpoint's rows into panels of bf16.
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
};

void pack(Pool& pool, const Pack& op);

}  // namespace lockstep
