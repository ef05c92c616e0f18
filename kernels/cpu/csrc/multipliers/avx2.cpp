#include "../isa/avx2.h"

namespace lockstep {
namespace {

// With the intrinsics, GCC reorders a full tile and then spills its sums.
template <class Pairs, class Sums>
LOCKSTEP_INLINE Sums add_products(Pairs a, Pairs b, Sums c) {
  Sums products;
  asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
               : "+x"(c), "=&x"(products)
               : "x"(a), "x"(b));
  return c;
}

}  // namespace
}  // namespace lockstep

#include "integers.h"

const lockstep::Multiplier lockstep::kAvx2Integers = kIntegers;
