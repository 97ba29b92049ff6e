// A step's local call is a Python function, which parses its arguments anew each time. For the few
// that make up most of a model, in their usual forms, this calls the same ATen operator directly.
#pragma once

#include "dispatch/steps.h"

namespace anyshard::dispatch {

// Null for any other call.
Step::AtenCall aten_call_for(const Invocation& call, const Step& step);

// Under no_grad each operator still passes through autograd's kernels, and `linear` is five of
// them. Where nothing can tell, this skips those, as inference mode would.
at::Tensor run_aten_call(const Step& step, std::span<const at::Tensor* const> pieces);

}  // namespace anyshard::dispatch
