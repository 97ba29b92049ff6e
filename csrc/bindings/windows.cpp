// What the rules for windows and norms call on pieces.
#include "autograd/halo.h"
#include "autograd/standardize.h"
#include "bindings/cuts.h"
#include "layout/adaptive_pool.h"

namespace anyshard::bindings {
namespace {

Sizes listed(const at::Tensor& vector) {
  const at::Tensor values = vector.contiguous();
  const auto* first = values.const_data_ptr<int64_t>();
  return {first, first + values.numel()};
}

}  // namespace

void bind_windows(py::module_& module) {
  using Tensor = const at::Tensor&;
  using Maybe = const std::optional<at::Tensor>&;
  py::enum_<Window::Kind>(module, "WindowKind")
      .value("PADDED", Window::Kind::Padded)
      .value("CLIPPED", Window::Kind::Clipped)
      .value("TRANSPOSED", Window::Kind::Transposed);
  py::class_<Window>(module, "Window")
      .def(py::init<Window::Kind, int64_t, int64_t, int64_t, int64_t, int64_t>())
      .def(py::init([](int64_t dim, Tensor begins, Tensor ends, Tensor centres) {
        return Window{Window::Kind::Listed, dim,          begins.numel(), 1, 0, 1,
                      listed(begins),       listed(ends), listed(centres)};
      }))
      .def_readonly("dim", &Window::dim)
      .def_readonly("outputs", &Window::outputs);

  py::class_<Joined::Saved>(module, "Saved").def("unpack", &Joined::Saved::unpack);
  py::class_<Joined>(module, "Joined")
      .def_readonly("tensor", &Joined::tensor)
      .def("save", &Joined::save);

  using HaloPtr = std::shared_ptr<Halo>;
  py::class_<Halo, HaloPtr>(module, "Halo")
      .def(py::init([](const Shape& shape, const Shape& mesh, const Cuts& cuts,
                       const Sizes& coordinates, const std::vector<Window>& windows) {
        return plan_halo(shape, mesh, cuts, coordinates, windows);
      }))
      .def_readonly("cuts", &Halo::cuts)
      .def_readonly("crossed", &Halo::crossed)
      .def("sources",
           [](const Halo& halo, size_t window) {
             // A position that is only padding gets the index before it, which keeps the list
             // sorted.
             Sizes indices(halo.join.to_lengths.at(window), -1);
             for (const auto& [from, to, length] : halo.sources[window]) {
               std::iota(indices.begin() + to, indices.begin() + to + length, from);
             }
             for (size_t i = 1; i < indices.size(); ++i)
               indices[i] = std::max(indices[i], indices[i - 1]);
             const Untraced untraced;
             return at::tensor(indices, at::kLong);
           })
      .def("join",
           [](const HaloPtr& halo, Tensor piece, const GivenNeighbours& given) {
             Neighbours neighbours = neighbours_from(given);
             const py::gil_scoped_release without_gil;
             return Joined({halo, &halo->join}, std::move(neighbours), piece);
           })
      // This rank's outputs, out of what the kernel made of the joined tensor.
      .def("pick", [](const HaloPtr& halo, Tensor computed) {
        Copies& pick = halo->pick;
        for (size_t i = pick.from_lengths.size(); i < pick.dims.size(); ++i) {
          pick.from_lengths.push_back(computed.size(pick.dims[i]));
        }
        const py::gil_scoped_release without_gil;
        return Joined({halo, &pick}, {}, computed).tensor;
      });

  module.def("adaptive_pool_stages", [](int64_t length, int64_t outputs, Tensor segments) {
    std::vector<std::array<at::Tensor, 4>> stages;
    for (const PoolStage& each : adaptive_pool_stages(length, outputs, listed(segments))) {
      stages.push_back({at::tensor(each.outputs, at::kLong), at::tensor(each.inputs, at::kLong),
                        at::tensor(each.weights, at::kDouble),
                        at::tensor(each.centres, at::kLong)});
    }
    return stages;
  });
  module.def(
      "resample",
      [](Tensor x, int64_t dim, int64_t length, Tensor to, Tensor from, Tensor weights) {
        return resample({dim, length, to, from, weights}, x);
      },
      WithoutGil());
  module.def("standardize", [](const std::vector<GivenLink>& given, Tensor x, Maybe weight,
                               Maybe bias, int64_t pooled, double eps) {
    const std::vector<Link> links = links_from(given);
    const py::gil_scoped_release without_gil;
    return standardize(links, x, weight.value_or(at::Tensor()), bias.value_or(at::Tensor()), pooled,
                       eps);
  });
}

}  // namespace anyshard::bindings
