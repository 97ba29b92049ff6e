#include "autograd/empty_views.h"
#include "autograd/masked_gather.h"
#include "autograd/node.h"
#include "bindings/bindings.h"
#include "kernels/dispatch.h"
#include "kernels/indices.h"
#include "kernels/keyed_draws.h"
#include "kernels/reduce.h"
#include "kernels/top_indices.h"

namespace anyshard::bindings {

void bind_kernels(py::module_& module) {
  module.def("masked_gather",
             [](py::handle shard, py::handle dim, py::handle index, py::handle start) {
               const at::Tensor table = plain_tensor(shard, "shard");
               const at::Tensor at = plain_tensor(index, "index");
               const int64_t along = integer(dim, "dim");
               const int64_t first = integer(start, "start");
               const py::gil_scoped_release without_gil;
               return differentiable::masked_gather(table, along, at, first);
             });
  module.def("masked_embedding",
             [](py::handle index, py::handle weight, py::handle start, int64_t padding_index) {
               const at::Tensor at = plain_tensor(index, "index");
               const at::Tensor table = plain_tensor(weight, "weight");
               const int64_t first = integer(start, "start");
               const py::gil_scoped_release without_gil;
               return differentiable::masked_embedding(at, table, first, padding_index);
             });
  module.def("top_indices", top_indices, WithoutGil());
  module.def("checksum", checksum_of, WithoutGil());
  module.def(
      "check_range",
      [](const at::Tensor& index, int64_t length) {
        check_range(index, length, std::nullopt, "index", "a length", may_read(index));
      },
      WithoutGil());
  module.def("can_draw_by_key", can_draw_by_key);
  module.def("keyed_bernoulli", keyed_bernoulli, WithoutGil());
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
