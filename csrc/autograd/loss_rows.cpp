#include "autograd/loss_rows.h"

#include <ATen/ATen.h>

#include "autograd/node.h"

namespace anyshard {
namespace {

// Joins the ranks' stats, which are (ranks, rows, columns).
LogProbs join_stats(const at::Tensor& stats, const at::Tensor& index, bool weighted,
                    const RowOptions& options) {
  const auto column = [&](int64_t which) { return stats.select(2, which); };
  const at::Tensor max = column(kMax).amax(0);
  at::Tensor gap = (column(kMax) - max) * options.scale;
  const at::Tensor share = gap.exp();
  const at::Tensor sum = (column(kSum) * share).sum(0);
  const at::Tensor log_sum = sum.log();
  const at::Tensor picked = stats.slice(2, kStats).sum(0) - max.unsqueeze(1);

  LogProbs result{(picked * options.scale - log_sum.unsqueeze(1)).masked_fill_(index < 0, 0),
                  max * options.scale + log_sum,
                  at::zeros_like(max),
                  at::zeros_like(max),
                  max,
                  log_sum,
                  column(kWeightSum).sum(0)};
  if (options.entropy || weighted) gap = gap.masked_fill(gap.isneginf(), 0);  // 0 * -inf is NaN
  if (options.entropy) {
    const at::Tensor moment = column(kMoment) + gap.clamp_min(-1e4) * column(kSum);
    result.entropy = log_sum - (share * moment).sum(0) / sum;
  }
  if (weighted) {
    const at::Tensor total = column(kWeighted) + gap * column(kWeightSum);
    result.weighted = total.sum(0) - result.weight_sum * log_sum;
  }
  return result;
}

}  // namespace

// With z = u * scale and p = softmax(z), each output's derivative by z is a multiple of p, of
// p log p or of the weight, or one at a picked class. row_gradient takes those four factors.
at::Tensor log_probs_gradient(const GroupPtr& group, const at::Tensor& logits,
                              const at::Tensor& index, const at::Tensor& weight,
                              const RowOptions& options, const LogProbs& result,
                              const Tensors& grads, bool in_place) {
  const bool again = at::GradMode::is_enabled();
  const at::Tensor log_sum =
      again ? result.log_sum + (result.lse - result.lse.detach()) : result.log_sum;
  const at::Tensor of_picks = grads[0].masked_fill(index < 0, 0);
  at::Tensor of_p = grads[1] - of_picks.sum(1);
  if (options.entropy) of_p = of_p + grads[2] * (log_sum - result.entropy);
  if (weight.defined()) of_p = of_p - grads[3] * result.weight_sum;
  const at::Tensor per_sum = (-log_sum).exp();
  at::Tensor factors =
      at::cat({at::stack({of_p * per_sum, -grads[2] * per_sum, grads[3]}, 1), of_picks}, 1);
  if (again) {  // all ranks hold the factors, and each applies them to its own classes
    factors = collective(group, {.collective = Collective::SumGrad, .x = factors, .trusted = true})
                  .tensor;
  }
  factors = at::cat({result.max.unsqueeze(1), factors * options.scale}, 1);
  return row_gradient(logits, index, weight, options, factors, in_place);
}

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
  LogProbs result = join_stats(gathered.tensor.detach(), index, weight.defined(), options);
  if (gathered.needs_grad && at::GradMode::is_enabled()) {
    const auto backward = [group, options](const Tensors& grads, const Tensors& saved) {
      const LogProbs then{{}, saved[3], saved[4], {}, saved[5], saved[6], saved[7]};
      return Tensors{
          log_probs_gradient(group, saved[0], saved[1], saved[2], options, then, grads, false)};
    };
    record(logits, {result.picked, result.lse, result.entropy, result.weighted},
           {"anyshard::log_probs_backward",
            backward,
            {logits, index, weight, result.lse, result.entropy, result.max, result.log_sum,
             result.weight_sum}});
  }
  return result;
}

}  // namespace anyshard
