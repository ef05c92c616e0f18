// The kernels' arguments as plain data, and the table that each instruction set fills in.
// docs/arithmetic.md defines what each kernel computes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "multipliers/multiplier.h"
#include "pool.h"
#include "weights/coding.h"

namespace lockstep {

using bf16 = uint16_t;

constexpr int kPanel = 16;          // Outputs in a panel, which is laid out [pair][output][2].
constexpr int kBlock = 64;          // Positions in a block of the KV cache.
constexpr int kSegment = 512;       // Positions in a segment of attention. Part of the arithmetic.
constexpr int kTail = 16;           // Integers after each row of sums. The first is the row's flag.
constexpr int kGroup = 128;         // The most inputs of a matmul on one grid, in arithmetic 2.
constexpr int kSpan = 1024;         // Inputs of `matmul` that arithmetic 2 adds up apart.
constexpr int kLargestGroup = 256;  // Of a head, in arithmetic 2. A head may be two such.
constexpr int kMostExperts = 1024;

// Group i is inputs [borders[i], borders[i + 1]).
struct Groups {
  const int32_t* borders;
  int count;  // 0 in arithmetic 1.
};

// A compact panel is this, and then its quads. vector/matmul/compact.h has the format.
struct CompactHeader {
  uint8_t table[16];
  int32_t escaped_quad;  // The first.
  int32_t escape;        // Its number in the matrix's list.
  uint8_t padding[40];   // To a cache line.
};

constexpr int kQuadPairs = 4;
constexpr int kQuadBytes = 3 * kQuadPairs * kPanel;

struct Escape {
  int32_t next_quad;
  uint8_t highs[2 * kQuadPairs * kPanel];
};

struct Matrix {
  const uint32_t* panels;
  size_t panel_stride;
  const Escape* escapes;  // Null unless the panels are compact.
  int outputs;            // For a gated matrix, of the gate alone. Gate and up panels alternate.
  int inputs;
  const float* bias;     // Laid out and padded as the panels' outputs are, or null.
  Groups groups;         // Whose sums are exact. A quantised matrix's are its blocks.
  Groups grids;          // Of the rows that it multiplies. Each is one or more of those.
  const Coding* coding;  // Null unless it is quantised.
};

// What every kernel of one backend is given.
struct Context {
  Pool& pool;
  int version;                   // Of the arithmetic.
  const Multiplier* multiplier;  // Null in arithmetic 1.
  int multiplier_rows;           // It is the faster from this many rows on.
  const Multiplier* of_codes;    // For any number of rows by a quantised matrix, or null.

  __attribute__((always_inline)) const Multiplier* multiplier_for(
      int rows, const Coding* coding = nullptr) const {
    const Multiplier* usual = rows >= multiplier_rows ? multiplier : nullptr;
    return !coding || coding->order_blocks || (usual && !usual->to_integers) ? usual : of_codes;
  }
};

enum class Activation { kSilu, kGeluTanh, kClamped, kSigmoid };

struct Gate {
  Activation activation;
  float limit = 0, alpha = 0;  // Of the clamped one.
};

struct Matmul {
  const bf16* x;
  int rows;
  Matrix matrix;
  float softcap;  // 0 for none.
  float* out;
};

struct GatedMatmul {
  const bf16* x;
  int rows;
  Matrix matrix;
  Gate gate;
  bf16* out;
};

struct ExactMatmul {
  const bf16* x;
  int rows;
  Matrix matrix;
  const int32_t* borders;  // Slice i is inputs [borders[i], borders[i + 1]).
  int slices;
  const int32_t* flags;
  int64_t* sums;  // [rows][outputs + kTail]
};

enum class Shared { kNone, kPlain, kGated };

// As in kernels/experts.py.
struct Router {
  int experts, chosen;
  bool sigmoid, renormalised;
  float scale;
  int groups, kept_groups;
  Shared shared;
};

struct Route {
  const float* logits;
  int rows;
  Router router;
  const float* correction;  // Or null.
  const float* factors;     // Or null.
  int32_t* flags;
  int32_t* experts;  // [rows][choices], as are the weights.
  float* weights;
};

struct ExpertSums {
  const bf16* x;
  int rows;
  int choices;
  const int32_t* experts;  // [rows][choices], as are the weights. Any id is safe.
  const float* weights;
  int first, count;      // The ids that are held.
  Matrix gate_up, down;  // Each has all those experts' panels, one expert after another.
  Gate gate;
  const int32_t* borders;  // Of the slices of `down`.
  int slices;
  const int32_t* flags;
  bool adding;  // To sums that are already there.
  int64_t* sums;
};

struct AddNorm {
  float* residual;
  int32_t* flags;
  uint32_t* checksums;
  int rows;
  int width;
  const int64_t* sums;  // Null to normalise the residual as it is.
  const float* bias;
  const float* post_norm;
  const float* weight;  // Null to leave the residual as it is.
  float eps;
  bf16* out;
  float* side;  // These three are `Joining`'s, or null.
  const float* outer_norm;
  const float* scale;
};

struct Gated {
  const float* gates;
  int rows;
  int width;
  const bf16* values;  // The first that counts.
  int values_stride;
  const float* added;  // Or null.
  float scale;
  Gate gate;
  bf16* out;
};

// As in kernels/delta.py.
struct DeltaRule {
  const float* mixed;
  const float* gates;
  int rows;
  int heads, key_size, value_size, values, taps;
  const float* filters;
  const float* rates;
  const float* biases;
  const float* norm;
  float eps;
  float* pool;
  int pages;
  size_t page_words, cell_words;
  int first_cell, per_page;
  int sequences;
  const int32_t* starts;
  const int32_t* reads;  // [rows][table_width], as are the writes.
  const int32_t* writes;
  int table_width;
  bf16* out;
};

struct WideNorm {
  const float* weight;
  int width;
  int first, kept;  // Columns.
};

struct NormAcrossHeads {
  const float* qkv;
  int rows;
  WideNorm norms[2];  // Of the queries and of the keys.
  int values;
  float eps;
  float* out;
};

// [block][head][page]. A page is keys and then values, each kBlock * head_dim rounded up to a
// panel. Keys are panels whose outputs are positions; values are panels whose inputs are positions.
// In arithmetic 2, the values' float32 units lie between them.
struct Cache {
  bf16* data;
  int blocks;
  int heads;
  int head_dim;
  size_t page;
  size_t stride;  // From one block to the next.
};

struct RotateAndCache {
  const float* qkv;
  int rows;
  int heads;
  const float* angles;  // [rows][cosines, sines]
  const float* gains;   // [heads + cache.heads][pair], or null.
  const int32_t* slots;
  const float* query_norm;
  const float* key_norm;
  float eps;
  Cache cache;
  int32_t* flags;
  bf16* queries;
  int kv_heads;  // In the rows: the cache's, or none.
  bool value_norm;
};

struct Attention {
  const bf16* queries;
  int rows;
  int heads;
  const int32_t* head_map;  // The cache's head for each query head.
  Cache cache;
  int sequences;
  const int32_t* starts;  // Sequence i is rows [starts[i], starts[i + 1]).
  const int32_t* positions;
  const int32_t* tables;
  int table_width;
  float scale;
  float softcap;       // 0 for none.
  int window;          // 0 for none.
  const float* sinks;  // [heads][maximum, denominator], or null.
  bf16* out;
};

struct Extremes {
  float max;
  bool finite;
};

struct Kernels {
  void (*matmul)(const Context&, const Matmul&);
  void (*gated_matmul)(const Context&, const GatedMatmul&);
  void (*exact_matmul)(const Context&, const ExactMatmul&);
  void (*route)(const Context&, const Route&);
  void (*expert_sums)(const Context&, const ExpertSums&);
  void (*add_norm)(const Context&, const AddNorm&);
  void (*norm_across_heads)(const Context&, const NormAcrossHeads&);
  void (*rotate_and_cache)(const Context&, const RotateAndCache&);
  void (*attention)(const Context&, const Attention&);
  void (*delta_rule)(const Context&, const DeltaRule&);
  void (*gated)(const Context&, const Gated&);
  void (*to_grids)(const bf16* x, bf16* out, Groups);
  int (*choose_table)(const uint32_t* panel, int pairs, uint8_t* table);
  void (*compact_panel)(const uint32_t* panel, int pairs, const uint8_t* table, Escape* escapes,
                        int first, void* out);
  void (*expand)(const void* panel, const Escape*, int first, int count, uint32_t* out,
                 const char* ahead);
  void (*expand_codes)(const Matrix&, const void* panel, int block, uint32_t* out, float* scales);
  float (*unit_of_grid)(const bf16* x, int count);

  // The sampler's passes over a row of logits. A token's share is exp(logit - max), and its weight
  // is floor(share * 2^40).
  Extremes (*extremes)(const float* logits, int count);
  void (*shares)(const float* logits, int count, float max, float* out);
  int64_t (*total_weight)(const float* shares, int count);
  int (*first_above)(const float* logits, int begin, int end, float bar);  // `end` if none is.
};

#if defined(__x86_64__)
extern const Kernels kAvx512Bf16, kAvx512, kAvx2;
#else
extern const Kernels kNeonBf16, kNeon;
#endif
extern const Kernels kPortable;

}  // namespace lockstep
