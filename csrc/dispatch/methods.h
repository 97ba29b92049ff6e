// The ways into the executor.
#pragma once

#include "dispatch/python.h"

namespace anyshard::dispatch {

// ShardedTensor.__torch_function__(func, types, args=(), kwargs=None).
py::object torch_function();

// dispatch(func, *args, **kwargs), for anyshard's own operations, which torch knows nothing of.
py::object dispatch_function();

// Stands in ShardedTensor's class for `inherited`, a native method or property of Tensor that torch
// would hand to __torch_function__ as `func`. A call that is known goes straight to the executor,
// which spares it torch's parsing of the arguments. Any other goes to `inherited`, and so does each
// while a TorchFunctionMode is active. Read from the class, it gives `inherited`.
py::object shortcut(py::object inherited, py::object func);

}  // namespace anyshard::dispatch
