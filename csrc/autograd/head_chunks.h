// The loops of autograd/head.h, below autograd.
#pragma once

#include "autograd/head.h"

namespace anyshard {

// Which of input, weight and bias get a gradient. The others' are undefined.
using Needs = std::array<bool, 3>;

// The forward pass. Given `seeds`, the gradients of its differentiable results, it also returns the
// gradients of the input, weight and bias.
std::pair<LogProbs, Tensors> chunked_log_probs(const Link& link, const Head& head,
                                               const Tensors& seeds, Needs needs);

// The backward pass, which computes the logits again and communicates nothing.
Tensors chunked_gradients(const Head& head, const Tensors& kept, const Tensors& seeds, Needs needs);

}  // namespace anyshard
