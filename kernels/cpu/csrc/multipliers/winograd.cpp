#include "../isa/avx512.h"

#define LOCKSTEP_WINOGRAD
#include "integers.h"

const lockstep::Multiplier lockstep::kVnniWinograd = kIntegers;
