// Lookups in a shard that holds [start, start + length) of a dimension, and their adjoints. An
// index that another rank owns gives zero. Indices are int64 or int32, and a negative one throws.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

at::Tensor masked_gather(const at::Tensor& shard, int64_t dim, const at::Tensor& index,
                         int64_t start);

// A shard of `shape`: zeros, with each of `values` added where masked_gather would have read it.
at::Tensor masked_scatter_add(const at::Tensor& values, int64_t dim, const at::Tensor& index,
                              int64_t start, at::IntArrayRef shape);

// The global index `skip` is treated as another rank's; -1 skips none.
at::Tensor masked_embedding(const at::Tensor& index, const at::Tensor& weight, int64_t start,
                            int64_t skip);

// A table of `rows` rows: zeros, with each row of `values` added where masked_embedding read it.
at::Tensor masked_embedding_add(const at::Tensor& index, const at::Tensor& values, int64_t start,
                                int64_t skip, int64_t rows);

}  // namespace anyshard
