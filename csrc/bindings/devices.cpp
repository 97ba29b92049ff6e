#include "autograd/devices.h"

#include "bindings/bindings.h"

namespace anyshard::bindings {

void bind_devices(py::module_& module) {
  module.def("devices_scatter",
             [](py::handle x, const std::vector<at::Device>& to, py::handle sizes, py::handle dim,
                const std::vector<std::optional<c10::Stream>>& streams) {
               dispatch::refuse_tracers();
               const at::Tensor whole = plain_tensor(x, "x");
               const auto lengths = sizes_from(sizes);
               const int64_t along = integer(dim, "dim");
               const py::gil_scoped_release without_gil;
               return devices::scatter(whole, to, lengths, along, streams);
             });
  module.def("devices_gather", [](const py::list& objects, at::Device to, py::handle dim) {
    dispatch::refuse_tracers();
    Tensors tensors;
    for (const py::handle object : objects) tensors.push_back(plain_tensor(object, "tensors[i]"));
    const int64_t along = integer(dim, "dim");
    const py::gil_scoped_release without_gil;
    return devices::gather(tensors, to, along);
  });
}

}  // namespace anyshard::bindings
