// Paged attention, one definition for prefill and decode. Each segment of absolute positions has a
// softmax of its own and segments are merged in order, so any thread may take any segment.
#pragma once

#include "../matmul/chains.h"
#include "cache.h"
#include "softmax_1.h"
#include "softmax_2.h"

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
  Attender(const Context& context, const Attention& op)
      : context_(context),
        op_(op),
        size_(op.cache.head_dim),
        padded_(round_up(size_, kPanel)),
        halves_(context.version == 2 && size_ > kLargestGroup ? 2 : 1) {}

  // A query's result for one segment is its value chains, then its maximum and its denominator.
  size_t part_size() const { return padded_ + kPanel; }

  size_t workspace_bytes(int queries) const {
    const size_t floats = kStride + kSegment / kBlock + kBlock * (halves_ - 1);
    return with_padding(queries) * (floats * sizeof(float) + padded_ * sizeof(Input));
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
    Input* inputs = reinterpret_cast<Input*>(scores + with_padding(queries) * kStride);
    float* fades = reinterpret_cast<float*>(inputs + with_padding(queries) * padded_);
    const bool second = context_.version == 2;
    if (const Multiplier* m = multiplier_for(queries); m && m->open) m->open();
    for (int q = 0; q < queries; ++q)
      copy_inputs(op_.queries + offset(bundle, q), size_, inputs + q * padded_);

    // The blocks in the order they are read: these keys and values, and then the next task's.
    const uint32_t* blocks[4 * kSegment / kBlock + kStreams];
    const uint32_t** listed = list_blocks(bundle, nth_segment, blocks);
    listed = nth_segment + 1 < bundle.segments ? list_blocks(bundle, nth_segment + 1, listed)
                                               : list_blocks(next, 0, listed);
    for (int s = 0; s < kStreams; ++s) listed[s] = listed[-1];
    const uint32_t* const* block = blocks;

    // From here on, positions count from the start of the segment.
    const auto [begin, end] = span(bundle, base);
    for (int at = begin; at < end; at += kBlock, ++block) {
      if (second) prefetch(units_after(*block), kBlock);
      Chains c{inputs,
               size_t(padded_),
               queries,
               *block,
               size_t(size_ / 2 * kPanel),
               ceil_div(min(kBlock, end - at), kPanel),
               size_ / 2 / halves_,
               scores + at,
               kStride,
               false};
      if (halves_ == 1)
        multiply(c, block + 1);
      else
        multiply_halves(c, block + 1, fades + with_padding(queries) * (kSegment / kBlock));
    }

    float* part = parts + nth_segment * queries * part_size();
    if (second)
      second_softmax(bundle, base, blocks, scores, part + padded_, fades);
    else
      first_softmax(bundle, base, scores, part + padded_);

    const Input* probabilities = reinterpret_cast<Input*>(scores);
    for (int at = begin; at < end; at += kBlock, ++block, fades += queries) {
      Chains c{probabilities + at,
               kStride * sizeof(float) / sizeof(Input),
               queries,
               *block,
               kBlock / 2 * kPanel,
               padded_ / kPanel,
               ceil_div(min(kBlock, end - at), 2),
               part,
               part_size(),
               !second && at != begin};
      if (second && at != begin) c.fades = fades;
      multiply(c, block + 1);
    }
  }

  void merge(const Bundle& bundle, float* parts) const {
    const size_t step = bundle.queries() * part_size();
    for (int q = 0; q < bundle.queries(); ++q) {
      const int position = bundle.position + q / bundle.heads;
      const int first = first_visible(position) / kSegment, count = position / kSegment - first + 1;
      float* own = parts + (first - bundle.first_segment) * step + q * part_size();
      bf16* out = op_.out + offset(bundle, q);
      const float* sink = op_.sinks ? op_.sinks + 2 * (bundle.head + q % bundle.heads) : nullptr;
      if (context_.version == 1)
        softmax_1::merge(own, step, count, size_, padded_, out);
      else
        softmax_2::merge(own, step, count, size_, padded_, sink, out);
    }
  }

 private:
  static constexpr size_t kStride = kSegment + 2 * kPanel;

  // A multiplier reads whole tiles of rows.
  size_t with_padding(int queries) const {
    return round_up(queries, context_.multiplier ? context_.multiplier->rows : 1);
  }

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

  // The two softmaxes turn scores into probabilities in place, and fill in each query's `stats`.
  void first_softmax(const Bundle& bundle, int base, float* scores, float* stats) const {
    const auto [begin, end] = span(bundle, base);
    const int queries = bundle.queries(), filled = round_up(end, kPanel);
    for (int q = 0; q < queries; ++q) {
      const int position = bundle.position + q / bundle.heads;
      stats[q * part_size()] = softmax_1::finish_scores(scores + q * kStride, begin, filled,
                                                        first_visible(position) - base,
                                                        position - base, op_.scale, op_.softcap);
    }
    for (int q = 0; q < queries; ++q, stats += part_size())
      stats[1] = softmax_1::exponentiate(scores + q * kStride, begin, filled, stats[0]);
  }

  // `keys` lists the blocks, and `fades` gets [block][query].
  void second_softmax(const Bundle& bundle, int base, const uint32_t* const* keys, float* scores,
                      float* stats, float* fades) const {
    const auto [begin, end] = span(bundle, base);
    alignas(64) float units[kSegment];
    for (int at = begin; at < end; at += kBlock, ++keys)
      for (int i = 0; i < kBlock; i += kLanes)
        store(units + at + i,
              lane_numbers() < end - at - i ? load<Floats>(units_after(*keys) + i) : Floats{});
    for (int q = 0; q < bundle.queries(); ++q) {
      const int position = bundle.position + q / bundle.heads;
      softmax_2::probabilities(scores + q * kStride, begin, end, first_visible(position) - base,
                               position - base, op_.softcap, units, fades + q, bundle.queries(),
                               stats + q * part_size());
    }
  }

  const uint32_t* units_after(const uint32_t* keys) const {
    return keys + half_block(op_.cache) / 2;
  }

  // Only a multiplier that takes bf16 as it is: a block is too little work to pay for integers.
  const Multiplier* multiplier_for(int queries) const {
    const Multiplier* multiplier = context_.multiplier_for(queries);
    return multiplier && !multiplier->to_integers ? multiplier : nullptr;
  }

  void multiply(Chains& c, const uint32_t* const* next) const {
    const Multiplier* multiplier = multiplier_for(c.rows);
    if (!multiplier || c.pairs % multiplier->pairs)
      return run_piece(c, next, half_block(op_.cache) * sizeof(bf16));
    multiplier->multiply({reinterpret_cast<const bf16*>(c.x), c.x_stride, nullptr, c.rows, c.w,
                          c.panel_stride, c.panels, c.pairs, c.out, c.out_stride, c.fades,
                          laid_out_as(c, *next)});
  }

  // `c` is the first half's. The second's exact sums go to `spare`, and are then added.
  void multiply_halves(const Chains& c, const uint32_t* const* next, float* spare) const {
    Chains first = c, second = c;
    second.x += kLargestGroup, second.w += c.pairs * kPanel;
    second.out = spare, second.out_stride = kBlock;
    multiply(first, next);
    multiply(second, next);
    for (int q = 0; q < c.rows; ++q)
      for (int i = 0; i < c.panels * kPanel; ++i) c.out[q * kStride + i] += spare[q * kBlock + i];
  }

  const Context& context_;
  const Attention& op_;
  const int size_, padded_, halves_;
};

void attention(const Context& context, const Attention& op) {
  Pool& pool = context.pool;
  const Attender attender(context, op);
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
