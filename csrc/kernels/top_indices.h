#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

// The positions of the `k` greatest values along the last dimension, in ascending order. NaN is the
// greatest, and among equal values the earlier wins, which torch.topk does not promise.
at::Tensor top_indices(const at::Tensor& logits, int64_t k);

}  // namespace anyshard
