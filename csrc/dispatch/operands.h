// Puts an operand where a step wants it.
#pragma once

#include "dispatch/steps.h"

namespace anyshard::dispatch {

// The operand's piece, moved, and with its gradient summed along the mesh dimensions that share it.
//
// A ShardedTensor remembers its reduction and its sum_grad until it is written to, so that several
// uses share one collective.
at::Tensor prepared(const Operand& operand, const Step::Route& route);

}  // namespace anyshard::dispatch
