#include "exchange.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstring>

#include "pool.h"

namespace lockstep {
namespace {

constexpr size_t kPiece = 256 << 10;

}  // namespace

// A rank writes round n only after it has seen every peer publish round n - 1, and by then they
// have all finished reading round n - 2. So two buffers are enough.
struct Exchange::Post {
  alignas(64) std::atomic<uint32_t> round;
  std::atomic<uint32_t> sleepers;
  std::atomic<uint32_t> abandoned;
  alignas(64) char data[2][kPiece];
};

size_t Exchange::bytes_needed(int ranks) { return ranks * sizeof(Post); }

Exchange::Exchange(void* memory, int rank, int ranks, bool spin)
    : memory_(memory), rank_(rank), ranks_(ranks), spin_(spin) {}

Exchange::Post& Exchange::post(int rank) const { return static_cast<Post*>(memory_)[rank]; }

void Exchange::abandon() {
  for (int rank = 0; rank < ranks_; ++rank) post(rank).abandoned.store(1);
}

void Exchange::publish(const void* data, size_t bytes) {
  Post& own = post(rank_);
  std::memcpy(own.data[++round_ % 2], data, bytes);
  own.round.store(round_);
  if (own.sleepers.load()) syscall(SYS_futex, &own.round, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

const char* Exchange::receive(int rank) const {
  Post& peer = post(rank);
  const auto behind = [&] { return peer.round.load() == round_ - 1; };
  if (spin_ && behind()) {
    // Yielding lets the driver, or a peer that shares this core after all, go on meanwhile.
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(2);
    while (behind() && std::chrono::steady_clock::now() < deadline) {
      for (int i = 0; i < 256 && behind(); ++i) relax();
      if (behind()) sched_yield();
    }
  }
  while (behind()) {
    if (peer.abandoned.load()) throw Abandoned("another rank has left the group");
    const timespec nap = {0, 50'000'000};
    peer.sleepers.fetch_add(1);
    syscall(SYS_futex, &peer.round, FUTEX_WAIT, round_ - 1, &nap, nullptr, 0);
    peer.sleepers.fetch_sub(1);
  }
  return peer.data[round_ % 2];
}

void Exchange::all_reduce(int64_t* values, size_t count) {
  constexpr size_t kCount = kPiece / sizeof(int64_t);
  for (size_t at = 0; at < count; at += kCount) {
    const size_t size = std::min(kCount, count - at);
    uint64_t* sums = reinterpret_cast<uint64_t*>(values + at);
    publish(sums, size * sizeof(uint64_t));
    for (int other = 1; other < ranks_; ++other) {
      const auto* theirs = reinterpret_cast<const uint64_t*>(receive((rank_ + other) % ranks_));
      for (size_t i = 0; i < size; ++i) sums[i] += theirs[i];
    }
  }
}

void Exchange::all_gather(const char* own, size_t rows, size_t row_bytes, char* out) {
  const size_t bytes = rows * row_bytes;
  for (size_t at = 0; at < bytes; at += kPiece) {
    const size_t size = std::min(kPiece, bytes - at);
    publish(own + at, size);
    for (int other = 0; other < ranks_; ++other) {
      const int rank = (rank_ + other) % ranks_;
      const char* theirs = receive(rank);
      for (size_t done = 0, run; done < size; done += run) {
        const size_t row = (at + done) / row_bytes, within = (at + done) % row_bytes;
        run = std::min(size - done, row_bytes - within);
        std::memcpy(out + (row * ranks_ + rank) * row_bytes + within, theirs + done, run);
      }
    }
  }
}

}  // namespace lockstep
