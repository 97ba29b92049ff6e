#include "autograd/devices.h"

#include <c10/core/DeviceGuard.h>

#include "bindings/bindings.h"

namespace anyshard::bindings {

bool device_module_says(at::DeviceType device, const char* question) {
  static const py::handle torch = py::module_::import("torch").release();
  const py::object module =
      py::getattr(torch, c10::DeviceTypeName(device, true).c_str(), py::none());
  const py::object ask = py::getattr(module, question, py::none());
  return !ask.is_none() && ask().cast<bool>();
}

void bind_devices(py::module_& module) {
  is_capturing = [](at::Device device) {
    if (device.is_cpu() || device.is_meta()) return false;
    const c10::DeviceGuard on(device);
    const py::gil_scoped_acquire gil;
    return device_module_says(device.type(), "is_current_stream_capturing");
  };
  module.def("is_capturing", is_capturing);
  module.def("devices_scatter",
             [](py::handle x, const std::vector<at::Device>& to, py::handle sizes, py::handle dim,
                const std::vector<std::optional<c10::Stream>>& streams) {
               refuse_tracers("a call of anyshard.devices");
               const at::Tensor whole = plain_tensor(x, "x");
               const auto lengths = sizes_from(sizes);
               const int64_t along = integer(dim, "dim");
               const py::gil_scoped_release without_gil;
               return devices::scatter(whole, to, lengths, along, streams);
             });
  module.def("devices_gather", [](const py::list& objects, at::Device to, py::handle dim) {
    refuse_tracers("a call of anyshard.devices");
    Tensors tensors;
    for (const py::handle object : objects) tensors.push_back(plain_tensor(object, "tensors[i]"));
    const int64_t along = integer(dim, "dim");
    const py::gil_scoped_release without_gil;
    return devices::gather(tensors, to, along);
  });
}

}  // namespace anyshard::bindings
