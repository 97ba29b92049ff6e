#include "kernels/attention.h"

#include <ATen/ATen.h>
#include <ATen/SDPBackend.h>

#include "kernels/dispatch.h"

namespace anyshard {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

at::Tensor widened(const at::Tensor& x) {
  return x.to(at::promote_types(x.scalar_type(), at::kFloat));
}

// The rows of all query heads that share a key head, one after another.
at::Tensor by_key_head(const AttentionTile& tile, const at::Tensor& x) {
  const int64_t groups = tile.key.size(1);
  const int64_t heads = groups > 0 ? x.size(1) / groups : 0;
  return widened(x).reshape({x.size(0), groups, heads * x.size(2), x.size(3)});
}

// A matrix for each query head, times one for each key head.
at::Tensor times(const AttentionTile& tile, const at::Tensor& x, const at::Tensor& shared) {
  return by_key_head(tile, x)
      .matmul(widened(shared))
      .view({x.size(0), x.size(1), x.size(2), shared.size(3)});
}

// Only the CPU's fused kernel takes a bias.
bool runs_fused(const AttentionTile& tile) {
  return tile.is_fused && (tile.query.is_cpu() || !tile.bias.defined());
}

std::optional<at::Tensor> bias_of(const AttentionTile& tile) {
  return tile.bias.defined() ? std::optional(tile.bias) : std::nullopt;
}

}  // namespace

bool has_fused_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) {
  if (query.numel() == 0 || key.size(3) != value.size(3) ||
      !at::globalContext().userEnabledFlashSDP()) {
    return false;
  }
  if (!query.is_cuda()) return has_cpu_kernels(query);
  if (query.element_size() != 2 || query.size(3) % 8 != 0) return false;
  const at::Tensor row = query.narrow(2, 0, 1);
  const auto choice = static_cast<at::SDPBackend>(at::_fused_sdp_choice(row, row, row));
  return choice == at::SDPBackend::flash_attention || choice == at::SDPBackend::cudnn_attention;
}

at::Tensor attention_scores(const AttentionTile& tile) {
  at::Tensor scores = times(tile, widened(tile.query) * tile.scale, tile.key.mT());
  if (tile.bias.defined()) scores = scores + tile.bias;
  if (!tile.causal) return scores;
  const at::Tensor all = at::ones(scores.sizes().slice(2), scores.options().dtype(at::kBool));
  return scores.masked_fill(all.triu(1), kHidden);
}

at::Tensor weighted_values(const AttentionTile& tile, const at::Tensor& weights) {
  return times(tile, tile.kept.defined() ? weights * tile.kept : weights, tile.value);
}

std::pair<at::Tensor, at::Tensor> attend(const AttentionTile& tile) {
  const auto& [q, k, v] = std::tie(tile.query, tile.key, tile.value);
  if (!runs_fused(tile)) {
    const at::Tensor scores = attention_scores(tile);
    const at::Tensor log_sum = scores.logsumexp(3, true);
    const at::Tensor weights = scores.sub_(log_sum.masked_fill(log_sum == kHidden, 0)).exp_();
    return {weighted_values(tile, weights), log_sum.squeeze(3)};
  }
  if (q.is_cuda()) {
    const auto all =
        at::_scaled_dot_product_flash_attention(q, k, v, 0, tile.causal, false, tile.scale);
    return {std::get<0>(all), std::get<1>(all)};
  }
  auto [result, log_sum] = at::_scaled_dot_product_flash_attention_for_cpu(
      q, k, v, 0, tile.causal, bias_of(tile), tile.scale);
  // The kernel gives a log-sum-exp of 0 for a row that sees no key, but merging tiles needs -inf.
  if (tile.bias.defined()) log_sum.masked_fill_(tile.bias.amax(3) == kHidden, kHidden);
  return {result, log_sum};
}

std::array<at::Tensor, 4> attention_gradients(const AttentionTile& tile, const at::Tensor& grad,
                                              const at::Tensor& result, const at::Tensor& log_sum) {
  const auto& [q, k, v] = std::tie(tile.query, tile.key, tile.value);
  if (runs_fused(tile)) {
    const at::Tensor no_seed = at::empty({2}, q.options().dtype(at::kUInt64));
    const auto [of_query, of_key, of_value] =
        q.is_cuda()
            ? at::_scaled_dot_product_flash_attention_backward(
                  grad, q, k, v, result, log_sum.contiguous(), {}, {}, q.size(2), k.size(2), 0,
                  tile.causal, no_seed, no_seed, tile.scale)
            : at::_scaled_dot_product_flash_attention_for_cpu_backward(
                  grad, q, k, v, result, log_sum, 0, tile.causal, bias_of(tile), tile.scale);
    return {of_query, of_key, of_value, at::Tensor()};
  }
  const at::Tensor weights = attention_scores(tile).sub_(log_sum.unsqueeze(3)).exp_();
  const at::Tensor of_scores = times(tile, grad, v.mT());
  if (tile.kept.defined()) of_scores.mul_(tile.kept);
  of_scores.sub_((widened(grad) * result).sum(3, true)).mul_(weights);
  if (tile.kept.defined()) weights.mul_(tile.kept);
  return {times(tile, of_scores, k).mul_(tile.scale),
          by_key_head(tile, of_scores).mT().matmul(by_key_head(tile, q)).mul_(tile.scale),
          by_key_head(tile, weights).mT().matmul(by_key_head(tile, grad)), of_scores};
}

}  // namespace anyshard
