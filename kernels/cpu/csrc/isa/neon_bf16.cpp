// For arithmetic 2 only: BFDOT rounds in its own way, which is harmless where nothing rounds.
#include "neon.h"

#define LOCKSTEP_PAIRED_DOT

namespace lockstep {
namespace {

template <class Pairs>
LOCKSTEP_INLINE float32x4_t paired_dot(Pairs a, Pairs b, float32x4_t c) {
  return vbfdotq_f32(c, (bfloat16x8_t)a, (bfloat16x8_t)b);
}

}  // namespace
}  // namespace lockstep

#include "../vector/kernels.h"

const lockstep::Kernels lockstep::kNeonBf16 = kAllKernels;
