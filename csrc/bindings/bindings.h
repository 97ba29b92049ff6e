#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

namespace anyshard::bindings {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// A dense tensor that holds its own data. Anything else is a TypeError that names `argument`.
at::Tensor plain_tensor(py::handle object, const char* argument);

// An int, or whatever stands for one as an index does.
int64_t integer(py::handle object, const char* argument);
std::vector<int64_t> integers(py::handle object, const char* argument);

// The exception being handled, in a form that can be thrown again and again. Needs the GIL.
std::exception_ptr lasting_exception();

// Throws Python's current error. Unlike pybind11's exception it can be restored more than once, as
// a handle's wait() needs, and torch's own bindings understand it.
[[noreturn]] void throw_python_error();

// Whether a ShardedTensor stands for the whole. Within a rule it is its local piece.
bool rules_are_on();

// Of a tensor's values, on any device. A dimension that is broadcast counts once.
uint64_t checksum_of(at::Tensor tensor, uint64_t seed);

// What a collective's header is to say of the ShardedTensor operation that makes it, or 0.
uint32_t current_origin();
// Has plain parameters read again, since after a mismatch the user may have mended them.
void forget_parameter_checksums();

void bind_errors(py::module_& module);
void bind_group(py::module_& module);
void bind_collectives(py::module_& module);
void bind_kernels(py::module_& module);
void bind_layout(py::module_& module);
void bind_origins(py::module_& module);
void bind_intercept(py::module_& module);

}  // namespace anyshard::bindings
