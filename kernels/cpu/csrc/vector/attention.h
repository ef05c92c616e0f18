// Paged attention, one definition for prefill and decode. Each segment of absolute positions has a
// softmax of its own and segments are merged in order, so any thread may take any segment.
#pragma once

#include "chains.h"
#include "rowwise.h"

namespace lockstep {
namespace {

// Queries that read the same keys: some consecutive tokens of a sequence, by the heads that share
// one head of the cache. Query q is token q / heads and head q % heads.
struct Bundle {
  const int32_t* table;
  int row, position, tokens;
  int head, heads;
  int first_segment, segments;
  size_t parts_at;  // Where its segments' results lie when threads share it.

  int queries() const { return tokens * heads; }
};

class Attender {
 public:
  explicit Attender(const Attention& op)
      : op_(op), size_(op.cache.head_dim), padded_(round_up(size_, kPanel)) {}

  // A query's result for one segment is its value chains, then its maximum and its denominator.
  size_t part_size() const { return padded_ + kPanel; }

  size_t workspace_bytes(int queries) const {
    return size_t(queries) * (kStride * sizeof(float) + padded_ * sizeof(Input));
  }

  template <class Visit>
  void for_bundles(Visit visit) const {
    for (int s = 0; s < op_.sequences; ++s)
      for (int head = 0, heads; head < op_.heads; head += heads) {
        for (heads = 1; head + heads < op_.heads; ++heads)
          if (op_.head_map[head + heads] != op_.head_map[head]) break;
        const int together = max(1, 8 * kTileRows / heads);
        for (int row = op_.starts[s]; row < op_.starts[s + 1]; row += together) {
          const int tokens = min(together, op_.starts[s + 1] - row), position = op_.positions[row];
          const int first = first_visible(position) / kSegment;
          visit(Bundle{op_.tables + size_t(s) * op_.table_width, row, position, tokens, head, heads,
                       first, (position + tokens - 1) / kSegment - first + 1, 0});
        }
      }
  }

  // `next` is the bundle that this thread will probably take after this one.
  void attend(const Bundle& bundle, const Bundle& next, int nth_segment, void* workspace,
              float* parts) const {
    const int queries = bundle.queries(), base = (bundle.first_segment + nth_segment) * kSegment;
    float* scores = static_cast<float*>(workspace);
    Input* inputs = reinterpret_cast<Input*>(scores + queries * kStride);
    for (int q = 0; q < queries; ++q)
      copy_inputs(op_.queries + offset(bundle, q), size_, inputs + q * padded_);

    // The blocks in the order they are read: these keys and values, and then the next task's.
    const uint32_t* blocks[4 * kSegment / kBlock + kStreams];
    const uint32_t** listed = list_blocks(bundle, nth_segment, blocks);
    listed = nth_segment + 1 < bundle.segments ? list_blocks(bundle, nth_segment + 1, listed)
                                               : list_blocks(next, 0, listed);
    for (int s = 0; s < kStreams; ++s) listed[s] = listed[-1];
    const uint32_t* const* block = blocks;
    const size_t bytes = half_block(op_.cache) * sizeof(bf16);

    // From here on, positions count from the start of the segment.
    const auto [begin, end] = span(bundle, base);
    for (int at = begin; at < end; at += kBlock, ++block)
      run_piece({inputs, size_t(padded_), queries, *block, size_t(size_ / 2 * kPanel),
                 ceil_div(min(kBlock, end - at), kPanel), size_ / 2, scores + at, kStride, false},
                block + 1, bytes);

    float* part = parts + nth_segment * queries * part_size();
    float* stats = part + padded_;
    const int filled = round_up(end, kPanel);
    for (int q = 0; q < queries; ++q) {
      const int position = bundle.position + q / bundle.heads;
      stats[q * part_size()] = finish_scores(scores + q * kStride, begin, filled,
                                             first_visible(position) - base, position - base);
    }
    for (int q = 0; q < queries; ++q, stats += part_size())
      stats[1] = exponentiate(scores + q * kStride, begin, filled, stats[0]);

    const Input* probabilities = reinterpret_cast<Input*>(scores);
    for (int at = begin; at < end; at += kBlock, ++block)
      run_piece({probabilities + at, kStride * sizeof(float) / sizeof(Input), queries, *block,
                 kBlock / 2 * kPanel, padded_ / kPanel, ceil_div(min(kBlock, end - at), 2), part,
                 part_size(), at != begin},
                block + 1, bytes);
  }

  void merge(const Bundle& bundle, float* parts) const {
    const size_t step = bundle.queries() * part_size();
    for (int q = 0; q < bundle.queries(); ++q) {
      const int position = bundle.position + q / bundle.heads;
      const int first = first_visible(position) / kSegment, count = position / kSegment - first + 1;
      float* own = parts + (first - bundle.first_segment) * step + q * part_size();
      float top = -kInfinity;
      for (int s = 0; s < count; ++s)
        top = own[s * step + padded_] > top ? own[s * step + padded_] : top;
      Floats denominator = {};
      for (int s = 0; s < count; ++s) {
        float* stats = own + s * step + padded_;
        const Floats factor = exp(splat(stats[0] - top));
        denominator = fma(factor, splat(stats[1]), denominator);
        stats[0] = factor[0];
      }
      for (int i = 0; i < size_; i += kLanes) {
        Floats sum = {};
        for (int s = 0; s < count; ++s)
          sum = fma(splat(own[s * step + padded_]), load<Floats>(own + s * step + i), sum);
        store(op_.out + offset(bundle, q) + i, narrow(round_to_bf16(sum / denominator)), size_ - i);
      }
    }
  }

 private:
  static constexpr size_t kStride = kSegment + 2 * kPanel;

  struct Span {
    int begin, end;
  };

  // The positions that a bundle reads of the segment at `base`, counted from there.
  Span span(const Bundle& bundle, int base) const {
    return {max(first_visible(bundle.position) - base, 0) / kBlock * kBlock,
            min(bundle.position + bundle.tokens - base, kSegment)};
  }

  const uint32_t** list_blocks(const Bundle& bundle, int nth_segment, const uint32_t** out) const {
    const int base = (bundle.first_segment + nth_segment) * kSegment;
    const auto [begin, end] = span(bundle, base);
    const int count = ceil_div(end - begin, kBlock), head = op_.head_map[bundle.head];
    const int32_t* table = bundle.table + (base + begin) / kBlock;
    for (int i = 0; i < count; ++i) {
      out[i] = reinterpret_cast<const uint32_t*>(keys_of(op_.cache, table[i], head));
      out[count + i] = reinterpret_cast<const uint32_t*>(values_of(op_.cache, table[i], head));
    }
    return out + 2 * count;
  }

  int first_visible(int position) const {
    return op_.window ? max(0, position - op_.window + 1) : 0;
  }

  size_t offset(const Bundle& bundle, int q) const {
    const size_t row = bundle.row + q / bundle.heads;
    return (row * op_.heads + bundle.head + q % bundle.heads) * size_;
  }

  // Scales and caps the scores in place, and returns the largest. Positions outside [first, last]
  // may hold anything, so they are replaced.
  float finish_scores(float* scores, int begin, int end, int first, int last) const {
    const float scale = op_.scale, softcap = op_.softcap;
    Floats tops[2] = {splat(-kInfinity), splat(-kInfinity)};
    for (int i = begin; i < end;) {
      if (!softcap && i >= first)
        for (const int whole = min(end, last + 1) - 2 * kLanes; i <= whole;)
          LOCKSTEP_UNROLL for (Floats& top : tops) {
            const Floats v = load<Floats>(scores + i) * scale;
            store(scores + i, v);
            top = larger(v, top), i += kLanes;
          }
      if (i == end) break;
      Floats v = load<Floats>(scores + i) * scale;
      if (softcap) v = soft_cap(v, softcap);
      const Ints position = lane_numbers() + i;
      v = ((position >= first) & (position <= last)) ? v : splat(-kInfinity);
      store(scores + i, v);
      tops[0] = larger(v, tops[0]), i += kLanes;
    }
    return largest_lane(larger(tops[0], tops[1]));
  }

  // Turns scores into probabilities in place, and returns their sum.
  static float exponentiate(float* scores, int begin, int end, float largest) {
    Input* probabilities = reinterpret_cast<Input*>(scores);
    // With nothing visible the maximum is -inf; every probability must still come out as zero.
    const float top = largest == -kInfinity ? 0 : largest;
    RowSum sum;
    const auto take = [&]<int N>(int at, Floats(&p)[N]) __attribute__((always_inline)) {
      LOCKSTEP_EACH(i) p[i] = load<Floats>(scores + at + i * kLanes) - top;
      to_probabilities(p);
      LOCKSTEP_EACH(i) {
        sum.parts[i % kPerPanel] += p[i];
        store(probabilities + at + i * kLanes, to_input(p[i]));
      }
    };
    Floats many[kAbreast], few[kPerPanel];
    int at = begin;
    for (; at + kAbreast * kLanes <= end; at += kAbreast * kLanes) take(at, many);
    for (; at < end; at += kPanel) take(at, few);
    return sum.total();
  }

  const Attention& op_;
  const int size_, padded_;
};

void attention(Pool& pool, const Attention& op) {
  const Attender attender(op);
  int count = 0, most_queries = 0, most_segments = 0;
  size_t all_parts = 0, most_parts = 0;
  const auto parts_of = [&](const Bundle& bundle) {
    return attender.part_size() * bundle.segments * bundle.queries();
  };
  attender.for_bundles([&](const Bundle& bundle) {
    ++count;
    most_queries = max(most_queries, bundle.queries());
    most_segments = max(most_segments, bundle.segments);
    most_parts = parts_of(bundle) > most_parts ? parts_of(bundle) : most_parts;
    all_parts += parts_of(bundle);
  });
  // A few long contexts are shared out by segment; many are shared out whole.
  const bool by_segment = pool.threads() > 1 && most_segments > 1 && count < 4 * pool.threads();
  const size_t shared = by_segment ? all_parts : 0, own = by_segment ? 0 : most_parts;
  float* parts =
      static_cast<float*>(pool.shared_scratch(shared * sizeof(float) + count * sizeof(Bundle)));
  Bundle* bundles = reinterpret_cast<Bundle*>(parts + shared);
  size_t next = 0, at = 0;
  attender.for_bundles([&](Bundle bundle) {
    bundle.parts_at = at;
    bundles[next++] = bundle;
    at += parts_of(bundle);
  });
  pool.reserve(own * sizeof(float) + attender.workspace_bytes(most_queries));

  const auto after = [&](int nth) -> const Bundle& { return bundles[min(nth + 1, count - 1)]; };
  if (by_segment) {
    pool.run(int64_t(count) * most_segments, [&](int task, int thread) {
      const Bundle& bundle = bundles[task / most_segments];
      if (task % most_segments < bundle.segments)
        attender.attend(bundle, after(task / most_segments), task % most_segments,
                        pool.scratch(thread), parts + bundle.parts_at);
    });
    pool.run(count,
             [&](int task, int) { attender.merge(bundles[task], parts + bundles[task].parts_at); });
  } else {
    pool.run(count, [&](int task, int thread) {
      float* space = static_cast<float*>(pool.scratch(thread));
      for (int s = 0; s < bundles[task].segments; ++s)
        attender.attend(bundles[task], after(task), s, space + own, space);
      attender.merge(bundles[task], space);
    });
  }
}

}  // namespace
}  // namespace lockstep
