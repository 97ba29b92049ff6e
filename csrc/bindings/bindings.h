#pragma once

#include <pybind11/stl.h>

#include "autograd/link.h"
#include "dispatch/python.h"

namespace anyshard::bindings {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// A dense tensor that holds its own data. Anything else is a TypeError that names `argument`.
at::Tensor plain_tensor(py::handle object, const char* argument);

// As plain_tensor, and also refuses a tensor on the meta device.
at::Tensor tensor_with_data(py::handle object, const char* argument);

// An int, or whatever stands for one as an index does.
int64_t integer(py::handle object, const char* argument);
// As `integer`, and also takes a symbolic int, which it leaves symbolic.
c10::SymInt symbolic_integer(py::handle object, const char* argument);
std::vector<int64_t> integers(py::handle object, const char* argument);
std::optional<Sizes> sizes_from(py::handle object, const char* argument = "sizes");

// From a process group, a 1-D DeviceMesh, None or a Group.
GroupPtr group_from(py::handle group);

// The fields of Link: (group, caller, settings, shared).
using GivenLink = std::tuple<py::object, std::string, std::string, Tensors>;
Link link_from(const GivenLink& given);
std::vector<Link> links_from(const std::vector<GivenLink>& given);

// The fields of Neighbours, or None.
using GivenNeighbours = std::optional<std::pair<GivenLink, Sizes>>;
Neighbours neighbours_from(const GivenNeighbours& given);

// Calls a function of the device's Python module, such as `torch.cuda.is_initialized()`. False if
// the module has no such function. Needs the GIL.
bool device_module_says(at::DeviceType device, const char* question);

// The exception being handled, in a form that can be thrown again and again. Needs the GIL.
std::exception_ptr lasting_exception();

void bind_collectives(py::module_& module);
void bind_compiled(py::module_& module);
void bind_devices(py::module_& module);
void bind_errors(py::module_& module);
void bind_fully_sharded(py::module_& module);
void bind_group(py::module_& module);
void bind_interrupts();
void bind_kernels(py::module_& module);
void bind_layout(py::module_& module);
void bind_origins(py::module_& module);
void bind_pairs(py::module_& module);
void bind_sequence(py::module_& module);
void bind_sharded(py::module_& module);
void bind_patches(py::module_& module);
void bind_vocab(py::module_& module);
void bind_windows(py::module_& module);

}  // namespace anyshard::bindings
