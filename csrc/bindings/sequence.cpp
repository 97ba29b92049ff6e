// Attention over a sharded sequence, and the layout that balances it.
#include "autograd/ring_attention.h"
#include "bindings/cuts.h"
#include "layout/balance.h"

namespace anyshard::bindings {

void bind_sequence(py::module_& module) {
  using Tensor = const at::Tensor&;
  py::class_<Visibility>(module, "Visibility").def(py::init<Sizes, bool, int64_t>());
  py::class_<Positions>(module, "Positions").def(py::init<int64_t, int64_t, Cuts>());
  module.def("balance", balance, WithoutGil());

  using RingPtr = std::shared_ptr<Ring>;
  py::class_<Ring, RingPtr>(module, "Ring")
      .def(py::init([](const Shape& mesh, const Sizes& coordinates, const Sizes& mesh_dims,
                       const Positions& queries, const Positions& keys,
                       const Visibility& visibility, int64_t least_block) {
        return plan_ring(mesh, coordinates, mesh_dims, queries, keys, visibility, least_block);
      }))
      .def("attend", [](const RingPtr& ring, const GivenNeighbours& neighbours,
                        const std::vector<GivenLink>& merging, double dropout,
                        std::optional<double> scale, Tensor query, Tensor key, Tensor value,
                        const std::optional<at::Tensor>& mask,
                        const std::optional<at::Tensor>& seed) {
        const RingCall call{ring, neighbours_from(neighbours), links_from(merging), dropout, scale};
        const py::gil_scoped_release without_gil;
        return ring_attention(call, query, key, value, mask.value_or(at::Tensor()),
                              seed.value_or(at::Tensor()));
      });
}

}  // namespace anyshard::bindings
