// What python/anyshard/_fully_sharded needs: shared memory, and the history of a whole weight.
#include <torch/csrc/autograd/variable.h>

#include "autograd/node.h"
#include "bindings/bindings.h"
#include "comm/shared_tensors.h"

namespace anyshard::bindings {
namespace {

using shm::Segment;
using SegmentPtr = std::shared_ptr<Segment>;

// Its own class, since a Segment is bound as a group's.
struct SharedMemory {
  SegmentPtr segment;
};

// Makes `output` depend on `inputs`. In backward, `backward(gradient)` gives a list with a gradient
// or None for each input.
void with_backward(const Tensors& inputs, const at::Tensor& output, std::string name,
                   py::object backward) {
  const std::shared_ptr<py::object> held(new py::object(std::move(backward)), [](auto* object) {
    if (Py_IsInitialized() == 0) return;
    const py::gil_scoped_acquire gil;
    delete object;
  });
  const auto call = [held](const Tensors& grads, const Tensors& /*saved*/) {
    const py::gil_scoped_acquire gil;
    Tensors results;
    for (const py::handle each : (*held)(grads[0])) {
      results.push_back(each.is_none() ? at::Tensor() : each.cast<at::Tensor>());
    }
    return results;
  };
  record(inputs, output, {std::move(name), call});
}

// A tensor on the memory of `values` that is no view, and that counts as written to whenever
// `owner` is, and the other way round.
at::Tensor versioned_as(const at::Tensor& values, const at::Tensor& owner) {
  if (values.is_inference() || owner.is_inference()) return values.detach();
  return at::Tensor(values.unsafeGetTensorImpl()->shallow_copy_and_detach(
      owner.unsafeGetTensorImpl()->version_counter(), /*allow_tensor_metadata_change=*/true));
}

}  // namespace

void bind_fully_sharded(py::module_& module) {
  py::class_<SharedMemory>(module, "SharedMemory")
      .def(py::init([](const std::string& label, int64_t bytes) {
        return SharedMemory{Segment::create(label, bytes)};
      }))
      .def(py::init([](const std::string& label, int64_t bytes, int pid, int fd) {
        return SharedMemory{Segment::open(label, bytes, pid, fd)};
      }))
      .def_property_readonly("fd", [](const SharedMemory& x) { return x.segment->fd(); })
      .def("close_file", [](const SharedMemory& x) { x.segment->close_file(); })
      .def("tensor",
           [](const SharedMemory& x, int64_t offset, int64_t count, at::ScalarType dtype) {
             return tensor_in(x.segment, offset, count, dtype);
           });
  py::class_<SharedSum>(module, "SharedSum")
      .def(py::init<GroupPtr, at::Tensor, Tensors>())
      .def("add", &SharedSum::add, WithoutGil());
  module.def("move_storage", move_storage);
  module.def("with_backward", with_backward);
  module.def("versioned_as", versioned_as);
}

}  // namespace anyshard::bindings
