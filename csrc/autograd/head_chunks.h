// The loops of autograd/head.h, below autograd.
#pragma once

#include "autograd/head.h"

namespace anyshard {

// Which of input, weight and bias get a gradient. The others' are undefined.
using Needs = std::array<bool, 3>;

// Also gives the gradients that `seeds`, those of the differentiable results, lead to.
std::pair<LogProbs, Tensors> chunked_log_probs(const Link& link, const Head& head,
                                               const Tensors& seeds, Needs needs);

// It communicates nothing.
Tensors chunked_gradients(const Head& head, const Tensors& kept, const Tensors& seeds, Needs needs);

}  // namespace anyshard
