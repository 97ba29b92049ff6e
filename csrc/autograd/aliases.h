// Operations that pass values on unchanged, and do something else to their gradients.
#pragma once

#include "autograd/link.h"

namespace anyshard {

// `input`, as a tensor that autograd does not know to be a view. Autograd refuses some writes to
// views, which would surprise a caller who expects a new tensor. Nothing else may go on using
// `input`, since the two share their memory.
at::Tensor without_base(const at::Tensor& input);

// Returns a copy of `value` whose gradient flows to `carrier`. The two must be equal but for
// rounding or a constant.
at::Tensor with_gradient_of(const at::Tensor& value, const at::Tensor& carrier);

// An eager call notes that `x` should be equal on all ranks, and a later collective checks it. A
// traced graph cannot keep such notes, so this records an operator that compares `x` between the
// ranks along the mesh dimensions `dims` at once.
void record_comparison(const at::Tensor& x, const MeshGroups& mesh, MeshDims dims,
                       const std::string& operation);
// Returns a copy of `x` whose gradient is compared between the ranks in the same way.
at::Tensor with_compared_gradient(at::Tensor x, const MeshGroups& mesh, MeshDims dims,
                                  const std::string& operation);

void define_alias_operators();

}  // namespace anyshard
