// Which builds of the kernels this processor can run.
#pragma once

#include <string>
#include <vector>

#include "ops.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#else
#include <sys/auxv.h>
#endif

namespace lockstep {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
  const Multiplier* multiplier = nullptr;
  const Multiplier* of_codes = multiplier && multiplier->multiply_codes ? multiplier : nullptr;
};

#if defined(__x86_64__)
// Linux lets a process use the tile unit only once it has asked for room to save its registers.
inline bool may_use_amx() {
  constexpr unsigned kBf16AndTiles = 1 << 22 | 1 << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kBf16AndTiles) == kBf16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

// Fastest first.
inline std::vector<InstructionSet> instruction_sets(int version) {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    const bool vnni = __builtin_cpu_supports("avx512vnni");
    const bool bf16 = __builtin_cpu_supports("avx512bf16");
    if (version == 2 && bf16 && vnni && may_use_amx())
      sets.push_back({"amx", &kAvx512Bf16, &kAmx, &kVnni});
    const size_t first = sets.size();
    if (version == 2 && vnni) sets.push_back({"avx512_vnni", &kAvx512, &kVnni});
    sets.push_back({"avx512", &kAvx512, &kAvx512Integers});
    // vdpbf16ps has twice the rate of a fused multiply-add on AMD, and under half of it on Intel.
    // Only AMD has the spare adders that Winograd's inner product needs.
    if (bf16)
      sets.insert(__builtin_cpu_is("intel") ? sets.end() : sets.begin() + first,
                  {"avx512_bf16", &kAvx512Bf16, vnni ? &kVnniWinograd : nullptr});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    sets.push_back({"avx2", &kAvx2, &kAvx2Integers});
#else
  constexpr unsigned long kBf16 = 1 << 14;
  if (version == 2 && getauxval(AT_HWCAP2) & kBf16)
    sets.push_back({"neon_bf16", &kNeonBf16, &kBfmmla});
  sets.push_back({"neon", &kNeon});
#endif
  sets.push_back({"portable", &kPortable});
  return sets;
}

}  // namespace lockstep
