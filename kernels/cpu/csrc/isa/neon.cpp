#include "neon.h"

#include "../vector/kernels.h"

const lockstep::Kernels lockstep::kNeon = kAllKernels;
