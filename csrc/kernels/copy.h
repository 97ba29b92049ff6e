// Copies between pieces of tensors, on any device.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "kernels/region.h"

namespace anyshard {

Region region_of(const at::Tensor& tensor, Blocks blocks);
Region region_of(const at::Tensor& tensor);

// Some bytes of a contiguous tensor as a uint8 tensor, outside autograd.
at::Tensor byte_view(const at::Tensor& tensor, int64_t offset, int64_t bytes);

// The bytes of a contiguous region, as a uint8 tensor.
at::Tensor bytes_of(const Region& region);
// One view of several regions, if they are adjacent in one tensor. Otherwise undefined.
at::Tensor joined_view(std::span<const Region> regions);

// The two regions have the same size.
void copy(const Region& to, const Region& from);

// Between views of one shape and dtype, on a device other than the CPU.
void copy_on_device(const at::Tensor& to, const at::Tensor& from);

// `tensor` with its values in memory as they read: no lazy conjugation, negation or zero.
at::Tensor materialized(const at::Tensor& tensor);

}  // namespace anyshard
