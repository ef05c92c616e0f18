// Draws or scores one token for each row of logits. kernels/sampling.py describes the fields.
#pragma once

#include "ops.h"

namespace lockstep {

struct SampleRow {
  uint64_t seed, prompt_key, top_p;
  int64_t min_weight;
  float temperature, repetition, frequency, presence;
  int32_t index, top_k, target, alternatives, vocabulary, mask;
  int32_t edits_begin, edits_end, bans_begin, bans_end;
  int32_t processed, as_logits;
};

struct Edit {
  int32_t token;
  float bias;
  int32_t seen, count;
};

constexpr int32_t kNotFinite = -1, kNothingToDraw = -2;

struct Sample {
  const float* logits;
  int rows;
  int width;
  const SampleRow* settings;
  const Edit* edits;
  const int32_t* bans;
  const uint32_t* masks;  // [mask][ceil(width / 32)]
  int32_t* tokens;
  float* logprobs;
  int32_t* ranks;
  int most_alternatives;
  int32_t* top_tokens;
  float* top_logprobs;
};

void sample(Pool& pool, const Kernels& kernels, const Sample& op);

}  // namespace lockstep
