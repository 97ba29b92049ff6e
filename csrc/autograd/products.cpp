#include "autograd/products.h"

#include "autograd/operator.h"
#include "kernels/decoding.h"
#include "kernels/product.h"

namespace anyshard {
namespace {

const Operator& product_operator();

at::Tensor times(const at::Tensor& x, const at::Tensor& weight) {
  return product_operator()({x, weight})[0].toTensor();
}

Values differentiable_product(const Values& v) {
  Values results = product_operator().below_autograd(v);
  const at::Tensor &x = v[0].toTensor(), &weight = v[1].toTensor();
  const bool needs_x = wants_grad(x), needs_weight = wants_grad(weight);
  // The weight's gradient gets the weight's strides, so that autograd need not copy it.
  const bool is_turned = weight.sym_stride(0).maybe_as_int() == 1;
  const auto backward = [=](const Tensors& grads, const Tensors& saved) {
    const at::Tensor& g = grads[0];
    Tensors found(2);
    if (needs_x) found[0] = times(g, saved[1].t());
    if (needs_weight)
      found[1] = is_turned ? times(saved[0].t(), g.t()).t() : times(g.t(), saved[0].t());
    return found;
  };
  if (needs_x || needs_weight) {
    const Tensors saved{needs_weight ? x : at::Tensor(), needs_x ? weight : at::Tensor()};
    record({x, weight}, results[0].toTensor(), {"anyshard::product_backward", backward, saved});
  }
  return results;
}

const Operator& product_operator() {
  static const Operator instance(
      "product(Tensor x, Tensor weight) -> Tensor",
      [](const Values& v) { return Values{product(v[0].toTensor(), v[1].toTensor())}; },
      differentiable_product);
  return instance;
}

}  // namespace

void define_product_operators() {
  product_operator();
  static const Operator linear(
      "linear_of_few(Tensor x, Tensor[] weights) -> Tensor", [](const Values& v) {
        return Values{linear_of_few(v[0].toTensor(), v[1].toTensorVector())};
      });
  static const Operator attention(
      "attention_of_one(Tensor query, Tensor key, Tensor value, Tensor? mask, float scale) -> "
      "Tensor",
      [](const Values& v) {
        return Values{attention_of_one(v[0].toTensor(), v[1].toTensor(), v[2].toTensor(),
                                       v[3].toOptional<at::Tensor>(), v[4].toDouble())};
      });
}

}  // namespace anyshard
