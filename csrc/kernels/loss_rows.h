// One rank's share of a log-softmax over a sharded vocabulary, and of its gradient.
//
// For a logit x, u is softcap * tanh(x / softcap), or x without a cap, and d is (u - m) * scale.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

struct RowOptions {
  int64_t start = 0;   // the global index of this shard's first class
  double softcap = 0;  // 0 for none
  double scale = 1;    // 1 / temperature
  bool entropy = false;
  bool skip_ignored = false;  // nothing is wanted of a row whose indices are all negative
};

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
// With grad mode on it is differentiable.
at::Tensor row_gradient(const at::Tensor& logits, const at::Tensor& index, const at::Tensor& weight,
                        const RowOptions& options, const at::Tensor& factors);

}  // namespace anyshard
