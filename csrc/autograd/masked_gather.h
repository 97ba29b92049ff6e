// The kernels that need no other rank, as operators. The lookups are differentiable.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

namespace by_operator {

at::Tensor masked_gather(const at::Tensor& shard, int64_t dim, const at::Tensor& index,
                         const c10::SymInt& start);

// The row at the global `padding_index` is read but gets no gradient; -1 for none.
at::Tensor masked_embedding(const at::Tensor& index, const at::Tensor& weight,
                            const c10::SymInt& start, const c10::SymInt& padding_index);

at::Tensor top_indices(const at::Tensor& logits, const c10::SymInt& k);

at::Tensor keyed_draws(const at::Tensor& key, const at::Tensor& rows, const at::Tensor& columns,
                       at::ScalarType dtype, double chance);

}  // namespace by_operator

void define_lookup_operators();

}  // namespace anyshard
