#include "../isa/avx512.h"
#include "integers.h"

const lockstep::Multiplier lockstep::kVnni = kIntegers;
