#include "autograd/divergence.h"

#include <ATen/ATen.h>

#include "autograd/collectives.h"
#include "autograd/loss_rows.h"
#include "kernels/divergence.h"
#include "layout/errors.h"

namespace anyshard {
namespace {

// The results for each row. The first three are differentiable, since a second derivative needs the
// gradients of the two log-sum-exps.
enum RowResult : uint8_t { kDivergence, kOwnLogSum, kTargetLogSum, kOwnRowMax, kTargetRowMax };
constexpr int kDifferentiable = 3;

// Combines the ranks' statistics, of shape (ranks, rows, columns), into each row's results.
Tensors joined_divergences(const at::Tensor& stats, double scale) {
  const auto column = [&](int64_t which) { return stats.select(2, which); };
  const at::Tensor max = column(divergence::kMax).amax(0);
  const at::Tensor target_max = column(divergence::kTargetMax).amax(0);
  const at::Tensor lag = (column(divergence::kMax) - max) * scale;
  const at::Tensor target_lag = (column(divergence::kTargetMax) - target_max) * scale;
  const at::Tensor share = target_lag.exp();
  const at::Tensor log_sum = (column(divergence::kSum) * lag.exp()).sum(0).log();
  const at::Tensor target_sum = (column(divergence::kTargetSum) * share).sum(0);
  const at::Tensor gap =
      column(divergence::kGap) + (target_lag - lag) * column(divergence::kTargetSum);
  const at::Tensor mean_gap = (share * gap.masked_fill(share == 0, 0)).sum(0) / target_sum;
  const at::Tensor target_log_sum = target_sum.log();
  return {mean_gap + (log_sum - target_log_sum), log_sum, target_log_sum, max, target_max};
}

Tensors exchange_divergences(const Link& link, const at::Tensor& logits, const at::Tensor& target,
                             double scale, bool& needs_grad) {
  const auto stats = [&] { return divergence_stats(logits, target, scale); };
  return joined_divergences(gather_stats(link.group, link.call(), stats, needs_grad), scale);
}

// The last three columns of the factors in kernels/divergence.h.
at::Tensor divergence_factors(const Tensors& rows, const Tensors& grads, double scale) {
  const at::Tensor& g = grads[kDivergence];
  const at::Tensor per_target_sum = (-rows[kTargetLogSum]).exp();
  const at::Tensor offset = rows[kOwnLogSum] - rows[kTargetLogSum] - rows[kDivergence];
  return at::stack({(g + grads[kOwnLogSum]) * (-rows[kOwnLogSum]).exp(), g * per_target_sum,
                    (g * offset + grads[kTargetLogSum]) * per_target_sum},
                   1) *
         scale;
}

std::array<at::Tensor, 2> gradients_from(const at::Tensor& factors, const Tensors& rows,
                                         const at::Tensor& logits, const at::Tensor& target,
                                         double scale, std::array<bool, 2> needs) {
  const at::Tensor shifts = at::stack({rows[kOwnRowMax], rows[kTargetRowMax]}, 1);
  return divergence_gradients(logits, target, scale, at::cat({shifts, factors}, 1), needs);
}

const Operator& divergence_gradients_operator() {
  static const Operator instance(
      "kl_divergence_gradients(Tensor logits, Tensor target, float scale, Tensor[] rows, "
      "Tensor[] grads, bool of_logits, bool of_target) -> (Tensor, Tensor)",
      [](const Values& v) {
        const at::Tensor& logits = v[0].toTensor();
        const double scale = v[2].toDouble();
        const Tensors rows = v[3].toTensorVector();
        const auto both =
            gradients_from(divergence_factors(rows, v[4].toTensorVector(), scale), rows, logits,
                           v[1].toTensor(), scale, {v[5].toBool(), v[6].toBool()});
        return with_empties({both[0], both[1]}, logits);
      });
  return instance;
}

Tensors differentiable_divergences(const Link& link, const at::Tensor& logits,
                                   const at::Tensor& target, double scale);

const Operator& divergence_operator() {
  static const Operator instance(
      text("kl_divergence(Tensor logits, Tensor target, float scale, ", Link::kSchema,
           ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)"),
      [](const Values& v) {
        bool needs_grad = false;
        const Tensors rows = exchange_divergences(Link::of_operator(v), v[0].toTensor(),
                                                  v[1].toTensor(), v[2].toDouble(), needs_grad);
        return Values(rows.begin(), rows.end());
      },
      [](const Values& v) {
        const Tensors rows = differentiable_divergences(Link::of_operator(v), v[0].toTensor(),
                                                        v[1].toTensor(), v[2].toDouble());
        return Values(rows.begin(), rows.end());
      });
  return instance;
}

Tensors differentiable_divergences(const Link& link, const at::Tensor& logits,
                                   const at::Tensor& target, double scale) {
  const std::array needs{wants_grad(logits), wants_grad(target)};
  bool needs_grad = needs[0] || needs[1];
  Tensors rows =
      link.uses_operators()
          ? tensors_of(divergence_operator().below_autograd(link.after({logits, target, scale})))
          : exchange_divergences(link, logits, target, scale, needs_grad);
  if (!needs_grad) return rows;
  const auto backward = [group = link.group, scale, needs](const Tensors& grads,
                                                           const Tensors& saved) {
    const Tensors kept(saved.begin() + 2, saved.end());
    if (at::GradMode::is_enabled()) {
      // Every rank has the same factors and applies them to its own classes, so the factors'
      // gradient is summed over the ranks.
      const Call shared{.collective = Collective::SumGrad,
                        .x = divergence_factors(kept, grads, scale),
                        .trusted = true};
      const auto both =
          gradients_from(collective(group, shared).tensor, kept, saved[0], saved[1], scale, needs);
      return Tensors(both.begin(), both.end());
    }
    return without_empties(divergence_gradients_operator()(
                               {saved[0], saved[1], scale, kept, grads, needs[0], needs[1]}),
                           needs);
  };
  Tensors saved{logits, target};
  saved.insert(saved.end(), rows.begin(), rows.end());
  record({logits, target}, at::TensorList(rows).slice(0, kDifferentiable),
         {"anyshard::kl_divergence_backward", backward, std::move(saved)});
  return rows;
}

}  // namespace

at::Tensor kl_divergence(const Link& link, const at::Tensor& logits, const at::Tensor& target,
                         double scale) {
  return differentiable_divergences(link, logits, target, scale)[kDivergence];
}

void define_divergence_operators() {
  divergence_gradients_operator();
  divergence_operator();
}

}  // namespace anyshard
