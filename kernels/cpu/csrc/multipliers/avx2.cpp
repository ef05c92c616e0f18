#include "../isa/avx2.h"

namespace lockstep {
namespace {

// With the intrinsics, GCC reorders a full tile and then spills its sums.
template <class Pairs, class Sums>
LOCKSTEP_INLINE Sums add_products(Pairs a, Pairs b, Sums c) {
  asm volatile("vpmaddwd %2, %1, %%ymm15; vpaddd %%ymm15, %0, %0"
               : "+x"(c)
               : "x"(a), "x"(b)
               : "xmm15");
  return c;
}

}  // namespace
}  // namespace lockstep

#include "integers.h"

const lockstep::Multiplier lockstep::kAvx2Integers = kIntegers;
