// All of the stand-in in one compilation, since torch's headers take most of its time.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "autocast.h"
#include "process_group.h"

namespace stand_in {
namespace {

torch::Library& library(const char* space, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

void register_device() {
  c10::SetAllocator(kType, &DeviceMemory::instance());
  c10::impl::registerDeviceGuard(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  torch::Library& aten = library("aten", c10::DispatchKey::PrivateUse1);
  register_tensors(aten);
  register_kernels(aten);
  library("aten", c10::DispatchKey::AutogradPrivateUse1)
      .impl("_has_compatible_shallow_copy_type", can_swap_data);
  for (const auto lazy : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
    library("aten", lazy).impl("_copy_from", torch::CppFunction::makeFallthrough());
  }
  register_autocast(library("aten", c10::DispatchKey::AutocastPrivateUse1));
  library("_", c10::DispatchKey::AutocastPrivateUse1)
      .fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  register_device();
  connect_gloo = [](const StorePtr& store, int rank, int size) {
    const py::gil_scoped_acquire gil;
    const py::object gloo = py::module_::import("torch.distributed").attr("ProcessGroupGloo");
    return gloo(store, rank, size).cast<BackendPtr>();
  };
  module.attr("DEVICES") = int{kDevices};
  module.def("current_device", [] { return int{current_device}; });
  module.def("generator", [](c10::DeviceIndex device) { return Generator::of({kType, device}); });
  module.def("host_waits", [] { return host_waits.load(); });
  module.def("exchange_lag", [](std::chrono::microseconds time) {
    for (c10::DeviceIndex device = 0; time < lag.load() && device < kDevices; ++device) {
      for (const Mark& end : Queue::ends_on(device)) end.queue->hurry(end.count);
    }
    return lag.exchange(time);
  });
  module.def("sleep", [](std::chrono::microseconds time) {
    current_queue(kType).launch([time] { std::this_thread::sleep_for(time); });
  });
  py::class_<ProcessGroup, c10::intrusive_ptr<ProcessGroup>, c10d::Backend>(module, "ProcessGroup")
      .def(py::init([](StorePtr store, int rank, int size, Timeout timeout) {
        return c10::make_intrusive<ProcessGroup>(std::move(store), rank, size, timeout);
      }))
      .def(py::init([](StorePtr store, int rank, int size, const py::object& options) {
        const auto timeout = options.attr("_timeout").cast<Timeout>();
        return c10::make_intrusive<ProcessGroup>(std::move(store), rank, size, timeout);
      }))
      .def_property_readonly("options", &ProcessGroup::getBackendOptions)
      .def("_set_default_timeout", &ProcessGroup::setTimeout);
}

}  // namespace stand_in
