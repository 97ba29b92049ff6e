// A vector norm over ranks is the norm of the ranks' own norms, which has the right gradient at 0.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

// The norm of `x` over `dims`, which are kept, and a sum of squares whose value is 0.
//
// The 2-norm of a piece of zeros has no second derivative, though that of the whole vector may. Its
// norm is then given as a constant, and the squares carry the derivative.
std::tuple<at::Tensor, at::Tensor> partial_norm(const at::Tensor& x, double ord,
                                                at::IntArrayRef dims);

}  // namespace anyshard
