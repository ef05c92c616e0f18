// What each instruction set's file starts from.
#pragma once

#include "../ops.h"

#define LOCKSTEP_INLINE inline __attribute__((always_inline))
#define LOCKSTEP_UNROLL _Pragma("GCC unroll 16")
