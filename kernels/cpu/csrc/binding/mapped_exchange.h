// The collectives of one host's ranks, over memory that Python has mapped.
#pragma once

#include "../exchange.h"
#include "arguments.h"

namespace lockstep {
namespace {

struct MappedExchange {
  MappedExchange(Array memory_in, int rank, int ranks, bool spin)
      : memory("memory", memory_in, {int64_t(Exchange::bytes_needed(ranks))}),
        exchange(memory.data(), rank, ranks, spin) {
    require(rank >= 0 && rank < ranks, "the rank lies outside the group");
  }

  void all_reduce(Array values_in) {
    const RawBuffer values(values_in, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
    require(values.view.itemsize == sizeof(int64_t), "only int64 can be summed exactly");
    Tape::keep(this);
    Tape::run([this, view = values.view] {
      exchange.all_reduce(static_cast<int64_t*>(view.buf), view.len / sizeof(int64_t));
    });
  }

  void all_gather(Array own_in, Array out_in) {
    const RawBuffer own(own_in, PyBUF_C_CONTIGUOUS),
        out(out_in, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
    require(out.view.len == own.view.len * exchange.ranks(), "out must hold every rank's part");
    const size_t rows = own.view.ndim ? own.view.shape[0] : 1;
    if (rows == 0) return;
    Tape::keep(this);
    Tape::run([this, rows, from = own.view, to = out.view.buf] {
      exchange.all_gather(static_cast<const char*>(from.buf), rows, from.len / rows,
                          static_cast<char*>(to));
    });
  }

  Buffer<char> memory;
  Exchange exchange;
};

}  // namespace
}  // namespace lockstep
