// The CPU's kernels for a step of decoding. They take float32, bfloat16 or float16, and sum in
// float32. They stand in for torch's where no gradient is needed.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

// With more rows a product is bound by arithmetic, and torch's own is quicker.
constexpr int64_t kMostRows = 8;

// `F.linear(x, cat(weights))` in float32, for a matrix `x` of a few rows. It reads each weight
// once, at the speed of memory.
at::Tensor linear_of_few(const at::Tensor& x, const std::vector<at::Tensor>& weights);

// `F.linear` where autograd records nothing: that kernel if the operands suit it, and else torch's.
at::Tensor linear_without_grad(const at::Tensor& x, const at::Tensor& weight,
                               const at::Tensor& bias);

// Asks Linux to back these tensors with huge pages, where they are. They are then read faster.
void use_huge_pages(const std::vector<at::Tensor>& tensors);

// `F.scaled_dot_product_attention` for one query in each head, with `enable_gqa`. Keys and values
// that the mask hides are not read, so the unused part of a static cache costs next to nothing.
at::Tensor attention_of_one(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const std::optional<at::Tensor>& mask, double scale);

// The same over a paged cache, whose `keys` and `values` are (slots, key heads, width). `query` is
// (requests, heads, width). Request i attends to the slots that `slots` lists from starts[i] to
// starts[i + 1], and head h to the key head key_heads[h]. It reads them where they are.
at::Tensor attention_over_slots(const at::Tensor& query, const at::Tensor& keys,
                                const at::Tensor& values, const at::Tensor& slots,
                                const std::vector<int64_t>& starts,
                                const std::vector<int64_t>& key_heads, double scale);

}  // namespace anyshard
