#include "autograd/standardize.h"

#include <ATen/ATen.h>

#include "autograd/collectives.h"
#include "kernels/moments.h"
#include "layout/errors.h"

namespace anyshard {
namespace {

constexpr const char* kCaller = "a normalisation";

const Operator& standardize_operator();
const Operator& standardize_gradients_operator();

struct Standardizer {
  std::vector<Link> links;
  int64_t pooled;
  double eps;
  bool is_from_operator = false;

  static constexpr const char* kSchema = "int pooled, float eps, str[] groups";
  static Standardizer of_operator(const Values& arguments, bool is_from_operator) {
    const auto own = std::span(arguments).last(3);
    return {links_named(own[2], kCaller, ""), own[0].toInt(), own[1].toDouble(), is_from_operator};
  }
  [[nodiscard]] Values after(Values arguments) const {
    arguments.insert(arguments.end(), {pooled, eps, names_of(links)});
    return arguments;
  }
  [[nodiscard]] bool uses_operators() const { return is_from_operator || is_traced(); }

  // Sums per-row numbers, which are in the last dimension, over the pooled rows and over all ranks.
  [[nodiscard]] at::Tensor total(at::Tensor x) const {
    for (const Link& link : links) x = all_reduce(link, x, Op::Sum, Grad::Sum);
    if (pooled == 1) return x;
    const at::Tensor pools = x.unflatten(-1, {x.size(-1) / pooled, pooled});
    return pools.sum(-1, true).expand_as(pools).flatten(-2);
  }

  // The count, mean and variance of each row over all ranks. For float32 data one all-reduce of
  // sums in float64 is exact enough. For float64 data it would cancel, so the ranks' means are
  // centred first.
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
    return {all.to(x.dtype(), false, true), centre.to(x.dtype()), spread.to(x.dtype())};
  }

  // The normalised tensor, followed by the mean and the variance.
  [[nodiscard]] Tensors results(const Tensors& inputs) const {
    const at::NoGradGuard below_autograd;
    const at::Tensor values = inputs[0].to(at::promote_types(inputs[0].scalar_type(), at::kFloat));
    const Tensors found = moments(values);
    RowAffine affine{found[1], (found[2] + eps).rsqrt(), inputs[2]};
    if (inputs[1].defined()) affine.scale *= inputs[1];
    if (!inputs[2].defined()) affine.shift = at::zeros_like(affine.scale);
    return {row_affine(values, affine).to(inputs[0].dtype()), found[0], found[1], found[2]};
  }

  // As `results`, and records the autograd node.
  [[nodiscard]] Tensors differentiable(const Tensors& inputs) const {
    const Tensors all =
        uses_operators() ? tensors_of(standardize_operator().below_autograd(after(
                               {inputs[0], optional_value(inputs[1]), optional_value(inputs[2])})))
                         : results(inputs);
    if (std::ranges::any_of(inputs, wants_grad)) {
      Tensors saved = inputs;
      saved.insert(saved.end(), all.begin() + 1, all.end());
      record(inputs, all[0], {"anyshard::standardize_backward", *this, std::move(saved)});
    }
    return all;
  }

  // The same computation in differentiable operations, for a second derivative.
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
                                  const Tensors& moments, bool needs_x) const {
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
    if (needs_x) {
      const at::Tensor pull = total(at::stack({of_weight, of_bias}) * weight) * (-scale / count);
      of_x = row_affine(x, {mean, pull[0] * scale, pull[1], g, weight * scale});
    }
    return {of_x, inputs[1].defined() ? of_weight : at::Tensor(),
            inputs[2].defined() ? of_bias : at::Tensor()};
  }

  Tensors operator()(const Tensors& grads, const Tensors& saved) const {
    const Tensors inputs(saved.begin(), saved.begin() + 3);
    const Tensors moments(saved.begin() + 3, saved.end());
    if (at::GradMode::is_enabled()) {
      const auto forward = [&](const Tensors& each) {
        return in_plain_operations(each, moments[0]);
      };
      return gradients_through(forward, inputs, grads[0]);
    }
    const std::array needs{inputs[0].requires_grad(), inputs[1].defined(), inputs[2].defined()};
    if (!uses_operators()) return gradients(grads[0], inputs, moments, needs[0]);
    const Values arguments{
        inputs[0], optional_value(inputs[1]), optional_value(inputs[2]), grads[0], moments,
        needs[0]};
    return without_empties(standardize_gradients_operator()(after(arguments)), needs);
  }
};

Tensors norm_inputs(const Values& v) {
  return {v[0].toTensor(), optional_tensor(v[1]), optional_tensor(v[2])};
}

const Operator& standardize_operator() {
  static const Operator instance(
      text("standardize(Tensor x, Tensor? weight, Tensor? bias, ", Standardizer::kSchema,
           ") -> (Tensor, Tensor, Tensor, Tensor)"),
      [](const Values& v) {
        return with_empties(Standardizer::of_operator(v, false).results(norm_inputs(v)), {});
      },
      [](const Values& v) {
        const Tensors all = Standardizer::of_operator(v, true).differentiable(norm_inputs(v));
        return Values(all.begin(), all.end());
      });
  return instance;
}

const Operator& standardize_gradients_operator() {
  static const Operator instance(
      text("standardize_gradients(Tensor x, Tensor? weight, Tensor? bias, Tensor grad, Tensor[] "
           "moments, bool needs_x, ",
           Standardizer::kSchema, ") -> (Tensor, Tensor, Tensor)"),
      [](const Values& v) {
        const Tensors moments = v[4].toTensorVector();
        const Standardizer standardizer = Standardizer::of_operator(v, false);
        return with_empties(
            standardizer.gradients(v[3].toTensor(), norm_inputs(v), moments, v[5].toBool()),
            moments[0]);
      });
  return instance;
}

}  // namespace

Tensors standardize(const std::vector<Link>& links, const at::Tensor& x, const at::Tensor& weight,
                    const at::Tensor& bias, int64_t pooled, double eps) {
  const at::ScalarType wide = at::promote_types(x.scalar_type(), at::kFloat);
  const auto widen = [&](const at::Tensor& y) { return y.defined() ? y.to(wide) : y; };
  const Tensors all =
      Standardizer{links, pooled, eps}.differentiable({x, widen(weight), widen(bias)});
  return {all[0], all[2], all[3]};
}

void define_standardize_operators() {
  standardize_operator();
  standardize_gradients_operator();
}

}  // namespace anyshard
