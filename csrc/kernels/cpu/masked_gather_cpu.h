// The lookups of kernels/masked_gather.h on checked arguments. Results are contiguous, and the
// forward kernels return whether they met a negative index.
#pragma once

#include <ATen/core/TensorBase.h>

namespace anyshard::cpu {

// `index` is contiguous and int64.
bool masked_gather(const at::TensorBase& result, const at::TensorBase& shard, int64_t dim,
                   const at::TensorBase& index, int64_t start);
void masked_scatter_add(const at::TensorBase& shard, int64_t dim, const at::TensorBase& index,
                        const at::TensorBase& values, int64_t start);

// `index` is a contiguous int64 vector, and `values` a matrix.
bool masked_embedding(const at::TensorBase& result, const at::TensorBase& index,
                      const at::TensorBase& weight, int64_t start, int64_t skip);
void masked_embedding_add(const at::TensorBase& weight, const at::TensorBase& index,
                          const at::TensorBase& values, int64_t start, int64_t skip);

}  // namespace anyshard::cpu
