// What Python sees of the C++: its names, and their arguments.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "../weights/quantise.h"
#include "device.h"
#include "mapped_exchange.h"

namespace nb = nanobind;
using namespace nb::literals;

NB_MODULE(_cpu, m) {
  using namespace lockstep;
  nb::set_leak_warnings(false);  // An engine may well be alive when the interpreter exits.
  m.attr("PANEL") = kPanel;
  m.attr("BLOCK") = kBlock;
  m.attr("QUAD") = 2 * kQuadPairs;
  m.attr("ESCAPE_WORDS") = kEscapeWords;
  m.attr("MOST_COMPACT_INPUTS") = kMostCompactInputs;
  m.def("panel_words", panel_words);
  m.def("page_size", page_size);
  m.def("quantise", quantise);
  m.def("instruction_sets", [](int version) {
    std::vector<std::string> names;
    for (const InstructionSet& set : instruction_sets(version)) names.push_back(set.name);
    return names;
  });

  nb::class_<CheckedCoding>(m, "Coding")
      .def(nb::init<int, int, bool, int, Array>(), "values"_a, "scales"_a, "zeros"_a,
           "order_blocks"_a, "orders"_a.none())
      .def("panel_words", &CheckedCoding::panel_words);

  nb::class_<PackedMatrix>(m, "Matrix")
      .def(nb::init<Array, Array, Array, int, int, bool, Array, const CheckedCoding*, Array>(),
           "panels"_a, "bias"_a.none(), "groups"_a.none(), "outputs"_a, "inputs"_a, "gated"_a,
           "escapes"_a = nb::none(), "coding"_a = nb::none(), "blocks"_a = nb::none(),
           nb::keep_alive<1, 9>());

  nb::class_<PackedExperts>(m, "Experts")
      .def(nb::init<int, int, const PackedMatrix&, const PackedMatrix&, Array, int, float, float>(),
           nb::keep_alive<1, 4>(), nb::keep_alive<1, 5>());

  nb::class_<Router>(m, "Router").def_static("checked", checked_router);

  nb::class_<Device>(m, "Device")
      .def(nb::init<const std::string&, int, int>())
      .def("has_multiplier", &Device::has_multiplier)
      .def("use_multiplier_from", &Device::use_multiplier_from)
      .def("pack", &Device::pack, "source"_a, "stored"_a, "panels"_a, "groups"_a.none(),
           "first_output"_a, "first_panel"_a, "panel_step"_a)
      .def("compact", &Device::compact, "panels"_a, "tables"_a, "counts"_a, "escapes"_a.none())
      .def("pack_codes", &Device::pack_codes, "matrix"_a, "first_output"_a, "first_panel"_a,
           "codes"_a, "scales"_a, "zeros"_a.none(), "factor"_a, "wide_scales"_a.none(), "order"_a)
      .def("gather", &Device::gather)
      .def("matmul", &Device::matmul)
      .def("gated_matmul", &Device::gated_matmul)
      .def("exact_matmul", &Device::exact_matmul)
      .def("route", &Device::route, "logits"_a, "router"_a, "correction"_a.none(), "flags"_a,
           "experts"_a, "weights"_a, "factors"_a = nb::none())
      .def("expert_sums", &Device::expert_sums)
      .def("norm_across_heads", &Device::norm_across_heads)
      .def("add_norm", &Device::add_norm, "residual"_a, "flags"_a, "checksums"_a, "sums"_a.none(),
           "bias"_a.none(), "post_norm"_a.none(), "weight"_a.none(), "eps"_a, "out"_a,
           "side"_a = nb::none(), "outer_norm"_a = nb::none(), "scale"_a = nb::none())
      .def("gated", &Device::gated, "gates"_a, "values"_a, "first"_a, "activation"_a,
           "added"_a.none(), "scale"_a, "out"_a)
      .def("delta_rule", &Device::delta_rule)
      .def("rotate_and_cache", &Device::rotate_and_cache, "qkv"_a, "angles"_a, "gains"_a.none(),
           "slots"_a, "query_norm"_a.none(), "key_norm"_a.none(), "eps"_a, "cache"_a, "flags"_a,
           "queries"_a, "reads_only"_a = false, "value_norm"_a = false)
      .def("attention", &Device::attention, "queries"_a, "head_map"_a, "cache"_a, "starts"_a,
           "positions"_a, "tables"_a, "scale"_a, "softcap"_a, "window"_a, "sinks"_a.none(), "out"_a)
      .def("sample", &Device::sample);

  nb::class_<Tape>(m, "Tape")
      .def(nb::init<>())
      .def("record", &Tape::record)
      .def("replay", &Tape::replay);

  nb::exception<Abandoned>(m, "Abandoned", PyExc_ConnectionError);
  nb::class_<MappedExchange>(m, "Exchange")
      .def(nb::init<Array, int, int, bool>())
      .def_static("bytes_needed", &Exchange::bytes_needed)
      .def("all_reduce", &MappedExchange::all_reduce)
      .def("all_gather", &MappedExchange::all_gather)
      .def("abandon", [](MappedExchange& self) { self.exchange.abandon(); });
}
