// The differentiable forms of kernels/masked_gather.h, and top_indices, as operators.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

namespace differentiable {

at::Tensor masked_gather(const at::Tensor& shard, int64_t dim, const at::Tensor& index,
                         const c10::SymInt& start);

// The row at the global `padding_index` is read but gets no gradient; -1 for none.
at::Tensor masked_embedding(const at::Tensor& index, const at::Tensor& weight,
                            const c10::SymInt& start, const c10::SymInt& padding_index);

}  // namespace differentiable

void define_lookup_operators();

}  // namespace anyshard
