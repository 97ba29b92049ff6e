// The ways into the executor.
#pragma once

#include "dispatch/python.h"

namespace anyshard::dispatch {

// ShardedTensor.__torch_function__(func, types, args=(), kwargs=None).
py::object torch_function();

// dispatch(func, *args, **kwargs), for anyshard's own operations, which torch knows nothing of.
py::object dispatch_function();

// If Tensor's method or property `name` is native, gives ShardedTensor one of its own. `func` is
// what torch would hand to __torch_function__ for it. A call that is known then goes straight to
// the executor, which spares it torch's parsing of the arguments. Any other goes the inherited way,
// and so does each while a TorchFunctionMode is active.
void add_shortcut(const std::string& name, py::object func);

// The same for one of torch's native functions, which stays the same object.
void add_function_shortcut(py::object func);

}  // namespace anyshard::dispatch
