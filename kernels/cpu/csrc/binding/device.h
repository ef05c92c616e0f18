// The kernels as Python calls them. Each checks every shape, releases the GIL and runs.
#pragma once

#include <nanobind/nanobind.h>

#include <numeric>
#include <string>

#include "../dispatch.h"
#include "../sampler.h"
#include "../weights/pack.h"
#include "arguments.h"
#include "indices.h"

namespace lockstep {
namespace {

InstructionSet set_named(const std::string& name, int version) {
  require(version == 1 || version == 2, "the arithmetic must be 1 or 2");
  for (const InstructionSet& set : instruction_sets(version))
    if (set.name == name) return set;
  throw std::invalid_argument("this processor lacks the instruction set " + name);
}

class Device {
 public:
  Device(const std::string& isa, int threads, int version)
      : Device(set_named(isa, version), threads, version) {}

  bool has_multiplier() const { return context_.multiplier; }
  void use_multiplier_from(int rows) { context_.multiplier_rows = rows; }

  void pack(Array source_in, int stored, Array panels_in, Array groups_in, int first_output,
            int first_panel, int panel_step) {
    const RawBuffer raw(source_in, PyBUF_STRIDES);
    const Py_buffer& source = raw.view;
    require(stored >= 0 && stored <= 2 && source.itemsize == (stored == 2 ? 4 : 2) &&
                source.ndim == 2 && source.strides[0] >= 0 &&
                source.strides[1] == source.itemsize && source.shape[1] % 2 == 0,
            "weights must be contiguous rows of an even length");
    const int rows = source.shape[0], inputs = source.shape[1];
    const Buffer<uint32_t> panels("panels", panels_in, {kAny, inputs / 2, kPanel});
    require(first_output >= 0 && first_panel >= 0 && first_panel < panel_step &&
                panels_of(first_output + rows) * panel_step <= panels.size(),
            "the weights do not fit the panels");
    const GroupBuffer groups(groups_in, inputs);
    call(lockstep::pack,
         Pack{static_cast<const char*>(source.buf), Stored(stored), rows, inputs,
              size_t(source.strides[0]), first_output, panel_step,
              reinterpret_cast<bf16*>(panels.data()) + size_t(first_panel) * kPanel * inputs,
              groups.groups, kernels_.to_grids});
  }

  // Without `escapes`, it only fills in the tables and the counts.
  void compact(Array panels_in, Array tables_in, Array counts_in, Array escapes_in) {
    const Buffer<uint32_t> panels("panels", panels_in, {kAny, kAny, kPanel});
    const int count = panels.size(), pairs = panels.size(1);
    require(pairs > 0 && pairs % kQuadPairs == 0 && pairs <= kMostCompactInputs / 2,
            "these panels cannot be made compact");
    const Buffer<uint8_t> tables("tables", tables_in, {count, 16});
    const Buffer<int32_t> counts("counts", counts_in, {count});
    const Buffer<int32_t> escapes(
        "escapes", escapes_in,
        {std::accumulate(counts.data(), counts.data() + count, int64_t(1)), kEscapeWords});
    call(escapes_in.is_none() ? survey : lockstep::compact,
         Compaction{&kernels_, panels.data(), count, pairs, tables.data(), counts.data(),
                    reinterpret_cast<Escape*>(escapes.data())});
  }

  void gather(const PackedMatrix& w, Array rows_in, Array out_in) {
    const Buffer<const int32_t> rows("rows", rows_in, {kAny});
    const Buffer<float> out("out", out_in, {rows.size(), w.matrix.inputs});
    call(lockstep::gather, Gather{&kernels_, own(w), rows.data(), rows.size(), out.data()});
  }

  void pack_codes(const PackedMatrix& w, int first_output, int first_panel, Array codes_in,
                  Array scales_in, Array zeros_in, float factor, Array wide_scales_in, int order) {
    require(w.coding, "the matrix is not quantised");
    const Coding& coding = w.coding->coding;
    const Buffer<const uint8_t> codes("codes", codes_in, {kAny, w.matrix.inputs});
    const int rows = codes.size(),
              blocks = coding.order_blocks ? coding.order_blocks : w.matrix.groups.count;
    const Buffer<const char> scales("scales", scales_in,
                                    {rows, blocks * coding.scale_bytes / kPanel});
    const Buffer<const int8_t> zeros("zeros", zeros_in, {rows, blocks});
    const Buffer<const float> wide_scales("wide scales", wide_scales_in, {rows, blocks});
    require(zeros_in.is_none() != coding.zeros &&
                wide_scales_in.is_none() == !coding.order_blocks && order >= 0 &&
                order < std::max(w.coding->orders.size(), 1),
            "the codes are not in the matrix's format");
    require(first_output >= 0 && rows <= w.matrix.outputs - first_output && first_panel >= 0 &&
                first_panel <= w.gated,
            "the weights do not fit the panels");
    call(lockstep::pack_codes,
         PackCodes{&kernels_, own(w), first_output, rows, first_panel, 1 + w.gated, codes.data(),
                   scales.data(), zeros.data(), factor, wide_scales.data(), order});
  }

  void matmul(Array x_in, const PackedMatrix& w, float softcap, Array out_in) {
    const Buffer<const bf16> x("x", x_in, {kAny, w.matrix.inputs});
    const Buffer<float> out("out", out_in, {x.size(), w.matrix.outputs});
    call(kernels_.matmul, Matmul{x.data(), x.size(), own(w), softcap, out.data()});
  }

  void gated_matmul(Array x_in, const PackedMatrix& w, bool gelu, Array out_in) {
    require(w.gated, "the matrix is not gated");
    const Buffer<const bf16> x("x", x_in, {kAny, w.matrix.inputs});
    const Buffer<bf16> out("out", out_in, {x.size(), w.matrix.outputs});
    call(kernels_.gated_matmul, GatedMatmul{x.data(),
                                            x.size(),
                                            own(w),
                                            {gelu ? Activation::kGeluTanh : Activation::kSilu},
                                            out.data()});
  }

  void exact_matmul(Array x_in, const PackedMatrix& w, Array borders_in, Array flags_in,
                    Array sums_in) {
    const Buffer<const bf16> x("x", x_in, {kAny, w.matrix.inputs});
    const Buffer<const int32_t> borders("borders", borders_in, {kAny});
    const Buffer<const int32_t> flags("flags", flags_in, {x.size()});
    const Buffer<int64_t> sums("sums", sums_in, {x.size(), w.matrix.outputs + kTail});
    call(kernels_.exact_matmul, ExactMatmul{x.data(), x.size(), own(w), borders.data(),
                                            borders.size() - 1, flags.data(), sums.data()});
  }

  void route(Array logits_in, const Router& router, Array correction_in, Array flags_in,
             Array experts_in, Array weights_in, Array factors_in) {
    const Buffer<const float> logits("logits", logits_in,
                                     {kAny, router.experts + (router.shared == Shared::kGated)});
    const int rows = logits.size(), choices = router.chosen + (router.shared != Shared::kNone);
    const Buffer<const float> correction("correction", correction_in, {router.experts});
    const Buffer<int32_t> flags("flags", flags_in, {rows});
    const Buffer<int32_t> experts("experts", experts_in, {rows, choices});
    const Buffer<float> weights("weights", weights_in, {rows, choices});
    const Buffer<const float> factors("factors", factors_in, {router.experts});
    call(kernels_.route, Route{logits.data(), rows, router, correction.data(), factors.data(),
                               flags.data(), experts.data(), weights.data()});
  }

  void expert_sums(Array x_in, const PackedExperts& held, Array experts_in, Array weights_in,
                   Array flags_in, bool adding, Array sums_in) {
    require(context_.version == 2, "experts are for arithmetic 2");
    const int hidden = held.gate_up.matrix.inputs;
    const Buffer<const bf16> x("x", x_in, {kAny, hidden});
    const Buffer<const int32_t> experts("experts", experts_in, {x.size(), kAny});
    const int rows = x.size(), choices = experts.size(1);
    require(int64_t(rows) * choices <= 1 << 24, "the rows have too many choices");
    const Buffer<const float> weights("weights", weights_in, {rows, choices});
    const Buffer<const int32_t> flags("flags", flags_in, {rows});
    const Buffer<int64_t> sums("sums", sums_in, {rows, hidden + kTail});
    Tape::keep(&held);
    call(kernels_.expert_sums,
         ExpertSums{x.data(), rows, choices, experts.data(), weights.data(), held.first, held.count,
                    own(held.gate_up), own(held.down), held.gate, held.borders.data(),
                    held.borders.size() - 1, flags.data(), adding, sums.data()});
  }

  void norm_across_heads(Array qkv_in, Array query_weight_in, int first_query, int queries,
                         Array key_weight_in, int first_key, int keys, float eps, Array out_in) {
    const Buffer<const float> qkv("qkv", qkv_in, {kAny, kAny});
    const Buffer<const float> of_queries("query_weight", query_weight_in, {kAny});
    const Buffer<const float> of_keys("key_weight", key_weight_in, {kAny});
    const int values = qkv.size(1) - of_queries.size() - of_keys.size();
    const Buffer<float> out("out", out_in, {qkv.size(), int64_t(queries) + keys + values});
    const NormAcrossHeads op{qkv.data(),
                             qkv.size(),
                             {{of_queries.data(), of_queries.size(), first_query, queries},
                              {of_keys.data(), of_keys.size(), first_key, keys}},
                             values,
                             eps,
                             out.data()};
    for (const WideNorm& norm : op.norms)
      require(
          values >= 0 && norm.first >= 0 && norm.kept > 0 && norm.kept <= norm.width - norm.first,
          "a norm's columns lie outside the row");
    call(kernels_.norm_across_heads, op);
  }

  void add_norm(Array residual_in, Array flags_in, Array checksums_in, Array sums_in, Array bias_in,
                Array post_norm_in, Array weight_in, float eps, Array out_in, Array side_in,
                Array outer_norm_in, Array scale_in) {
    const Buffer<float> residual("residual", residual_in, {kAny, kAny});
    const int rows = residual.size(), width = residual.size(1);
    require(width > 0, "rows must not be empty");
    const Buffer<int32_t> flags("flags", flags_in, {rows});
    const Buffer<uint32_t> checksums("checksums", checksums_in, {rows});
    const Buffer<const int64_t> sums("sums", sums_in, {rows, width + kTail});
    const Buffer<const float> bias("bias", bias_in, {width});
    const Buffer<const float> post_norm("post_norm", post_norm_in, {width});
    const Buffer<const float> weight("weight", weight_in, {width});
    const Buffer<bf16> out("out", out_in, {rows, width});
    const Buffer<float> side("side", side_in, {rows, width});
    const Buffer<const float> outer_norm("outer_norm", outer_norm_in, {width});
    const Buffer<const float> scale("scale", scale_in, {1});
    require(outer_norm_in.is_none() || !side_in.is_none(), "an outer norm needs a side");
    call(kernels_.add_norm, AddNorm{residual.data(), flags.data(), checksums.data(), rows, width,
                                    sums.data(), bias.data(), post_norm.data(), weight.data(), eps,
                                    out.data(), side.data(), outer_norm.data(), scale.data()});
  }

  void gated(Array gates_in, Array values_in, int first, int activation, Array added_in,
             float scale, Array out_in) {
    const Buffer<const float> gates("gates", gates_in, {kAny, kAny});
    const int rows = gates.size(), width = gates.size(1);
    const Buffer<const bf16> values("values", values_in, {rows, kAny});
    require(width > 0 && first >= 0 && first <= values.size(1) - width,
            "the gates' columns lie outside the values");
    const Buffer<const float> added("added", added_in, {rows, width});
    const Buffer<bf16> out("out", out_in, {rows, width});
    call(kernels_.gated, Gated{gates.data(),
                               rows,
                               width,
                               values.data() + first,
                               values.size(1),
                               added.data(),
                               scale,
                               {Activation(activation)},
                               out.data()});
  }

  void delta_rule(Array mixed_in, Array gates_in, Array filters_in, Array rates_in, Array biases_in,
                  Array norm_in, float eps, Array pool_in, int first_cell, int per_page,
                  Array starts_in, Array reads_in, Array writes_in, Array out_in) {
    const Buffer<const float> filters("filters", filters_in, {kAny, kAny, kAny});
    const Buffer<const float> rates("rates", rates_in, {kAny}), norm("norm", norm_in, {kAny});
    const int heads = filters.size(), taps = filters.size(1), channels = filters.size(2);
    require(heads > 0 && taps > 0 && rates.size() % heads == 0, "the heads are not whole");
    const int values = rates.size() / heads, value_size = norm.size();
    const int64_t width = int64_t(values) * value_size, key_size = (channels - width) / 2;
    require(width > 0 && key_size > 0 && key_size <= 256 && 2 * key_size + width == channels,
            "the filters are not of keys of up to 256");
    const Buffer<const float> mixed("mixed", mixed_in, {kAny, heads * (channels + width)});
    const int rows = mixed.size();
    const Buffer<const float> gates("gates", gates_in, {rows, 2 * rates.size()});
    const Buffer<const float> biases("biases", biases_in, {rates.size()});
    const Buffer<float> pool("pool", pool_in, {kAny, kAny});
    const Buffer<const int32_t> starts("starts", starts_in, {kAny});
    const Buffer<const int32_t> reads("reads", reads_in, {rows, kAny});
    const Buffer<const int32_t> writes("writes", writes_in, {rows, reads.size(1)});
    const int64_t cell_words = (width * key_size + int64_t(taps - 1) * channels + 15) / 16 * 16;
    require(starts.size() > 0 && first_cell >= 0 && per_page > 0 &&
                per_page * cell_words <= pool.size(1) &&
                int64_t(first_cell) + heads <= int64_t(per_page) * reads.size(1),
            "the cells do not fit their pages");
    const Buffer<bf16> out("out", out_in, {rows, heads * width});
    call(kernels_.delta_rule, DeltaRule{mixed.data(),
                                        gates.data(),
                                        rows,
                                        heads,
                                        int(key_size),
                                        value_size,
                                        values,
                                        taps,
                                        filters.data(),
                                        rates.data(),
                                        biases.data(),
                                        norm.data(),
                                        eps,
                                        pool.data(),
                                        pool.size(),
                                        size_t(pool.size(1)),
                                        size_t(cell_words),
                                        first_cell,
                                        per_page,
                                        starts.size() - 1,
                                        starts.data(),
                                        reads.data(),
                                        writes.data(),
                                        reads.size(1),
                                        out.data()});
  }

  void rotate_and_cache(Array qkv_in, Array angles_in, Array gains_in, Array slots_in,
                        Array query_norm_in, Array key_norm_in, float eps, Array cache_in,
                        Array flags_in, Array queries_in, bool reads_only, bool value_norm) {
    const Buffer<const float> angles("angles", angles_in, {kAny, kAny});
    const int rows = angles.size(), size = angles.size(1);
    const CacheBuffer kv(cache_in, size, context_.version);
    const Buffer<bf16> queries("queries", queries_in, {rows, kAny});
    require(queries.size(1) > 0 && queries.size(1) % size == 0, "queries must be whole heads");
    const int heads = queries.size(1) / size, kv_heads = reads_only ? 0 : kv.cache.heads;
    const Buffer<const float> qkv("qkv", qkv_in, {rows, (heads + 2 * kv_heads) * size});
    const Buffer<const float> gains("gains", gains_in, {heads + kv_heads, size / 2});
    require(gains_in.is_none() == (context_.version == 1), "gains are for arithmetic 2");
    const Buffer<const int32_t> slots("slots", slots_in, {rows});
    const Buffer<const float> query_norm("query_norm", query_norm_in, {size});
    const Buffer<const float> key_norm("key_norm", key_norm_in, {size});
    const Buffer<int32_t> flags("flags", flags_in, {rows});
    call(kernels_.rotate_and_cache,
         RotateAndCache{qkv.data(), rows, heads, angles.data(), gains.data(), slots.data(),
                        query_norm.data(), key_norm.data(), eps, kv.cache, flags.data(),
                        queries.data(), kv_heads, value_norm});
  }

  void attention(Array queries_in, Array head_map_in, Array cache_in, Array starts_in,
                 Array positions_in, Array tables_in, float scale, float softcap, int window,
                 Array sinks_in, Array out_in) {
    const Buffer<const bf16> queries("queries", queries_in, {kAny, kAny});
    const Buffer<const int32_t> head_map("head_map", head_map_in, {kAny});
    const int rows = queries.size(), heads = head_map.size();
    require(heads > 0 && queries.size(1) % heads == 0, "queries must be whole heads");
    const CacheBuffer kv(cache_in, queries.size(1) / heads, context_.version);
    const Buffer<const int32_t> tables("tables", tables_in, {kAny, kAny});
    const int sequences = tables.size(), width = tables.size(1);
    const Buffer<const int32_t> starts("starts", starts_in, {sequences + 1});
    const Buffer<const int32_t> positions("positions", positions_in, {rows});
    const Buffer<const float> sinks("sinks", sinks_in, {heads, 2});
    require(sinks_in.is_none() || context_.version == 2, "sinks are for arithmetic 2");
    const Buffer<bf16> out("out", out_in, {rows, queries.size(1)});
    call(kernels_.attention, Attention{queries.data(), rows, heads, head_map.data(), kv.cache,
                                       sequences, starts.data(), positions.data(), tables.data(),
                                       width, scale, softcap, window, sinks.data(), out.data()});
  }

  void sample(Array logits_in, Array settings_in, Array edits_in, Array bans_in, Array masks_in,
              Array tokens_in, Array logprobs_in, Array ranks_in, Array top_tokens_in,
              Array top_logprobs_in) {
    const Buffer<const float> logits("logits", logits_in, {kAny, kAny});
    const int rows = logits.size(), width = logits.size(1);
    const Buffer<const SampleRow> settings("settings", settings_in, {rows});
    const Buffer<const Edit> edits("edits", edits_in, {kAny});
    const Buffer<const int32_t> bans("bans", bans_in, {kAny});
    const Buffer<const uint32_t> masks("masks", masks_in, {kAny, (width + 31) / 32});
    const Buffer<int32_t> tokens("tokens", tokens_in, {rows});
    const Buffer<float> logprobs("logprobs", logprobs_in, {rows});
    const Buffer<int32_t> ranks("ranks", ranks_in, {rows});
    const Buffer<int32_t> top_tokens("top_tokens", top_tokens_in, {rows, kAny});
    const int most = top_tokens.size(1);
    const Buffer<float> top_logprobs("top_logprobs", top_logprobs_in, {rows, most});
    require(width <= 1 << 22, "the weights of so many tokens would overflow");
    require(all_below(bans.data(), bans.size(), width), "a ban lies outside the vocabulary");
    for (int e = 0; e < edits.size(); ++e)
      require(edits[e].token >= 0, "an edit lies outside the vocabulary");
    for (int r = 0; r < rows; ++r) {
      const SampleRow& row = settings[r];
      require(row.vocabulary > 0 && row.vocabulary <= width && row.target < width &&
                  row.alternatives <= most && row.mask < masks.size() && row.edits_begin >= 0 &&
                  row.edits_end <= edits.size() && row.bans_begin >= 0 &&
                  row.bans_end <= bans.size() && row.min_weight <= int64_t(1) << 40,
              "a row's sampling settings are out of range");
    }
    const nanobind::gil_scoped_release release;
    lockstep::sample(pool_, kernels_,
                     {logits.data(), rows, width, settings.data(), edits.data(), bans.data(),
                      masks.data(), tokens.data(), logprobs.data(), ranks.data(), most,
                      top_tokens.data(), top_logprobs.data()});
  }

 private:
  Device(const InstructionSet& set, int threads, int version)
      : kernels_(*set.kernels),
        pool_(threads),
        context_{pool_, version, version == 2 ? set.multiplier : nullptr, INT32_MAX, set.of_codes} {
  }

  const Matrix& own(const PackedMatrix& w) const {
    require(!w.matrix.groups.count == (context_.version == 1),
            "the matrix is another arithmetic's");
    Tape::keep(&w);
    return w.matrix;
  }

  template <class Op>
  void call(void (*kernel)(const Context&, const Op&), const Op& op) {
    Tape::keep(this);
    Tape::run([this, kernel, op] {
      check_indices(op);
      kernel(context_, op);
    });
  }

  const Kernels& kernels_;
  Pool pool_;
  Context context_;
};

}  // namespace
}  // namespace lockstep
