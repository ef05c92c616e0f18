// Which builds of the kernels this processor can run.
#pragma once

#include <string>
#include <vector>

#include "ops.h"

namespace lockstep {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

// Fastest first.
inline std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512bf16")) sets.push_back({"avx512_bf16", &kAvx512Bf16});
    sets.push_back({"avx512", &kAvx512});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    sets.push_back({"avx2", &kAvx2});
#else
  sets.push_back({"neon", &kNeon});
#endif
  sets.push_back({"portable", &kPortable});
  return sets;
}

}  // namespace lockstep
