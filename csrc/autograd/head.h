// A linear head and its log-softmax, a chunk of rows at a time, so that the logits never exist
// whole. Each chunk takes one collective.
//
// The gradient of `input` is this rank's term alone: the caller sums it over the ranks.
#pragma once

#include "autograd/loss_rows.h"

namespace anyshard {

struct Head {
  at::Tensor input;   // (rows, hidden)
  at::Tensor weight;  // (classes, hidden)
  at::Tensor bias;    // undefined, or (classes,)
  RowQuery rows;
};

// Backward computes the logits again.
LogProbs head_log_probs(const Link& link, const Head& head);

// The sum of picked * factors[0] + weighted * factors[1], over the rows whose one index is not
// negative. The results' gradients are then known but for a common factor, so the head's are
// computed while each chunk's logits are at hand, which saves a quarter of the work.
at::Tensor head_total(const Link& link, const Head& head, const Tensors& factors);

void define_head_operators();

}  // namespace anyshard
