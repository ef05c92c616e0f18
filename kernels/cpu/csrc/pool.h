// The threads of one backend, their scratch memory, and the floating-point mode they run in.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lockstep {

// Rounds to nearest with gradual underflow while it lives, whatever the caller had set.
class StandardFloats {
 public:
  StandardFloats();
  ~StandardFloats();
  StandardFloats(const StandardFloats&) = delete;
  StandardFloats& operator=(const StandardFloats&) = delete;

 private:
  uint64_t saved_;
};

// Tells the core that this thread is spinning.
void relax();

// Runs tasks on the caller and `threads - 1` helpers. One caller at a time.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  int threads() const;

  // Calls `body(task, thread)` once for each task. Each thread starts on a contiguous share, which
  // keeps its reads sequential, and then helps with what is left of the others'.
  template <class Body>
  void run(int64_t tasks, Body body) {
    run(tasks, &body,
        [](void* self, int task, int thread) { (*static_cast<Body*>(self))(task, thread); });
  }

  // Says where the next matmul's weights probably start. Between jobs, the helper that takes a
  // job's first tasks pulls them into its cache. Any address is safe.
  void read_ahead(const void* next);

  // Scratch is 64-byte aligned, and its content is lost when it grows.
  void reserve(size_t bytes_per_thread);
  void* scratch(int thread);
  void* shared_scratch(size_t bytes);

 private:
  void run(int64_t tasks, void* self, void (*call)(void*, int, int));

  struct State;
  State* state_;
};

}  // namespace lockstep
