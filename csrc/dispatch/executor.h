// Runs a torch function on ShardedTensors: finds its step, has the operands placed, makes the local
// call, and labels the results. No rule does any of that itself.
#pragma once

#include "dispatch/python.h"

namespace anyshard::dispatch {

// The first field of a Rule, in python/anyshard/_sharded/core/registry.py. The second is
// `function`.
enum class Way : uint8_t {
  kStep,     // `function` is a pure rule that gives a Step
  kAsPiece,  // the call runs on the piece, as `dtype` can
  kDirect    // `function(func, *args, **kwargs)` stands in for the call, whatever its operands
};

// A function, with its rule's Way cached until the table of rules next changes.
struct KnownFunction {
  PyObject* func;
  Way way = Way::kStep;
  int64_t times_forgotten = -1;
};

// The arguments are in Python's vectorcall form.
py::object execute(PyObject* func, PyObject* const* values, size_t positional, PyObject* names);

// As `execute`, for a caller that has skipped torch's own checks of the arguments. It returns null
// unless an equal call has passed those checks before, or the call only reads metadata.
py::object execute_if_known(KnownFunction& known, PyObject* const* values, size_t positional,
                            PyObject* names);

// `enter()` prepares the running tracer for ShardedTensors and gives its number, or throws.
void follow_traces(py::object enter);
// That number, or 0 if no tracer is active.
int64_t enter_trace();

}  // namespace anyshard::dispatch
