#include "avx2.h"

#include "../vector/kernels.h"

const lockstep::Kernels lockstep::kAvx2 = kAllKernels;
