// The passes of a normalisation over a tensor of (batch, rows, elements), in float32 or float64.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

// Each row's mean and biased variance, in float64. They are 0 where there is no element.
std::pair<at::Tensor, at::Tensor> row_moments(const at::Tensor& x);

// (x - mean) * scale + shift, and with `other` also + other * other_scale. The vectors are by row.
struct RowAffine {
  at::Tensor mean;
  at::Tensor scale;
  at::Tensor shift;
  at::Tensor other = {};
  at::Tensor other_scale = {};
};
at::Tensor row_affine(const at::Tensor& x, const RowAffine& affine);

}  // namespace anyshard
