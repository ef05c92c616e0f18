// Collectives between the ranks of one host, through memory that they all map.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

namespace lockstep {

struct Abandoned : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Exchange {
 public:
  // The memory starts as zeros.
  static size_t bytes_needed(int ranks);

  // `spin` says that each rank has a core to wait on.
  Exchange(void* memory, int rank, int ranks, bool spin);

  int ranks() const { return ranks_; }
  void all_reduce(int64_t* values, size_t count);
  // Each row of `out` is that row of every rank's `own`, side by side.
  void all_gather(const char* own, size_t rows, size_t row_bytes, char* out);

  // Makes every wait, now and later, throw Abandoned on every rank.
  void abandon();

 private:
  struct Post;
  Post& post(int rank) const;
  void publish(const void* data, size_t bytes);
  const char* receive(int rank) const;

  void* memory_;
  int rank_, ranks_;
  bool spin_;
  uint32_t round_ = 0;
};

}  // namespace lockstep
