// The core of batch, instance, group and layer norms, over elements that lie on several ranks.
#pragma once

#include "autograd/link.h"
#include "autograd/node.h"

namespace anyshard {

// `x` is (batch, rows, elements). Each `pooled` consecutive rows share a mean and a variance, over
// the other two dimensions and the ranks of all `links`. `weight` and `bias` have an entry for each
// row, or are undefined. Gives the result, and each row's mean and variance, which have no history.
Tensors standardize(const std::vector<Link>& links, const at::Tensor& x, const at::Tensor& weight,
                    const at::Tensor& bias, int64_t pooled, double eps);

void define_standardize_operators();

}  // namespace anyshard
