#include "kernels/row_totals.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include "kernels/copy.h"
#include "kernels/dispatch.h"
#include "kernels/output.h"

namespace anyshard {
namespace {

std::vector<at::Tensor> row_totals_aten(const at::Tensor& stats, const at::Tensor& index,
                                        bool weighted, const RowOptions& options) {
  const auto column = [&](int64_t which) { return stats.select(2, which); };
  const at::Tensor max = column(kMax).amax(0);
  at::Tensor gap = (column(kMax) - max) * options.scale;
  const at::Tensor share = gap.exp();
  const at::Tensor sum = (column(kSum) * share).sum(0);
  const at::Tensor log_sum = sum.log();
  const at::Tensor picked = stats.slice(2, kStats).sum(0) - max.unsqueeze(1);

  std::vector totals{(picked * options.scale - log_sum.unsqueeze(1)).masked_fill_(index < 0, 0),
                     max * options.scale + log_sum,
                     at::zeros_like(max),
                     at::zeros_like(max),
                     max,
                     log_sum,
                     column(kWeightSum).sum(0)};
  if (options.entropy || weighted) gap = gap.masked_fill(gap.isneginf(), 0);  // 0 * -inf is NaN
  if (options.entropy) {
    const at::Tensor moment = column(kMoment) + gap.clamp_min(-1e4) * column(kSum);
    totals[kEntropy] = log_sum - (share * moment).sum(0) / sum;
  }
  if (weighted) {
    const at::Tensor total = column(kWeighted) + gap * column(kWeightSum);
    totals[kWeightedLogs] = total.sum(0) - totals[kAllWeight] * log_sum;
  }
  return totals;
}

// With z = u * scale and p = softmax(z), each output's derivative by z is a multiple of p, of
// p log p or of the weight, or one at a picked class. row_gradient takes those four factors.
at::Tensor row_factors_aten(const at::Tensor& index, at::TensorList kept, at::TensorList grads,
                            bool weighted, const RowOptions& options) {
  const auto& [entropy, max, log_sum, all_weight] = std::tie(kept[0], kept[1], kept[2], kept[3]);
  const at::Tensor of_picks = grads[kPicked].masked_fill(index < 0, 0);
  at::Tensor of_p = grads[kLse] - of_picks.sum(1);
  if (options.entropy) of_p = of_p + grads[kEntropy] * (log_sum - entropy);
  if (weighted) of_p = of_p - grads[kWeightedLogs] * all_weight;
  const at::Tensor per_sum = (-log_sum).exp();
  const at::Tensor dense =
      at::stack({of_p * per_sum, -grads[kEntropy] * per_sum, grads[kWeightedLogs]}, 1);
  return at::cat({max.unsqueeze(1), at::cat({dense, of_picks}, 1) * options.scale}, 1);
}

}  // namespace

std::vector<at::Tensor> row_totals(const at::Tensor& stats, const at::Tensor& index, bool weighted,
                                   const RowOptions& options) {
  const DeviceKernels* device = device_kernels(stats);
  if (device == nullptr) return row_totals_aten(stats, index, weighted, options);
  std::vector<at::Tensor> totals;
  std::array<at::TensorBase, kTotals> out;
  for (int which = 0; which < kTotals; ++which) {
    const at::IntArrayRef shape = index.sizes().slice(0, which == kPicked ? 2 : 1);
    out[which] = totals.emplace_back(new_output(shape, stats.scalar_type(), stats.device()));
  }
  device->row_totals({index.contiguous(), weighted, options}, stats.contiguous(), out);
  return totals;
}

at::Tensor row_factors(const at::Tensor& index, at::TensorList kept, at::TensorList grads,
                       bool weighted, const RowOptions& options) {
  const DeviceKernels* device = device_kernels(index);
  if (device == nullptr || at::GradMode::is_enabled()) {
    return row_factors_aten(index, kept, grads, weighted, options);
  }
  const at::ScalarType dtype = kept[0].scalar_type();
  const auto dense = [dtype](at::TensorList four) {
    std::array<at::TensorBase, 4> result;
    for (size_t i = 0; i < 4; ++i) result[i] = materialized(four[i]).to(dtype).contiguous();
    return result;
  };
  at::Tensor factors = new_output({index.size(0), kFactors + index.size(1)}, dtype, index.device());
  device->row_factors({index.contiguous(), weighted, options}, dense(kept), dense(grads), factors);
  return factors;
}

}  // namespace anyshard
