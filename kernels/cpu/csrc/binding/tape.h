// A recording of kernel calls, which one call from Python repeats on the same buffers.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <vector>

namespace lockstep {

class Tape {
 public:
  // Calls `work`, and returns its result. The kernels that it calls on this thread run as usual.
  nanobind::object record(const nanobind::callable& work) {
    struct Restore {
      Tape* outer;
      ~Restore() { recording_ = outer; }
    } restore{recording_};
    recording_ = this;
    return work();
  }

  void replay() const {
    const nanobind::gil_scoped_release release;
    for (const auto& call : calls_) call();
  }

  // Runs a call, which must hold its arguments by value, without the GIL.
  template <class Call>
  static void run(const Call& call) {
    if (recording_) recording_->calls_.emplace_back(call);
    const nanobind::gil_scoped_release release;
    call();
  }

  // Whatever a call points into must live as long as the recording.
  static void keep(nanobind::handle object) {
    if (recording_) recording_->kept_.push_back(nanobind::borrow(object));
  }

  template <class Bound>
  static void keep(const Bound* bound) {
    if (recording_) keep(nanobind::find(*bound));
  }

 private:
  static inline thread_local Tape* recording_ = nullptr;
  std::vector<std::function<void()>> calls_;
  std::vector<nanobind::object> kept_;
};

}  // namespace lockstep
