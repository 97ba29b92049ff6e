// The CPU's kernels for a step of decoding. They take float32, bfloat16 or float16, and sum in
// float32. A compiled graph that needs no gradient calls them in place of torch's.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

// `F.linear` for a matrix `x` of a few rows. It reads the weight once, at the speed of memory.
at::Tensor linear_of_few(const at::Tensor& x, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias);

// `F.scaled_dot_product_attention` for one query in each head, with `enable_gqa`. Keys and values
// that the mask hides are not read, so the unused part of a static cache costs next to nothing.
at::Tensor attention_of_one(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const std::optional<at::Tensor>& mask, double scale);

}  // namespace anyshard
