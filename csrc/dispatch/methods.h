// The ways into the executor.
#pragma once

#include "dispatch/python.h"

namespace anyshard::dispatch {

// ShardedTensor.__torch_function__(func, types, args=(), kwargs=None).
py::object torch_function();

// dispatch(func, *args, **kwargs), for anyshard's own operations, which torch knows nothing of.
py::object dispatch_function();

}  // namespace anyshard::dispatch
