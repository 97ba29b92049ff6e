#include "autograd/standardize.h"

#include <ATen/ATen.h>

#include "autograd/collectives.h"
#include "kernels/moments.h"

namespace anyshard {
namespace {

struct Standardizer {
  std::vector<Link> links;
  int64_t pooled;
  double eps;

  // For numbers that each rank has for each row, in the last dimension: their totals.
  [[nodiscard]] at::Tensor total(at::Tensor x) const {
    for (const Link& link : links) x = all_reduce(link, x, Op::Sum, Grad::Sum);
    if (pooled == 1) return x;
    const at::Tensor pools = x.unflatten(-1, {x.size(-1) / pooled, pooled});
    return pools.sum(-1, true).expand_as(pools).flatten(-2);
  }

  // The count, mean and variance of each row. In float64 one sum of squares serves for the ranks'
  // means, unless those have float64's digits themselves: then they are centred first.
  [[nodiscard]] Tensors moments(const at::Tensor& x) const {
    const int64_t count = x.size(0) * x.size(2);
    at::Tensor mean, variance;
    std::tie(mean, variance) = row_moments(x);
    const at::Tensor counts = at::full_like(mean, count);
    const auto squares = [&](const at::Tensor& off) { return (off.square() + variance) * counts; };
    const at::Tensor sums = total(at::stack({counts, mean * counts, squares(mean)}));
    const at::Tensor all = sums[0];
    const at::Tensor centre = sums[1] / all;
    const at::Tensor spread = x.scalar_type() == at::kDouble
                                  ? total(squares(mean - centre)) / all
                                  : (sums[2] / all - centre.square()).clamp_min(0);
    return {all.to(x.dtype()), centre.to(x.dtype()), spread.to(x.dtype())};
  }

  // For a second derivative.
  [[nodiscard]] at::Tensor in_plain_operations(const Tensors& inputs,
                                               const at::Tensor& count) const {
    const auto mean = [&](const at::Tensor& y) {
      return (total(y.sum(at::IntArrayRef{0, 2})) / count).unsqueeze(1);
    };
    const at::Tensor x = inputs[0].to(count.dtype());
    const at::Tensor centred = x - mean(x);
    at::Tensor y = centred * (mean(centred.square()) + eps).rsqrt();
    if (inputs[1].defined()) y = y * inputs[1].unsqueeze(1);
    return (inputs[2].defined() ? y + inputs[2].unsqueeze(1) : y).to(inputs[0].dtype());
  }

  [[nodiscard]] Tensors gradients(const at::Tensor& grad, const Tensors& inputs,
                                  const Tensors& moments) const {
    const auto& [count, mean, variance] = std::tie(moments[0], moments[1], moments[2]);
    const at::Tensor x = inputs[0].to(mean.dtype());
    const at::Tensor g = grad.to(mean.dtype());
    const at::Tensor scale = (variance + eps).rsqrt();
    const at::Tensor weight = inputs[1].defined() ? inputs[1] : at::ones_like(mean);
    at::Tensor of_weight = at::zeros_like(mean);
    at::Tensor of_bias = at::zeros_like(mean);
    if (x.numel() > 0) {
      std::tie(std::ignore, of_weight, of_bias) = at::native_batch_norm_backward(
          g, x, weight, {}, {}, mean, scale, true, eps, {false, true, true});
    }
    at::Tensor of_x;
    if (inputs[0].requires_grad()) {
      const at::Tensor pull = total(at::stack({of_weight, of_bias}) * weight) * (-scale / count);
      of_x = row_affine(x, {mean, pull[0] * scale, pull[1], g, weight * scale});
    }
    return {of_x, inputs[1].defined() ? of_weight : at::Tensor(),
            inputs[2].defined() ? of_bias : at::Tensor()};
  }

  Tensors operator()(const Tensors& grads, const Tensors& saved) const {
    const Tensors inputs(saved.begin(), saved.begin() + 3);
    const Tensors moments(saved.begin() + 3, saved.end());
    if (!at::GradMode::is_enabled()) return gradients(grads[0], inputs, moments);
    const auto forward = [&](const Tensors& each) { return in_plain_operations(each, moments[0]); };
    return gradients_through(forward, inputs, grads[0]);
  }
};

}  // namespace

Tensors standardize(const std::vector<Link>& links, const at::Tensor& x, const at::Tensor& weight,
                    const at::Tensor& bias, int64_t pooled, double eps) {
  const Standardizer standardizer{links, pooled, eps};
  const at::ScalarType wide = at::promote_types(x.scalar_type(), at::kFloat);
  const auto widen = [&](const at::Tensor& y) { return y.defined() ? y.to(wide) : y; };
  Tensors saved{x, widen(weight), widen(bias)};
  const Tensors inputs = saved;
  Tensors moments;
  at::Tensor result;
  {
    const at::NoGradGuard below_autograd;
    const at::Tensor values = widen(x);
    moments = standardizer.moments(values);
    RowAffine affine{moments[1], (moments[2] + eps).rsqrt(), inputs[2]};
    if (weight.defined()) affine.scale *= inputs[1];
    if (!bias.defined()) affine.shift = at::zeros_like(affine.scale);
    result = row_affine(values, affine).to(x.dtype());
  }
  if (std::ranges::any_of(inputs, wants_grad)) {
    saved.insert(saved.end(), moments.begin(), moments.end());
    record(inputs, result, {"anyshard::standardize_backward", standardizer, std::move(saved)});
  }
  return {result, moments[1], moments[2]};
}

}  // namespace anyshard
