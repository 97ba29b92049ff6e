// One rank's share of the KL divergence between two softmaxes over a sharded vocabulary.
//
// For a logit x, d is (x - m) * scale, with m the greatest of its row, and e is exp(d). D and E are
// the same for the target. A class whose E is 0 counts for nothing, even where d is -inf.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>

#include "kernels/divergence_columns.h"

namespace anyshard {

// `logits` and `target` are (rows, width), of one dtype. A row of the result, which is float32 for
// half precision, is m, sum(e), the target's m, sum(E) and sum(E * (D - d)).
at::Tensor divergence_stats(const at::Tensor& logits, const at::Tensor& target, double scale);

// A row of `factors` is both m, and a, b and c. The gradient of the logits is a * e - b * E, and
// that of the target E * (c + b * (D - d)). One that is not needed is undefined. With grad mode on
// they are differentiable.
std::array<at::Tensor, 2> divergence_gradients(const at::Tensor& logits, const at::Tensor& target,
                                               double scale, const at::Tensor& factors,
                                               std::array<bool, 2> needs);

}  // namespace anyshard
