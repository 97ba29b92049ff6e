// The differentiable forms of kernels/masked_gather.h.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard::differentiable {

at::Tensor masked_gather(const at::Tensor& shard, int64_t dim, const at::Tensor& index,
                         int64_t start);

// The row at the global `padding_index` is read but gets no gradient; -1 for none.
at::Tensor masked_embedding(const at::Tensor& index, const at::Tensor& weight, int64_t start,
                            int64_t padding_index);

}  // namespace anyshard::differentiable
