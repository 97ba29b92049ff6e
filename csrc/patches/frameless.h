// An object that passes for a Python function, and hands its arguments to a native one without a
// Python frame. python/anyshard/_torch/patches/frameless.py has the rest.
#pragma once

#include "dispatch/python.h"

namespace anyshard::dispatch {

py::object frameless_class();

// `object` is of a subclass of that. For each of `function`'s parameters, `parameters` has its
// name, its position among those of `native`, and its default if it has one.
void connect_frameless(py::object object, py::object function, py::object native,
                       const std::vector<py::tuple>& parameters, size_t positional);

}  // namespace anyshard::dispatch
