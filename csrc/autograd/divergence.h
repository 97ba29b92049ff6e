// KL(target || input) over a sharded vocabulary: one collective, and none in backward.
#pragma once

#include "autograd/link.h"

namespace anyshard {

// `logits` and `target` are this rank's (rows, width), and both are multiplied by `scale`. The
// result has one number for each row, the same on all ranks.
at::Tensor kl_divergence(const Link& link, const at::Tensor& logits, const at::Tensor& target,
                         double scale);

void define_divergence_operators();

}  // namespace anyshard
