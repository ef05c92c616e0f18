#include "../isa/avx512.h"

#include "integers.h"

const lockstep::Multiplier lockstep::kAvx512Integers = kIntegers;
