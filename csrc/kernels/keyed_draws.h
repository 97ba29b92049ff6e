// Random draws whose key is a tensor. A generator's seed is on the host, where a CUDA graph would
// replay it unchanged and where ranks can share it only by waiting for each other.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

// Whether there is a kernel. The ATen form takes many times as long as torch's own draws.
bool can_draw_by_key(const at::Tensor& like);

// A bool tensor that is true with the given chance. `key` holds one int64. Equal keys give equal
// draws on every device, and each `stream` of a key is independent of the others.
at::Tensor keyed_bernoulli(const at::Tensor& key, uint64_t stream, at::IntArrayRef shape,
                           double chance);

}  // namespace anyshard
