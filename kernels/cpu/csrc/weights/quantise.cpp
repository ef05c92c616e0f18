#include "quantise.h"

#include <algorithm>
#include <cstring>
#include <string_view>

#include "../binding/buffer.h"
#include "../pool.h"
#include "pack.h"

// No vector crosses a call: `flatten` inlines every function that takes one.
#pragma GCC diagnostic ignored "-Wpsabi"

namespace lockstep {
namespace {

constexpr int kLongestBlock = 128;
constexpr int kTaskRows = 16;
constexpr float kPeakCodes[] = {-7, -7.5, -8, -8.5};  // Where int4's search tries a block's peak.

struct Job {
  const char* source;  // Need not be aligned.
  Stored type;
  ptrdiff_t row_bytes, column_bytes;
  int rows, inputs, block, blocks;
  Values values;
  uint8_t* codes;
  void* scales;
};

template <class T>
T read(const char* at) {
  T value;
  std::memcpy(&value, at, sizeof(T));
  return value;
}

template <class T, int N>
using Vector [[gnu::vector_size(N * sizeof(T))]] = T;

// One block of each of N rows. A lane is a row, so no sum crosses lanes or depends on N.
template <int N>
class Blocks {
  using Floats = Vector<float, N>;
  using Ints = Vector<int32_t, N>;
  using Words = Vector<uint32_t, N>;

 public:
  Blocks(const Job& job, int row, int block)
      : job_(job),
        row_(row),
        rows_(std::min(N, job.rows - row)),
        block_(block),
        count_(std::min(job.block, job.inputs - block * job.block)) {}

  void quantise() {
    load();
    const Floats peak = find_peak();
    if (job_.values == Values::kFp8) return store_fp8(size_of(peak) / 448);
    if (job_.values == Values::kInt8) return store_integers(peak * (-1.f / 128), 128);
    store_integers(searched_scale(peak), 8);
  }

 private:
  static constexpr float kRounder = 0x1.8p23f;  // Adding it leaves an integer in the low bits.

  static Floats all(float value) { return Floats{} + value; }
  static Floats size_of(const Floats& x) { return Floats(Words(x) & 0x7FFFFFFF); }
  static Floats inverse_of(const Floats& x) { return x == 0 ? Floats{} : 1 / x; }

  // `kRounder` plus the nearest integer in [-limit, limit). Integers clamp faster than floats.
  static Ints nearest(const Floats& x, int limit) {
    const Ints least = Ints(all(kRounder)) - limit, most = least + (2 * limit - 1);
    const Ints rounded = Ints(x + kRounder), raised = rounded > least ? rounded : least;
    return raised < most ? raised : most;
  }

  static Words widened_float16(const Words& half) {
    const Ints size = Ints(half & 0x7FFF);
    const Ints subnormal = Ints(__builtin_convertvector(size, Floats) * 0x1p-24f);
    const Ints normal = (size << 13) + ((127 - 15) << 23);
    const Ints wide = size < 0x400 ? subnormal : size >= 0x7C00 ? normal | 0x7F800000 : normal;
    return (half & 0x8000) << 16 | Words(wide);
  }

  // A NaN stays too large, though it may not stay a NaN.
  static Floats to_bf16(const Words& bits) {
    const Ints size = Ints(bits & 0x7FFFFFFF);
    const Words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
    return flushed(size > 0x7F800000 ? bits & 0xFFFF0000 : rounded, bits);
  }

  static Floats flushed(const Words& value, const Words& unrounded) {
    return Floats(Ints(unrounded & 0x7FFFFFFF) < (127 - 50) << 23 ? Words{} : value);
  }

  // Lanes past the last row repeat it.
  template <class T>
  void gather(int count, ptrdiff_t step, Words* out) const {
    const char* from[N];
    for (int lane = 0; lane < N; ++lane)
      from[lane] = job_.source + (row_ + std::min(lane, rows_ - 1)) * job_.row_bytes +
                   block_ * job_.block * job_.column_bytes;
    for (int i = 0; i < count; ++i) {
      Words words = {};
      for (int lane = 0; lane < N; ++lane) words[lane] = read<T>(from[lane] + i * step);
      out[i] = words;
    }
  }

  void load() {
    Words bits[kLongestBlock];
    const ptrdiff_t step = job_.column_bytes;
    if (job_.type == Stored::kBf16 && step == sizeof(bf16)) {
      gather<uint32_t>(count_ / 2, 2 * sizeof(bf16), bits);
      for (int i = 0; i < count_ / 2; ++i) {
        const Words low = bits[i] << 16, high = bits[i] & 0xFFFF0000;
        x_[2 * i] = flushed(low, low);
        x_[2 * i + 1] = flushed(high, high);
      }
    } else if (job_.type == Stored::kFloat32) {
      gather<uint32_t>(count_, step, bits);
      for (int i = 0; i < count_; ++i) x_[i] = to_bf16(bits[i]);
    } else {
      gather<uint16_t>(count_, step, bits);
      for (int i = 0; i < count_; ++i)
        x_[i] = to_bf16(job_.type == Stored::kBf16 ? bits[i] << 16 : widened_float16(bits[i]));
    }
  }

  // The value of the largest size, and of two the positive one. Notes which blocks are too large.
  Floats find_peak() {
    Ints most = {};  // A size, with 1 in its lowest bit if the value is positive.
    for (int i = 0; i < count_; ++i) {
      const Ints key = Ints(Words(size_of(x_[i])) | ~Words(x_[i]) >> 31);
      most = most > key ? most : key;
    }
    too_large_ = most >= (127 + 40) << 23;
    return Floats((Words(most) & ~1u) | ~Words(most) << 31);
  }

  Floats searched_scale(const Floats& peak) const {
    const Floats inverse = inverse_of(peak);
    Floats best = {}, scale = {};
    for (const float peak_code : kPeakCodes) {
      const Floats factor = peak_code * inverse;
      Floats products = {}, squares = {};
#pragma GCC unroll 4
      for (int i = 0; i < count_; ++i) {
        const Floats code = Floats(nearest(x_[i] * factor, 8)) - kRounder;
        const Floats weighted = size_of(x_[i]) * code;
        products += weighted * x_[i];
        squares += weighted * code;
      }
      const Floats fitted = products / squares, gain = products * size_of(inverse) * fitted;
      scale = gain > best ? fitted : scale;
      best = gain > best ? gain : best;
    }
    return scale;
  }

  void store_integers(const Floats& unrounded, int limit) const {
    const Floats scale = to_bf16(Words(unrounded)), inverse = inverse_of(scale);
    Words codes[kLongestBlock];
    for (int i = 0; i < count_; ++i) codes[i] = Words(nearest(x_[i] * inverse, limit)) & 0xFF;
    store<bf16>(codes, scale);
  }

  void store_fp8(const Floats& scale) const {
    constexpr int kLeastNormal = (127 - 6) << 23;
    const Floats inverse = inverse_of(scale);
    Words codes[kLongestBlock];
    for (int i = 0; i < count_; ++i) {
      const Floats size = size_of(x_[i]) * inverse;
      const Words power = Words(size > 0x1p-6f ? size : all(0x1p-6f)) & 0x7F800000;
      const Words rounder = power + (20 << 23);  // Its last bit is worth an eighth of `power`.
      const Words eighths = Words(size + Floats(rounder)) - rounder;
      codes[i] = (eighths + ((power - kLeastNormal) >> 20)) | (Words(x_[i]) >> 24 & 0x80);
    }
    store<uint32_t>(codes, scale);
  }

  template <class Scale>
  void store(const Words* codes, const Floats& scale) const {
    uint8_t* const out = job_.codes + size_t(row_) * job_.inputs + block_ * job_.block;
    const size_t inputs = job_.inputs;
    const int rows = rows_, count = count_;
    Words packed[kLongestBlock / 4];
    for (int i = 0; i < count; i += 4)
      packed[i / 4] = (codes[i] | codes[i + 1] << 8 | codes[i + 2] << 16 | codes[i + 3] << 24) &
                      ~Words(too_large_);
    const Words bits = too_large_ ? Words{} + 0x7FC00000 : Words(scale);
    for (int lane = 0; lane < rows; ++lane) {
      for (int i = 0; i < count / 4; i += 4) {
        const uint32_t words[] = {packed[i][lane], packed[i + 1][lane], packed[i + 2][lane],
                                  packed[i + 3][lane]};
        std::memcpy(out + lane * inputs + 4 * i, words, sizeof(words));
      }
      static_cast<Scale*>(job_.scales)[size_t(row_ + lane) * job_.blocks + block_] =
          bits[lane] >> (32 - 8 * sizeof(Scale));
    }
  }

  const Job& job_;
  const int row_, rows_, block_, count_;
  Ints too_large_;
  Floats x_[kLongestBlock];
};

template <int N>
void quantise_rows(const Job& job, int first) {
  for (int row = first; row < std::min(first + kTaskRows, job.rows); row += N)
    for (int block = 0; block < job.blocks; ++block) Blocks<N>(job, row, block).quantise();
}

[[gnu::flatten]] void portable_rows(const Job& job, int first) { quantise_rows<4>(job, first); }

#if defined(__x86_64__)
[[gnu::flatten, gnu::target("avx2")]] void avx2_rows(const Job& job, int first) {
  quantise_rows<8>(job, first);
}
auto fastest_rows() { return __builtin_cpu_supports("avx2") ? avx2_rows : portable_rows; }
#else
auto fastest_rows() { return portable_rows; }
#endif

Values values_named(std::string_view name) {
  require(name == "int4" || name == "int8" || name == "fp8", "values must be int4, int8 or fp8");
  return name == "int4" ? Values::kInt4 : name == "int8" ? Values::kInt8 : Values::kFp8;
}

template <class Scale>
void run(Job job, int threads, bool portable, nanobind::handle codes_in,
         nanobind::handle scales_in) {
  require(!codes_in.is_none() && !scales_in.is_none(), "codes and scales must be arrays");
  const Buffer<uint8_t> codes("codes", codes_in, {job.rows, job.inputs});
  const Buffer<Scale> scales("scales", scales_in, {job.rows, job.blocks});
  job.codes = codes.data();
  job.scales = scales.data();
  const auto rows = portable ? portable_rows : fastest_rows();
  const nanobind::gil_scoped_release release;
  Pool(threads).run((job.rows + kTaskRows - 1) / kTaskRows,
                    [&](int task, int) { rows(job, task * kTaskRows); });
}

}  // namespace

void quantise(nanobind::handle source_in, int stored, const char* values, int block, int threads,
              bool portable, nanobind::handle codes, nanobind::handle scales) {
  const RawBuffer raw(source_in, PyBUF_STRIDES);
  const Py_buffer& source = raw.view;
  require(stored >= 0 && stored <= 2 && source.itemsize == (stored == 2 ? 4 : 2) &&
              source.ndim == 2 && source.shape[0] <= 1 << 30 && source.shape[1] <= 1 << 30,
          "weights must be a matrix of their stored type");
  const int rows = source.shape[0], inputs = source.shape[1];
  require(inputs % 16 == 0, "a quantised matrix's inputs must be a multiple of 16");
  require(block > 0 && block <= kLongestBlock && block % 16 == 0,
          "a block must be a multiple of 16, up to 128");
  const Job job{static_cast<const char*>(source.buf),
                Stored(stored),
                source.strides[0],
                source.strides[1],
                rows,
                inputs,
                block,
                (inputs + block - 1) / block,
                values_named(values),
                nullptr,
                nullptr};
  (job.values == Values::kFp8 ? run<float> : run<bf16>)(job, threads, portable, codes, scales);
}

}  // namespace lockstep
