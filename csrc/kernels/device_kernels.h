// The native kernels of a device other than the CPU. Each runs on the current stream of its
// tensors' device, and none makes the host wait.
#pragma once

#include <ATen/core/TensorBase.h>

#include "kernels/row_options.h"

namespace anyshard {

// `values` has the shape of `index`, which is int64. An embedding is a lookup along dim 0 whose
// index is broadcast over the columns.
struct Lookup {
  const at::TensorBase& shard;
  const at::TensorBase& index;
  const at::TensorBase& values;
  int64_t dim = 0;
  int64_t start = 0;
  int64_t skip = -1;
};

// The last stride of `logits` is 1, and the others are contiguous. loss_rows.h has the arithmetic.
struct Rows {
  const at::TensorBase& logits;
  const at::TensorBase& index;
  const at::TensorBase& weight;
  RowOptions options;
};

struct DeviceKernels {
  void (*masked_gather)(const Lookup& lookup);
  void (*masked_scatter_add)(const Lookup& lookup, bool deterministic);
  // Between tensors of one shape and dtype.
  void (*copy)(const at::TensorBase& to, const at::TensorBase& from);
  void (*row_stats)(const Rows& rows, const at::TensorBase& stats);
  // `scratch` has the shape of the index and the dtype of the factors. `gradient` may be the
  // logits.
  void (*row_gradient)(const Rows& rows, const at::TensorBase& factors,
                       const at::TensorBase& scratch, const at::TensorBase& gradient);
};

namespace cuda {
void masked_gather(const Lookup& lookup);
void masked_scatter_add(const Lookup& lookup, bool deterministic);
void copy(const at::TensorBase& to, const at::TensorBase& from);
void row_stats(const Rows& rows, const at::TensorBase& stats);
void row_gradient(const Rows& rows, const at::TensorBase& factors, const at::TensorBase& scratch,
                  const at::TensorBase& gradient);

inline constexpr DeviceKernels kKernels{masked_gather, masked_scatter_add, copy, row_stats,
                                        row_gradient};
}  // namespace cuda

}  // namespace anyshard
