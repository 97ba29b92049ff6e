// The log-softmax of a sharded vocabulary at chosen classes: one collective, and none in backward.
#pragma once

#include "autograd/collectives.h"
#include "kernels/loss_rows.h"

namespace anyshard {

// The same on all ranks, and differentiable. What was not asked for is zero.
struct LogProbs {
  at::Tensor picked;    // (rows, picks): log p at each index, and 0 where it is negative
  at::Tensor lse;       // (rows,)
  at::Tensor entropy;   // (rows,)
  at::Tensor weighted;  // (rows,): the sum of weight * log p over all classes
  // The two terms of lse, with no history. They stay apart because near 1e4 their sum, rounded to
  // float32, would be off by 1e-3.
  at::Tensor max;
  at::Tensor log_sum;
  at::Tensor weight_sum;
};

// The arguments are those of row_stats. `meeting` carries the caller's name, settings and checksum.
LogProbs sharded_log_probs(const GroupPtr& group, const at::Tensor& logits, const at::Tensor& index,
                           const at::Tensor& weight, const RowOptions& options, Call meeting);

// The gradient of the logits, from those of picked, lse, entropy and weighted. It needs only the
// result's entropy, max, log_sum and weight_sum, and with grad mode off communicates nothing.
at::Tensor log_probs_gradient(const GroupPtr& group, const at::Tensor& logits,
                              const at::Tensor& index, const at::Tensor& weight,
                              const RowOptions& options, const LogProbs& result,
                              const std::vector<at::Tensor>& grads, bool in_place);

}  // namespace anyshard
