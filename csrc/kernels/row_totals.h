// The loss's work between its two passes over the logits: a few numbers for each row. In ATen
// operations that is some thirty launches, so on a GPU each function is one kernel.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "kernels/row_options.h"

namespace anyshard {

// From all the ranks' stats, which are (ranks, rows, columns), to the tensors that Total lists.
std::vector<at::Tensor> row_totals(const at::Tensor& stats, const at::Tensor& index, bool weighted,
                                   const RowOptions& options);

// The factors that row_gradient takes. `kept` has the totals kEntropy, kRowMax, kLogSum and
// kAllWeight, and `grads` the gradients of the first four. With grad mode on it is differentiable.
at::Tensor row_factors(const at::Tensor& index, at::TensorList kept, at::TensorList grads,
                       bool weighted, const RowOptions& options);

}  // namespace anyshard
