#include "autograd/aliases.h"
#include "autograd/empty_views.h"
#include "autograd/masked_gather.h"
#include "bindings/bindings.h"
#include "kernels/decoding.h"
#include "kernels/dispatch.h"
#include "kernels/indices.h"
#include "kernels/reduce.h"
#include "kernels/sampling.h"
#include "kernels/scans.h"
#include "kernels/vector_norm.h"

namespace anyshard::bindings {

void bind_kernels(py::module_& module) {
  module.def("masked_gather",
             [](py::handle shard, py::handle dim, py::handle index, py::handle start) {
               const at::Tensor table = plain_tensor(shard, "shard");
               const at::Tensor at = plain_tensor(index, "index");
               const int64_t along = integer(dim, "dim");
               const c10::SymInt first = symbolic_integer(start, "start");
               const py::gil_scoped_release without_gil;
               return by_operator::masked_gather(table, along, at, first);
             });
  module.def("masked_embedding", [](py::handle index, py::handle weight, py::handle start,
                                    const c10::SymInt& padding_index) {
    const at::Tensor at = plain_tensor(index, "index");
    const at::Tensor table = plain_tensor(weight, "weight");
    const c10::SymInt first = symbolic_integer(start, "start");
    const py::gil_scoped_release without_gil;
    return by_operator::masked_embedding(at, table, first, padding_index);
  });
  module.def("top_indices", by_operator::top_indices, WithoutGil());
  module.def(
      "checksum",
      [](const at::Tensor& x, uint64_t seed) {
        const Untraced untraced;
        return checksum_of(x, seed);
      },
      WithoutGil());
  py::enum_<ScanOp>(module, "ScanOp")
      .value("sum", ScanOp::Sum)
      .value("prod", ScanOp::Prod)
      .value("max", ScanOp::Max)
      .value("min", ScanOp::Min)
      .value("logsumexp", ScanOp::LogSumExp);
  module.def("scan_piece", scan_piece, WithoutGil());
  module.def("finish_scan", finish_scan, WithoutGil());
  module.def("times_power_of_two", times_power_of_two, WithoutGil());
  module.def("sample_candidates", sample_candidates, WithoutGil());
  module.def("merge_candidates", merge_candidates, WithoutGil());
  module.def(
      "partial_norm",
      [](const at::Tensor& x, double ord, const Sizes& dims) { return partial_norm(x, ord, dims); },
      WithoutGil());
  module.def("attention_over_slots", attention_over_slots, WithoutGil());
  module.def("local_indices", local_indices, WithoutGil());
  module.def("keyed_draws", by_operator::keyed_draws, WithoutGil());
  module.def("is_traced", is_traced);
  module.def("refuse_tracers", refuse_tracers);
  module.def("may_read", may_read);
  module.def("alias_of", alias_of);
  module.def("without_base", without_base);
  module.def("with_gradient_of", with_gradient_of);
  module.def("built_with_cuda", built_with_cuda);
  module.def("check_plain", [](py::handle x, const char* argument) { plain_tensor(x, argument); });
  module.def("vector_instructions", [] { return vector_kernels().name; });
  // For tests: what a collective does with the ranks' terms, here the rows of a matrix.
  module.def("reduce_terms", [](const at::Tensor& matrix, std::string_view op) {
    const at::Tensor terms = matrix.contiguous();
    at::Tensor total = terms.new_empty({terms.size(1)});
    const auto bytes = static_cast<int64_t>(total.nbytes());
    std::vector<Region> rows;
    rows.reserve(terms.size(0));
    for (int64_t row = 0; row < terms.size(0); ++row) {
      rows.push_back(region_of(terms, Blocks::range(row * bytes, bytes)));
    }
    reduce(region_of(total), rows, op_named(op));
    return total;
  });
  module.def("force_aten_kernels", force_aten_kernels);
}

}  // namespace anyshard::bindings
