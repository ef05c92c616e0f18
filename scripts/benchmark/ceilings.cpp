// Prints this machine's ceilings on all its cores: FLOP/s, then bytes read per second.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX512BF16__)
#define MULTIPLY_ADD "vdpbf16ps %1, %1, %0"
constexpr int kBytes = 64, kFlops = 64;
#elif defined(__AVX512F__)
#define MULTIPLY_ADD "vfmadd231ps %1, %1, %0"
constexpr int kBytes = 64, kFlops = 32;
#elif defined(__FMA__)
#define MULTIPLY_ADD "vfmadd231ps %1, %1, %0"
constexpr int kBytes = 32, kFlops = 16;
#else
constexpr int kBytes = 16, kFlops = 8;
#endif

typedef float Floats __attribute__((vector_size(kBytes)));
constexpr int kChains = 14, kStreams = 4;
constexpr long kRounds = 10'000'000, kRead = 512 << 20;

void multiply() {
  Floats sums[kChains] = {}, factor = {};
  for (long round = 0; round < kRounds; ++round)
#pragma GCC unroll 16
    for (Floats& sum : sums)
#ifdef MULTIPLY_ADD
      asm volatile(MULTIPLY_ADD : "+v"(sum) : "v"(factor));
#else
      asm volatile("fmla %0.4s, %1.4s, %1.4s" : "+w"(sum) : "w"(factor));
#endif
}

// Several streams at once, since one does not keep a core's memory requests full.
void read(const volatile char* bytes, long count) {
  for (long at = 0; at < count / kStreams; at += 64)
    for (int stream = 0; stream < kStreams; ++stream) bytes[stream * (count / kStreams - 4160) + at];
}

template <class Work>
double median_seconds(int threads, Work work) {
  double seconds[15];
  for (double& attempt : seconds) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> running;
    for (int thread = 0; thread < threads; ++thread) running.emplace_back(work, thread);
    for (std::thread& thread : running) thread.join();
    attempt = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(std::begin(seconds), std::end(seconds));
  return seconds[std::size(seconds) / 2];
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  char* bytes = static_cast<char*>(std::aligned_alloc(2 << 20, kRead));
  madvise(bytes, kRead, MADV_HUGEPAGE);
  std::memset(bytes, 1, kRead);
  const long share = kRead / threads;
  std::printf("%g %g\n",
              double(threads) * kRounds * kChains * kFlops / median_seconds(threads, [](int) { multiply(); }),
              kRead / median_seconds(threads, [&](int thread) { read(bytes + thread * share, share); }));
}
