// Packs and unpacks a redistribution plan, on any device.
#pragma once

#include <ATen/core/Tensor.h>

#include "layout/plan.h"

namespace anyshard {

// What this rank sends the others, as one vector in rank order. `piece` may have any strides.
at::Tensor pack(const Plan& plan, const at::Tensor& piece);

// The new piece, from the old one and from what the others sent, in rank order. It has a first
// dimension of plan.terms, and zeros wherever the plan brings nothing.
at::Tensor unpack(const Plan& plan, const at::Tensor& piece, const at::Tensor& arrived);

}  // namespace anyshard
