#include "avx512.h"

#include "../vector/kernels.h"

const lockstep::Kernels lockstep::kAvx512 = kAllKernels;
