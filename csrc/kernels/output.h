// Memory for results.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

// An uninitialised contiguous tensor. On the CPU, faulting in a large one costs more than filling
// it, so it gets huge pages, and the last few that were freed are kept for the next call.
at::Tensor new_output(at::IntArrayRef shape, at::ScalarType dtype, at::Device device);

// Whether a tensor is contiguous and has no lazy conjugation or negation, so that its bytes can be
// used directly.
inline bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

// Where to write the bytes of `result`. That is `result` itself if it is plain, and otherwise a new
// output, which the caller then copies to it.
at::Tensor output_for(const at::Tensor& result);

}  // namespace anyshard
