#include "kernels/vector_norm.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/real.h>
#include <ATen/ops/zeros_like.h>

#include <limits>

namespace anyshard {
namespace {

// A rank with nothing has an infinite norm of negative order. That adds nothing to the whole norm,
// but would make torch's second derivative NaN.
at::Tensor norm_without_infinities(const at::Tensor& x, double ord, at::IntArrayRef dims) {
  const at::Tensor is_infinite = x.detach().isinf();
  const at::Tensor terms = x.masked_fill(is_infinite, 1).abs().pow(ord).masked_fill(is_infinite, 0);
  return terms.sum(dims, true).pow(1 / ord);
}

}  // namespace

std::tuple<at::Tensor, at::Tensor> partial_norm(const at::Tensor& x, double ord,
                                                at::IntArrayRef dims) {
  if (ord < 0 && x.numel() == 0) {  // torch refuses a negative order for an empty tensor
    const at::Tensor nothing = x.abs().sum(dims, true);
    return {nothing + std::numeric_limits<double>::infinity(), nothing};
  }
  const at::Tensor norm = at::linalg_vector_norm(x, ord, dims, true);
  if (!norm.requires_grad()) return {norm, at::zeros_like(norm)};
  const at::Tensor is_zero = norm.detach() == 0;
  const at::Tensor nonzero = x.masked_fill(is_zero, 1);
  const at::Tensor safe = ord < 0 ? norm_without_infinities(nonzero, ord, dims)
                                  : at::linalg_vector_norm(nonzero, ord, dims, true);
  const at::Tensor zeros = x.masked_fill(ord == 2 ? ~is_zero : at::ones_like(is_zero), 0);
  return {safe.masked_fill(is_zero, 0), at::real(zeros * zeros.conj()).sum(dims, true)};
}

}  // namespace anyshard
