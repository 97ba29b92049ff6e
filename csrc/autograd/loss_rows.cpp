#include "autograd/loss_rows.h"

#include <ATen/ATen.h>

#include "autograd/node.h"
#include "kernels/cpu/vector_kernels.h"

namespace anyshard {
namespace {

struct Normalizer {
  at::Tensor max;
  at::Tensor log_sum;
  at::Tensor weight_sum;
};

// Joins the ranks' stats, which are (ranks, rows, columns).
std::pair<LogProbs, Normalizer> join_stats(const at::Tensor& stats, const at::Tensor& index,
                                           bool weighted, const RowOptions& options) {
  const auto column = [&](int64_t which) { return stats.select(2, which); };
  const at::Tensor max = column(cpu::kMax).amax(0);
  at::Tensor gap = (column(cpu::kMax) - max) * options.scale;
  const at::Tensor share = gap.exp();
  const at::Tensor sum = (column(cpu::kSum) * share).sum(0);
  const at::Tensor log_sum = sum.log();
  const at::Tensor picked = stats.slice(2, cpu::kStats).sum(0) - max.unsqueeze(1);

  LogProbs result{(picked * options.scale - log_sum.unsqueeze(1)).masked_fill_(index < 0, 0),
                  max * options.scale + log_sum,
                  at::zeros_like(max),
                  at::zeros_like(max),
                  max,
                  log_sum};
  at::Tensor weight_sum;
  if (options.entropy || weighted) gap = gap.masked_fill(gap.isneginf(), 0);  // 0 * -inf is NaN
  if (options.entropy) {
    const at::Tensor moment = column(cpu::kMoment) + gap * column(cpu::kSum);
    result.entropy = log_sum - (share * moment).sum(0) / sum;
  }
  if (weighted) {
    weight_sum = column(cpu::kWeightSum).sum(0);
    const at::Tensor total = column(cpu::kWeighted) + gap * column(cpu::kWeightSum);
    result.weighted = total.sum(0) - weight_sum * log_sum;
  }
  return {result, {max, log_sum, weight_sum}};
}

struct LogProbsBackward {
  GroupPtr group;
  RowOptions options;
  Normalizer normalizer;

  // With z = u * scale and p = softmax(z), each output's derivative by z is a multiple of p, of
  // p log p or of the weight, or one at a picked class. row_gradient takes those four factors.
  Tensors operator()(const Tensors& grads, const Tensors& saved) const {
    const auto& [logits, index, weight, lse, entropy] =
        std::tie(saved[0], saved[1], saved[2], saved[3], saved[4]);
    const bool again = at::GradMode::is_enabled();
    const at::Tensor log_sum =
        again ? normalizer.log_sum + (lse - lse.detach()) : normalizer.log_sum;
    const at::Tensor of_picks = grads[0].masked_fill(index < 0, 0);
    at::Tensor of_p = grads[1] - of_picks.sum(1);
    if (options.entropy) of_p = of_p + grads[2] * (log_sum - entropy);
    if (weight.defined()) of_p = of_p - grads[3] * normalizer.weight_sum;
    const at::Tensor per_sum = (-log_sum).exp();
    at::Tensor factors =
        at::cat({at::stack({of_p * per_sum, -grads[2] * per_sum, grads[3]}, 1), of_picks}, 1);
    if (again) {  // all ranks hold the factors, and each applies them to its own classes
      factors =
          collective(group, {.collective = Collective::SumGrad, .x = factors, .trusted = true})
              .tensor;
    }
    factors = at::cat({normalizer.max.unsqueeze(1), factors * options.scale}, 1);
    return {row_gradient(logits, index, weight, options, factors)};
  }
};

}  // namespace

LogProbs sharded_log_probs(const GroupPtr& group, const at::Tensor& logits, const at::Tensor& index,
                           const at::Tensor& weight, const RowOptions& options, Call meeting) {
  meeting.collective = Collective::AllGather;
  meeting.sizes = Sizes(group->size(), 1);
  try {
    const at::NoGradGuard below_autograd;
    meeting.x = row_stats(logits, index, weight, options).unsqueeze(0);
  } catch (...) {
    meeting.problem = std::current_exception();
  }
  // The flag only travels in the header: the gathered stats' own history is dropped.
  if (wants_grad(logits) && !meeting.problem) meeting.x = meeting.x.detach().requires_grad_();
  const Result gathered = collective(group, std::move(meeting));
  auto [result, normalizer] =
      join_stats(gathered.tensor.detach(), index, weight.defined(), options);
  if (gathered.needs_grad && at::GradMode::is_enabled()) {
    record(logits, {result.picked, result.lse, result.entropy, result.weighted},
           {"anyshard::log_probs_backward",
            LogProbsBackward{group, options, std::move(normalizer)},
            {logits, index, weight, result.lse, result.entropy}});
  }
  return result;
}

}  // namespace anyshard
