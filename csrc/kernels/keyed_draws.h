// Random draws that depend only on a key and on each element's global index, and so not on a
// layout. The key is a tensor. A generator's seed is on the host, where a CUDA graph would replay
// it unchanged and where ranks can share it only by waiting for each other.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

// The draw for each global index `rows[...] + columns[j]`, in the shape of `rows` with one more
// dimension. `key` holds one int64, and equal keys give equal draws on every device. By `dtype`
// they are true with the given `chance`, uniform between 0 and 1 with neither end, or 63 random
// bits.
at::Tensor keyed_draws(const at::Tensor& key, const at::Tensor& rows, const at::Tensor& columns,
                       at::ScalarType dtype, double chance);

}  // namespace anyshard
