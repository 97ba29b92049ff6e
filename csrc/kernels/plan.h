// Packs and unpacks a redistribution plan, on any device.
#pragma once

#include <ATen/core/Tensor.h>

#include "layout/plan.h"

namespace anyshard {

// What this rank sends the others, as one vector in the order of plan.sends. `piece` may have any
// strides.
at::Tensor pack(const Plan& plan, const at::Tensor& piece);

// Memory for the new piece, with a first dimension of plan.terms. It is a step of its own so that a
// rank can run out of memory before the exchange, while it can still tell the others.
at::Tensor room_for(const Plan& plan, const at::Tensor& piece);

// Fills `room` from the old piece and from what the others sent, with zeros wherever the plan
// brings nothing. Gives the new piece, which is the reduction of those terms.
at::Tensor unpack(const Plan& plan, const at::Tensor& piece, const at::Tensor& arrived,
                  const at::Tensor& room);

// The held indices below `length`, ascending, on the CPU.
at::Tensor held_indices(int64_t length, const Shares& shares);

}  // namespace anyshard
