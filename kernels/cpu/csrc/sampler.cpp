#include "sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

namespace lockstep {
namespace {

using Wide = unsigned __int128;
constexpr float kMasked = -std::numeric_limits<float>::infinity();

struct Candidate {
  float logit;
  int32_t token;
};

constexpr auto ranks_before = [](const Candidate& a, const Candidate& b) {
  return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
};

int64_t weight_of(float share) { return int64_t(share * 0x1p+40f); }

// Philox4x32-10.
uint64_t draw(const SampleRow& row) {
  uint32_t c[4] = {uint32_t(row.index), 0, uint32_t(row.prompt_key),
                   uint32_t(row.prompt_key >> 32)};
  uint32_t k0 = uint32_t(row.seed), k1 = uint32_t(row.seed >> 32);
  for (int round = 0; round < 10; ++round, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
    const uint64_t a = uint64_t(0xD2511F53) * c[0], b = uint64_t(0xCD9E8D57) * c[2];
    c[0] = uint32_t(b >> 32) ^ c[1] ^ k0;
    c[1] = uint32_t(b);
    c[2] = uint32_t(a >> 32) ^ c[3] ^ k1;
    c[3] = uint32_t(a);
  }
  return uint64_t(c[1]) << 32 | c[0];
}

// log(total * 2^-40) for a total of at least 2^40, by the series of atanh.
float log_total(int64_t total) {
  const uint64_t bits = std::bit_cast<uint64_t>(double(total));
  const int exponent = int(bits >> 52) - 1023 - 40;
  const double m = std::bit_cast<double>((bits & ((uint64_t(1) << 52) - 1)) | uint64_t(1023) << 52);
  const double s = (m - 1) / (m + 1), square = s * s;
  double series = 0;
  for (int odd = 19; odd > 0; odd -= 2) series = series * square + 1.0 / odd;
  return float(exponent * 0x1.62e42fefa39efp-1 + 2 * s * series);
}

class RowSampler {
 public:
  static size_t scratch_bytes(int width) {
    return width * (sizeof(Candidate) + 2 * sizeof(float) + sizeof(int16_t));
  }

  RowSampler(const Kernels& kernels, const Sample& op, size_t at, void* scratch)
      : kernels_(kernels),
        op_(op),
        at_(at),
        row_(op.settings[at]),
        count_(row_.vocabulary),
        raw_(op.logits + at * op.width),
        candidates_(static_cast<Candidate*>(scratch)),
        logits_(reinterpret_cast<float*>(candidates_ + op.width)),
        shares_(logits_ + op.width),
        buckets_(reinterpret_cast<int16_t*>(shares_ + op.width)) {}

  int32_t run() {
    const Extremes raw = kernels_.extremes(raw_, op_.width);
    if (!raw.finite) return kNotFinite;
    const int32_t token = row_.target >= 0 ? row_.target : choose();
    if (token < 0) return token;

    if (row_.processed && row_.target < 0) {
      complete_processed();
      report(token, logits_, kernels_.extremes(logits_, op_.width).max);
    } else {
      report(token, raw_, raw.max);
    }
    return token;
  }

 private:
  void report(int32_t token, const float* logits, float max) {
    kernels_.shares(logits, op_.width, max, shares_);
    const float log_sum = log_total(kernels_.total_weight(shares_, op_.width));
    const auto score = [&](float logit) {
      return row_.as_logits ? logit : (logit - max) - log_sum;
    };
    op_.logprobs[at_] = score(logits[token]);
    if (row_.alternatives < 0) return;

    op_.ranks[at_] = rank(logits, token);
    const std::span<Candidate> top = best(logits, std::min(row_.alternatives, count_));
    std::sort(top.begin(), top.end(), ranks_before);
    for (size_t i = 0; i < top.size(); ++i) {
      op_.top_tokens[at_ * op_.most_alternatives + i] = top[i].token;
      op_.top_logprobs[at_ * op_.most_alternatives + i] = score(top[i].logit);
    }
  }

  // After `choose`: masks what the cuts left no weight, and adds the padding ids.
  void complete_processed() {
    const bool cuts = row_.temperature != 0 && (row_.min_weight > 0 || row_.top_p ||
                                                (row_.top_k > 0 && row_.top_k < count_));
    for (int i = 0; cuts && i < count_; ++i)
      if (weight_of(shares_[i]) == 0) logits_[i] = kMasked;
    const float temperature = row_.temperature != 0 ? row_.temperature : 1;
    for (int i = count_; i < op_.width; ++i) {
      const float logit = raw_[i] / temperature;
      logits_[i] = cuts || row_.mask >= 0 || std::isinf(logit) ? kMasked : logit;
    }
  }

  int32_t choose() {
    adjust();
    const float top = kernels_.extremes(logits_, count_).max;
    if (std::isinf(top)) return kNothingToDraw;
    if (row_.temperature == 0)
      return kernels_.first_above(logits_, 0, count_, std::nextafter(top, kMasked));

    kernels_.shares(logits_, count_, top, shares_);
    if (row_.min_weight > 0) {
      const double least = double(row_.min_weight) * 0x1p-40;
      for (int i = 0; i < count_; ++i) shares_[i] = shares_[i] >= least ? shares_[i] : 0;
    }
    if (row_.top_k > 0 && row_.top_k < count_) {
      const float least = best(logits_, row_.top_k).front().logit;
      for (int i = 0; i < count_; ++i) shares_[i] = logits_[i] >= least ? shares_[i] : 0;
    }
    int64_t total = kernels_.total_weight(shares_, count_);
    if (row_.top_p)
      total = keep_nucleus(top, int64_t((Wide(row_.top_p) * total + ~uint64_t(0)) >> 64));
    return token_at(int64_t(Wide(draw(row_)) * total >> 64));
  }

  // Masks, bias, penalties and temperature, each on one element alone.
  void adjust() {
    std::copy_n(raw_, count_, logits_);
    for (int e = row_.edits_begin; e < row_.edits_end; ++e) {
      const Edit& edit = op_.edits[e];
      if (edit.token >= count_) continue;
      float logit = logits_[edit.token] + edit.bias;
      if (edit.seen) logit = logit > 0 ? logit / row_.repetition : logit * row_.repetition;
      if (edit.count) logit = logit - row_.frequency * float(edit.count) - row_.presence;
      logits_[edit.token] = logit;
    }
    for (int b = row_.bans_begin; b < row_.bans_end; ++b) logits_[op_.bans[b]] = kMasked;
    if (row_.mask >= 0) {
      const uint32_t* mask = op_.masks + size_t(row_.mask) * ((op_.width + 31) / 32);
      for (int i = 0; i < count_; ++i)
        if (!(mask[i / 32] >> (i % 32) & 1)) logits_[i] = kMasked;
    }
    if (const float temperature = row_.temperature; temperature != 0 && temperature != 1)
      for (int i = 0; i < count_; ++i) logits_[i] /= temperature;
  }

  // The `k` first in rank, as a heap with the last of them in front.
  std::span<Candidate> best(const float* logits, int k) {
    if (k == 0) return {};
    for (int i = 0; i < k; ++i) candidates_[i] = {logits[i], i};
    std::make_heap(candidates_, candidates_ + k, ranks_before);
    for (int i = k; (i = kernels_.first_above(logits, i, count_, candidates_[0].logit)) < count_;
         ++i) {
      std::pop_heap(candidates_, candidates_ + k, ranks_before);
      candidates_[k - 1] = {logits[i], i};
      std::push_heap(candidates_, candidates_ + k, ranks_before);
    }
    return {candidates_, size_t(k)};
  }

  // Keeps the shortest run of best tokens whose weights reach `goal`, and returns their total.
  // Buckets follow the order of the logits, so only the one in which the run ends needs sorting.
  int64_t keep_nucleus(float top, int64_t goal) {
    constexpr int kBuckets = 1024, kTallies = 4, kRun = 64;
    // Copies, so that the compiler sees that no store changes them, and makes vector loops.
    const int count = count_;
    const float* const logits = logits_;
    float* const shares = shares_;
    int16_t* const buckets = buckets_;
    for (int i = 0; i < count; ++i) {
      const float distance = (top - logits[i]) * 32;
      buckets[i] = int16_t(distance < kBuckets - 1 ? distance : kBuckets - 1);
    }
    // Neighbours add to different tallies, or one would often wait for the other's store.
    int64_t tallies[kBuckets][kTallies] = {};
    int at = 0;
    for (; at + kTallies <= count; at += kTallies)
      for (int t = 0; t < kTallies; ++t) tallies[buckets[at + t]][t] += weight_of(shares[at + t]);
    for (; at < count; ++at) tallies[buckets[at]][0] += weight_of(shares[at]);
    int16_t last = 0;
    int64_t kept = 0;
    for (;; ++last) {
      const int64_t with = std::accumulate(tallies[last], tallies[last] + kTallies, kept);
      if (with >= goal) break;
      kept = with;
    }

    Candidate* end = candidates_;
    for (int run = 0; run < count; run += kRun) {
      const int stop = std::min(count, run + kRun);
      int16_t found = 0;
      for (int i = run; i < stop; ++i) {
        shares[i] = buckets[i] > last ? 0 : shares[i];
        found |= buckets[i] == last;
      }
      if (!found) continue;
      for (int i = run; i < stop; ++i)
        if (buckets[i] == last) *end++ = {logits[i], i};
    }
    std::sort(candidates_, end, ranks_before);
    for (const Candidate& candidate : std::span(candidates_, end)) {
      if (kept >= goal) shares_[candidate.token] = 0;
      kept += weight_of(shares_[candidate.token]);
    }
    return kept;
  }

  // The first token whose running total exceeds `point`, which is less than the whole total.
  int32_t token_at(int64_t point) const {
    constexpr int kRun = 512;
    int token = 0;
    for (;; token += kRun) {
      const int64_t run = kernels_.total_weight(shares_ + token, std::min(kRun, count_ - token));
      if (run > point) break;
      point -= run;
    }
    while ((point -= weight_of(shares_[token])) >= 0) ++token;
    return token;
  }

  int32_t rank(const float* logits, int32_t token) const {
    const float logit = logits[token];
    int32_t rank = 1;
    for (int i = 0; i < std::min(token, count_); ++i) rank += logits[i] >= logit;
    for (int i = token; i < count_; ++i) rank += logits[i] > logit;
    return rank;
  }

  const Kernels& kernels_;
  const Sample& op_;
  const size_t at_;
  const SampleRow row_;
  const int count_;
  const float* const raw_;
  Candidate* const candidates_;
  float* const logits_;
  float* const shares_;
  int16_t* const buckets_;
};

}  // namespace

void sample(Pool& pool, const Kernels& kernels, const Sample& op) {
  pool.reserve(RowSampler::scratch_bytes(op.width));
  pool.run(op.rows, [&](int row, int thread) {
    op.tokens[row] = RowSampler(kernels, op, row, pool.scratch(thread)).run();
  });
}

}  // namespace lockstep
