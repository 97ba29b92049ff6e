// One rank's share of a log-softmax over a sharded vocabulary, and of its gradient.
//
// For a logit x, u is softcap * tanh(x / softcap), or x without a cap, and d is (u - m) * scale.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/row_options.h"

namespace anyshard {

// `logits` is (..., width), `index` is int64 (rows, picks), negative where ignored, and `weight` is
// undefined or (width,). `weight` and the stats are float32 for half-precision logits.
//
// A row of the result is, with m the row's greatest u (0 in d where that is -inf):
//   m, sum(exp(d)), sum(exp(d) * d), sum(weight * d), sum(weight), then u at each index, or 0
// where another rank owns it. A skipped row has m = 0 and a sum of 1.
at::Tensor row_stats(const at::Tensor& logits, const at::Tensor& index, const at::Tensor& weight,
                     const RowOptions& options);

// A row of `factors` is m, a, b, c and a g for each index. The result has the shape of `logits`:
//   (exp(d) * (a + b * d) + c * weight + g at each index) * du/dx
// With grad mode on it is differentiable. With `in_place` it may overwrite contiguous logits.
at::Tensor row_gradient(const at::Tensor& logits, const at::Tensor& index, const at::Tensor& weight,
                        const RowOptions& options, const at::Tensor& factors,
                        bool in_place = false);

}  // namespace anyshard
