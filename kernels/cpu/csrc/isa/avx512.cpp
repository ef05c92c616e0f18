#include "avx512.h"

// On the processors that lack bf16, widening a weight costs as much as a multiply-add.
#define LOCKSTEP_WIDEN_ONCE

#include "../vector/kernels.h"

const lockstep::Kernels lockstep::kAvx512 = kAllKernels;
