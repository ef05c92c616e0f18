#include "avx512.h"

#define LOCKSTEP_PAIRED_DOT

namespace lockstep {
namespace {

template <class Pairs>
LOCKSTEP_INLINE __m512 paired_dot(Pairs a, Pairs b, __m512 c) {
  return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}

}  // namespace
}  // namespace lockstep

#include "../vector/kernels.h"

const lockstep::Kernels lockstep::kAvx512Bf16 = kAllKernels;
