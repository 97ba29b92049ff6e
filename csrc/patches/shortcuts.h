// Ways into the executor that skip torch's parsing of the arguments.
#pragma once

#include "dispatch/python.h"

namespace anyshard::dispatch {

// If Tensor's method or property `name` is native, gives ShardedTensor one of its own. `func` is
// what torch would hand to __torch_function__ for it. A call that is known then goes straight to
// the executor, which spares it torch's parsing of the arguments. Any other goes the inherited way,
// and so does each while a TorchFunctionMode is active.
void add_shortcut(const std::string& name, py::object func);

// The same for one of torch's native functions, which stays the same object.
void add_function_shortcut(py::object func);

}  // namespace anyshard::dispatch
