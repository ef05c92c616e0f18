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
LOCKSTEP_INLINE auto halving_tree(Term term) {
  if constexpr (Step >= N) {
    return term(At);
  } else {
    const auto even = halving_tree<N, At, 2 * Step>(term);
    return even + halving_tree<N, At + Step, 2 * Step>(term);
  }
}

// The same tree, with its lowest branches in a loop. Unrolled whole, its terms would be spilled.
template <int N, class Term>
LOCKSTEP_INLINE auto sum_of_rows(Term term) {
  constexpr int kLeaves = 8, kBranches = N / kLeaves;
  decltype(term(0)) branches[kBranches];
#pragma GCC unroll 1
  for (size_t at = 0; at < kBranches; ++at)
    branches[at] = halving_tree<kLeaves>(
        [&](int leaf) __attribute__((always_inline)) { return term(at + leaf * kBranches); });
  return halving_tree<kBranches>([&](int at)
                                     __attribute__((always_inline)) { return branches[at]; });
}

// What a strip of N rows holds for a key.
template <int N>
__attribute__((noinline)) Floats recall(const float* strip, const float* key) {
  return sum_of_rows<N>([&](size_t i) __attribute__((always_inline)) {
    return load<Floats>(strip + i * kLanes) * key[i];
  });
}

struct Readings {
  Floats of_query, of_next_key;

  LOCKSTEP_INLINE Readings operator+(Readings other) const {
    return {of_query + other.of_query, of_next_key + other.of_next_key};
  }
};

// One token. It also recalls for the next, so that a token takes one pass over the strip.
template <int N>
__attribute__((noinline)) Readings advance(float* __restrict strip, const float* __restrict query,
                                           const float* __restrict next_key, Floats change,
                                           float decay) {
  const float* key = query + N;
  return sum_of_rows<N>([&](size_t i) __attribute__((always_inline)) {
    const Floats row = fma(splat(key[i]), change, load<Floats>(strip + i * kLanes) * decay);
    store(strip + i * kLanes, row);
    return Readings{row * query[i], row * next_key[i]};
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
    const auto strips = depth_ == 16    ? &Recurrence::run_strip<16>
                        : depth_ == 32  ? &Recurrence::run_strip<32>
                        : depth_ == 64  ? &Recurrence::run_strip<64>
                        : depth_ == 128 ? &Recurrence::run_strip<128>
                                        : &Recurrence::run_strip<256>;
    for (int first = begin_; first < end_; first += kRun) {
      const int last = min(first + kRun, end_);
      for (int row = first; row < last; ++row) prepare(row, token(row));
      for (int value = 0; value < op_.values; ++value)
        for (int column = 0; column < op_.value_size; column += kLanes)
          (this->*strips)(source, value, column, first, last);
      for (int row = first; row < last; ++row) finish(row, token(row));
    }
  }

 private:
  static constexpr int kRun = 16, kLineWords = 16;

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
    // Rows lie far apart, so nothing else would fetch them.
    for (int at = 0; row + 2 < end_ && at < channels_ + op_.values * op_.value_size;
         at += kLineWords)
      __builtin_prefetch(inputs(row + 2) + at);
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
  template <int N>
  void run_strip(const float* source, int value, int column, int first, int last) const {
    const int lanes = min(kLanes, op_.value_size - column);
    const size_t place = size_t(value * op_.value_size + column) * op_.key_size;
    // A sequence of one run has no need to keep its strips.
    float* strip = state_ + (end_ - begin_ > kRun) * (value * width_ + column) * depth_;
    if (first == begin_)
      for (int i = 0; i < depth_; ++i) {
        const bool held = source && i < op_.key_size;
        if (held && i * kLanes % kLineWords == 0)
          __builtin_prefetch(source + place + (op_.key_size + i) * lanes);
        store(strip + i * kLanes,
              held ? load<Floats>(source + place + i * lanes, lanes) : Floats{});
      }
    Floats recalled = recall<N>(strip, token(first) + N);
    for (int row = first; row < last; ++row) {
      float *query = token(row), *own = value_of(query, value);
      const float decay = own[width_], beta = own[width_ + 1];
      const Floats change = (load<Floats>(own + column) - recalled * decay) * beta;
      const Readings read =
          advance<N>(strip, query, token(min(row + 1, last - 1)) + N, change, decay);
      store(own + column, read.of_query);
      recalled = read.of_next_key;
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
