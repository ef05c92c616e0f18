// Gated DeltaNet, token by token in prefill as in decode. A state's columns never meet, so it is
// cut into strips a vector wide, and each takes a run of tokens while it is in the first-level
// cache.
#pragma once

#include "rowwise.h"

namespace lockstep {
namespace {

inline Floats softplus(Floats x) {
  const Floats y = exp(-(Floats)magnitude(x)), s = y / (2.0f + y);
  Floats series = splat(1.0f / 13);
  for (int odd = 11; odd > 0; odd -= 2) series = fma(series, s * s, splat(1.0f / odd));
  return (x > 0 ? x : Floats{}) + (s + s) * series;
}

// The halving tree over `term(i)` for i = At, At + Step and so on, below N.
template <int N, int At = 0, int Step = 1, class Term>
LOCKSTEP_INLINE Floats halving_tree(Term term) {
  if constexpr (Step >= N) {
    return term(At);
  } else {
    const Floats even = halving_tree<N, At, 2 * Step>(term);
    return even + halving_tree<N, At + Step, 2 * Step>(term);
  }
}

// One token, on a strip of N rows. It returns the strip's results.
template <int N>
__attribute__((noinline)) Floats advance(float* __restrict strip, const float* __restrict query,
                                         const float* __restrict key, Floats value, float decay,
                                         float beta) {
  const Floats remembered = halving_tree<N>([&](int i) __attribute__((always_inline)) {
    return load<Floats>(strip + i * kLanes) * key[i];
  });
  const Floats change = (value - remembered * decay) * beta;
  asm volatile("" ::: "memory");  // Or the compiler keeps the whole strip on the stack as well.
  return halving_tree<N>([&](int i) __attribute__((always_inline)) {
    const Floats row = fma(splat(key[i]), change, load<Floats>(strip + i * kLanes) * decay);
    store(strip + i * kLanes, row);
    return row * query[i];
  });
}

// One key head of one sequence. In the pool, a value head's strips lie one after another.
class Recurrence {
 public:
  Recurrence(const DeltaRule& op, int sequence, int head, float* scratch)
      : op_(op),
        head_(head),
        begin_(op.starts[sequence]),
        end_(op.starts[sequence + 1]),
        depth_(op.key_size <= 16 ? 16 : 1 << (32 - __builtin_clz(op.key_size - 1))),
        width_(round_up(op.value_size, kLanes)),
        channels_(2 * op.key_size + op.values * op.value_size),
        each_(2 * depth_ + op.values * (width_ + kLanes)),
        state_(scratch),
        window_(state_ + op.values * width_ * depth_),
        convolved_(window_ + round_up((op.taps - 1) * channels_, kLanes)),
        tokens_(convolved_ + round_up(channels_, kAbreast * kLanes)) {}

  static size_t scratch_bytes(const DeltaRule& op) {
    const int depth = 2 * op.key_size + 16, width = op.values * (op.value_size + 2 * kLanes);
    return sizeof(float) *
           (width * depth + (op.taps + kRun) * (2 * depth + width + kAbreast * kLanes));
  }

  void run() const {
    const float* source = begin_ < end_ ? cell(op_.reads, begin_) : nullptr;
    const size_t window_bytes = (op_.taps - 1) * channels_ * sizeof(float);
    if (source)
      __builtin_memcpy(window_, source + matrix_words(), window_bytes);
    else
      __builtin_memset(window_, 0, window_bytes);
    for (int first = begin_; first < end_; first += kRun) {
      const int last = min(first + kRun, end_);
      for (int row = first; row < last; ++row) prepare(row, token(row));
      for (int value = 0; value < op_.values; ++value)
        for (int column = 0; column < op_.value_size; column += kLanes)
          run_strip(source, value, column, first, last);
      for (int row = first; row < last; ++row) finish(row, token(row));
    }
  }

 private:
  static constexpr int kRun = 16;

  // A token's query and key, and for each value head its value, its decay and its beta.
  float* token(int row) const { return tokens_ + (row - begin_) % kRun * each_; }
  float* value_of(float* token, int value) const {
    return token + 2 * depth_ + value * (width_ + kLanes);
  }

  size_t matrix_words() const { return size_t(op_.values) * op_.key_size * op_.value_size; }

  float* cell(const int32_t* table, size_t row) const {
    const int cell = op_.first_cell + head_,
              page = table[row * op_.table_width + cell / op_.per_page];
    return page < 0 ? nullptr
                    : op_.pool + page * op_.page_words + cell % op_.per_page * op_.cell_words;
  }

  const float* inputs(int row) const {
    if (row < begin_) return window_ + (row - begin_ + op_.taps - 1) * channels_;
    return op_.mixed +
           (size_t(row) * op_.heads + head_) * (channels_ + op_.values * op_.value_size);
  }

  void convolve(int row) const {
    constexpr int N = kAbreast;
    for (int at = 0; at < channels_; at += N * kLanes) {
      Floats sums[N] = {};
      for (int tap = 0; tap < op_.taps; ++tap) {
        const float* x = inputs(row - op_.taps + 1 + tap) + at;
        const float* filter = op_.filters + (head_ * op_.taps + tap) * channels_ + at;
        LOCKSTEP_EACH(i) {
          const int left = channels_ - at - i * kLanes;
          const Floats a = load<Floats>(x + i * kLanes, left);
          const Floats b = load<Floats>(filter + i * kLanes, left);
          sums[i] = tap ? Floats(fma(a, b, sums[i])) : a * b;
        }
      }
      activate(sums, {Activation::kSilu});
      LOCKSTEP_EACH(i) store(convolved_ + at + i * kLanes, sums[i]);
    }
  }

  void prepare(int row, float* out) const {
    convolve(row);
    const int size = op_.key_size;
    for (int part = 0; part < 2; ++part) {
      const float* x = convolved_ + part * size;
      const float inverse = 1 / __builtin_sqrtf(sum_of_squares(x, size) + 1e-6f);
      const float scale = part ? 1 : 1 / __builtin_sqrtf(float(size));
      for (int i = 0; i < depth_; i += kLanes)
        store(out + part * depth_ + i, load<Floats>(x + i, size - i) * inverse * scale);
    }
    const float* gates = op_.gates + (size_t(row) * op_.heads + head_) * 2 * op_.values;
    for (int value = 0; value < op_.values; ++value) {
      const float* x = convolved_ + 2 * size + value * op_.value_size;
      float* own = value_of(out, value);
      for (int i = 0; i < width_; i += kLanes)
        store(own + i, load<Floats>(x + i, op_.value_size - i));
      const int nth = head_ * op_.values + value;
      const Floats step = softplus(splat(gates[op_.values + value] + op_.biases[nth]));
      own[width_] = exp(-op_.rates[nth] * step)[0];
      own[width_ + 1] = sigmoid(splat(gates[value]))[0];
    }
    if (float* target = cell(op_.writes, row))
      for (int tap = 1; tap < op_.taps; ++tap)
        __builtin_memcpy(target + matrix_words() + (tap - 1) * channels_,
                         inputs(row - op_.taps + 1 + tap), channels_ * sizeof(float));
  }

  // The results take the values' places.
  void run_strip(const float* source, int value, int column, int first, int last) const {
    const int lanes = min(kLanes, op_.value_size - column);
    const size_t place = size_t(value * op_.value_size + column) * op_.key_size;
    // A sequence of one run has no need to keep its strips.
    float* strip = state_ + (end_ - begin_ > kRun) * (value * width_ + column) * depth_;
    if (first == begin_)
      for (int i = 0; i < depth_; ++i) {
        const bool held = source && i < op_.key_size;
        if (held && i % 2 == 0) __builtin_prefetch(source + place + (op_.key_size + i) * lanes);
        store(strip + i * kLanes,
              held ? load<Floats>(source + place + i * lanes, lanes) : Floats{});
      }
    const auto step = depth_ == 16    ? advance<16>
                      : depth_ == 32  ? advance<32>
                      : depth_ == 64  ? advance<64>
                      : depth_ == 128 ? advance<128>
                                      : advance<256>;
    for (int row = first; row < last; ++row) {
      float *query = token(row), *own = value_of(query, value);
      store(own + column, step(strip, query, query + depth_, load<Floats>(own + column),
                               own[width_], own[width_ + 1]));
      if (float* target = cell(op_.writes, row))
        for (int i = 0; i < op_.key_size; ++i)
          store(target + place + i * lanes, load<Floats>(strip + i * kLanes), lanes);
    }
  }

  void finish(int row, float* token) const {
    const int size = op_.value_size;
    for (int value = 0; value < op_.values; ++value) {
      float* own = value_of(token, value);
      const float* gates = inputs(row) + channels_ + value * size;
      bf16* out = op_.out + ((size_t(row) * op_.heads + head_) * op_.values + value) * size;
      normalise(2, own, size, op_.norm, op_.eps, own);
      for (int i = 0; i < size; i += kLanes) {
        Floats gate[] = {load<Floats>(gates + i, size - i)};
        activate(gate, {Activation::kSilu});
        store(out + i, narrow(round_to_bf16(load<Floats>(own + i) * gate[0])), size - i);
      }
    }
  }

  const DeltaRule& op_;
  const int head_, begin_, end_, depth_, width_, channels_, each_;
  float *const state_, *const window_, *const convolved_, *const tokens_;
};

void delta_rule(const Context& context, const DeltaRule& op) {
  context.pool.reserve(Recurrence::scratch_bytes(op));
  context.pool.run(int64_t(op.sequences) * op.heads, [&](int task, int thread) {
    Recurrence(op, task / op.heads, task % op.heads,
               static_cast<float*>(context.pool.scratch(thread)))
        .run();
  });
}

}  // namespace
}  // namespace lockstep
