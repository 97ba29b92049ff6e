// Attention on one tile, with the log-sum-exp by which tiles are merged: torch's fused kernel where
// it has one that serves, and otherwise a form in ATen operations.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

// Each tensor is (batch, heads, rows or columns, width). Keys and values may have fewer heads.
struct AttentionTile {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  double scale = 1;
  bool causal = false;
  at::Tensor bias = {};  // added to the scores, in the query's dtype or wider; it may broadcast
  at::Tensor kept = {};  // what dropout multiplies the weights by
  bool is_fused = false;
};

// Whether tiles of these can go to a fused kernel, given that they have no dropout, and no bias
// that needs a gradient.
bool has_fused_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value);

// The attended values and each row's log-sum-exp: zeros and -inf for a row that sees no key.
std::pair<at::Tensor, at::Tensor> attend(const AttentionTile& tile);

// This tile's terms of the gradients of the query, key, value and, unless it is fused, the scores.
// `result` and `log_sum` are those of the rows over all tiles, and `log_sum` is finite.
std::array<at::Tensor, 4> attention_gradients(const AttentionTile& tile, const at::Tensor& grad,
                                              const at::Tensor& result, const at::Tensor& log_sum);

// Differentiable, and in float32 or wider: the tile's scores, and `weights` times its values.
at::Tensor attention_scores(const AttentionTile& tile);
at::Tensor weighted_values(const AttentionTile& tile, const at::Tensor& weights);

}  // namespace anyshard
