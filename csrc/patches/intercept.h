// Some of torch's native functions never consult __torch_function__, and would take a
// ShardedTensor's piece for the whole. This hands such calls to Python.
//
// Each function stays the same object, and only its call slot changes. A wrapper in its place would
// miss `from torch import tensor`, and break the tables of torch.compile, TorchScript and
// torch.device, which know these functions by identity.
#pragma once

#include "dispatch/python.h"

namespace anyshard::dispatch {

// Whether an argument is a ShardedTensor, or a list with one. A list counts only if it starts with
// a tensor, None or a list, so that a list of numbers costs nothing.
bool holds_sharded(PyObject* object, int depth = 0);

// Makes a call in vectorcall form through `tp_call`, as Python does where there is no such slot.
PyObject* call_with_tuple(PyObject* callable, PyObject* const* values, size_t flags,
                          PyObject* keys);

// `callable` is a native function, method or attribute, or a class. `handler` gets the arguments of
// each call that has a ShardedTensor among them, and gives its result, or NotImplemented to let it
// go on.
void intercept(py::object callable, py::object handler);

// Calls handler(class, args, kwargs or None, result) after each call that took or gave a
// ShardedTensor. Only one class method can be watched.
void watch_results(const py::object& class_method, py::object handler);

// As setattr, for a native class, which refuses that.
void replace_member(const py::type& kind, const char* name, const py::object& value);

// `whole_of(x)` gives the plain tensor whose number stands for x, or None to read x's piece.
void intercept_numbers(py::object whole_of);

}  // namespace anyshard::dispatch
