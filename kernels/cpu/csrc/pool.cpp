#include "pool.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <memory>
#include <new>
#include <stdexcept>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#error "Lockstep's CPU kernels support x86-64 and 64-bit Arm"
#endif

namespace lockstep {

#if defined(__x86_64__)
StandardFloats::StandardFloats() : saved_(_mm_getcsr()) { _mm_setcsr(0x1F80); }
StandardFloats::~StandardFloats() { _mm_setcsr(static_cast<unsigned>(saved_)); }
void relax() { _mm_pause(); }
#else
StandardFloats::StandardFloats() {
  asm volatile("mrs %0, fpcr" : "=r"(saved_));
  asm volatile("msr fpcr, xzr" ::: "memory");
}
StandardFloats::~StandardFloats() { asm volatile("msr fpcr, %0" ::"r"(saved_) : "memory"); }
void relax() { asm volatile("yield"); }
#endif

namespace {

// Long enough to bridge the gap between two kernels, short enough to share a core.
constexpr auto kSpin = std::chrono::microseconds(150);

constexpr size_t kReadAhead = 384 << 10;  // Within a second-level cache.

template <class Ready>
bool spin_until(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int i = 0; i < 32; ++i) {
      if (ready()) return true;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

class Scratch {
 public:
  void* data() const { return memory_.get(); }
  void reserve(size_t bytes) {
    if (bytes <= size_) return;
    const size_t size = (bytes + bytes / 4 + 63) / 64 * 64;
    void* memory = std::aligned_alloc(64, size);
    if (!memory) throw std::bad_alloc();
    memory_.reset(memory);
    size_ = size;
  }

 private:
  std::unique_ptr<void, void (*)(void*)> memory_{nullptr, std::free};
  size_t size_ = 0;
};

struct Seat {
  // The end of this thread's share in the high half, its next task in the low half. They are one
  // word so that a helper that wakes late can only ever claim a task of the current job.
  alignas(64) std::atomic<uint64_t> share{0};
  alignas(64) Scratch scratch;
};

}  // namespace

struct Pool::State {
  explicit State(int threads) : seats(threads) {}

  void work(int thread) {
    const int count = static_cast<int>(seats.size());
    int64_t done = 0;
    for (int i = 0; i < count; ++i) {
      std::atomic<uint64_t>& share = seats[(thread + i) % count].share;
      uint64_t seen = share.load(std::memory_order_relaxed);
      while (static_cast<uint32_t>(seen) < (seen >> 32)) {
        if (!share.compare_exchange_weak(seen, seen + 1, std::memory_order_acquire)) continue;
        call(self, static_cast<int>(static_cast<uint32_t>(seen)), thread);
        ++done;
        seen = share.load(std::memory_order_relaxed);
      }
    }
    if (done) unfinished.fetch_sub(done, std::memory_order_release);
  }

  void help(int thread) {
    StandardFloats mode;
    const char *wanted = nullptr, *fetched = nullptr;
    for (uint32_t seen = 0;;) {
      const auto called = [&] { return job.load(std::memory_order_relaxed) != seen; };
      if (thread == 1) {
        if (const char* next = ahead.load(std::memory_order_relaxed); next != wanted)
          wanted = fetched = next;
        while (wanted && size_t(fetched - wanted) < kReadAhead && !called())
          for (int line = 0; line < 8; ++line, fetched += 64) __builtin_prefetch(fetched, 0, 2);
      }
      if (!spin_until(called)) job.wait(seen);
      seen = job.load();
      if (stopping.load()) return;
      work(thread);
    }
  }

  void stop() {
    stopping.store(true);
    job.fetch_add(1);
    job.notify_all();
    for (std::thread& helper : helpers) helper.join();
  }

  std::vector<Seat> seats;
  std::vector<std::thread> helpers;
  Scratch shared;
  const pid_t owner = getpid();
  alignas(64) std::atomic<uint32_t> job{0};
  std::atomic<bool> stopping{false};
  std::atomic<const char*> ahead{nullptr};
  void* self = nullptr;
  void (*call)(void*, int, int) = nullptr;
  alignas(64) std::atomic<int64_t> unfinished{0};
};

Pool::Pool(int threads) {
  if (threads < 1) throw std::invalid_argument("a pool needs at least one thread");
  auto state = std::make_unique<State>(threads);
  try {
    for (int thread = 1; thread < threads; ++thread)
      state->helpers.emplace_back(&State::help, state.get(), thread);
  } catch (...) {
    state->stop();
    throw;
  }
  state_ = state.release();
}

Pool::~Pool() {
  if (getpid() != state_->owner) return;  // A forked child has no helpers to join.
  state_->stop();
  delete state_;
}

int Pool::threads() const { return static_cast<int>(state_->seats.size()); }

void Pool::run(int64_t tasks, void* self, void (*call)(void*, int, int)) {
  if (tasks > INT32_MAX) throw std::length_error("too many tasks for one kernel call");
  StandardFloats mode;
  State& state = *state_;
  const uint64_t count = state.seats.size();
  if (count == 1 || tasks <= 1) {
    for (int task = 0; task < tasks; ++task) call(self, task, 0);
    return;
  }
  state.self = self;
  state.call = call;
  state.unfinished.store(tasks, std::memory_order_relaxed);
  // The first share is a helper's, which has read ahead in it. The last is the caller's.
  const auto border = [&](uint64_t thread) { return (thread * tasks + count - 1) / count; };
  for (uint64_t thread = 0; thread < count; ++thread)
    state.seats[(thread + 1) % count].share.store(border(thread + 1) << 32 | border(thread),
                                                  std::memory_order_release);
  state.job.fetch_add(1);
  state.job.notify_all();
  state.work(0);
  const auto finished = [&] { return state.unfinished.load(std::memory_order_acquire) == 0; };
  while (!spin_until(finished)) std::this_thread::yield();
}

void Pool::read_ahead(const void* next) {
  state_->ahead.store(static_cast<const char*>(next), std::memory_order_relaxed);
}

void Pool::reserve(size_t bytes_per_thread) {
  for (Seat& seat : state_->seats) seat.scratch.reserve(bytes_per_thread);
}

void* Pool::scratch(int thread) { return state_->seats[thread].scratch.data(); }

void* Pool::shared_scratch(size_t bytes) {
  state_->shared.reserve(bytes);
  return state_->shared.data();
}

}  // namespace lockstep
