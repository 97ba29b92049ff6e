// Memory for results.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

// An uninitialised contiguous tensor. On the CPU, faulting in a large one costs more than filling
// it, so it gets huge pages, and the last few that were freed are kept for the next call.
at::Tensor new_output(at::IntArrayRef shape, at::ScalarType dtype, at::Device device);

}  // namespace anyshard
