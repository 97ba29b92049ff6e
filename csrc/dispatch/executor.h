// Runs a torch function on ShardedTensors: finds its step, has the operands placed, makes the local
// call, and labels the results. No rule does any of that itself.
#pragma once

#include "dispatch/python.h"

namespace anyshard::dispatch {

// As in python/anyshard/_sharded/registry.py, where a Rule starts with its way and its function.
enum class Way : uint8_t { kStep, kAsPiece, kDirect };

// A function, and the way of its rule as that was when the steps were last forgotten.
struct KnownFunction {
  PyObject* func;
  Way way = Way::kStep;
  int64_t times_forgotten = -1;
};

// The arguments are in Python's vectorcall form.
py::object execute(PyObject* func, PyObject* const* values, size_t positional, PyObject* names);

// The same for a caller that has skipped torch's own checks of the arguments. So it gives null
// unless an equal call has come through those before, or the call only asks about the piece.
py::object execute_if_known(KnownFunction& known, PyObject* const* values, size_t positional,
                            PyObject* names);

}  // namespace anyshard::dispatch
