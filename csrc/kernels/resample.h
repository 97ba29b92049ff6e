// A sparse matrix applied along one dimension, as interpolation and adaptive averages are.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

// For each entry i of the matrix: result[to[i]] += weights[i] * x[from[i]]. The three vectors are
// on the device of `x`.
struct Taps {
  int64_t dim = 0;
  int64_t length = 0;  // of the result
  at::Tensor to;
  at::Tensor from;
  at::Tensor weights;  // float32 or float64, as `x` is
};

at::Tensor apply_taps(const Taps& taps, const at::Tensor& x);

}  // namespace anyshard
