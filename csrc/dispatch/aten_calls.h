// A step's local call is a Python function, which parses its arguments anew each time. For the few
// that make up most of a model, in their usual forms, this calls the same ATen operator directly.
#pragma once

#include "dispatch/steps.h"

namespace anyshard::dispatch {

// Null for any other call.
Step::AtenCall aten_call_for(const Invocation& call, const Step& step);

}  // namespace anyshard::dispatch
