#include "autograd/aliases.h"

#include "autograd/collectives.h"
#include "comm/handshake/claims.h"

namespace anyshard {
namespace {

Tensors pass_on(const Tensors& grads, const Tensors& /*saved*/) { return grads; }

const Operator& alias_operator() {
  static const Operator instance(
      "with_gradient_of(Tensor value, Tensor carrier) -> Tensor",
      [](const Values& v) { return Values{v[0].toTensor().clone(at::MemoryFormat::Contiguous)}; },
      [](const Values& v) {
        Values results = alias_operator().below_autograd(v);
        if (wants_grad(v[1].toTensor())) {
          record(v[1].toTensor(), results[0].toTensor(), {"anyshard::alias_backward", pass_on});
        }
        return results;
      });
  return instance;
}

const Operator& comparison_operator() {
  static const Operator instance(
      "compare(Tensor x, bool is_gradient, str operation, str group) -> Tensor",
      [](const Values& v) {
        const at::Tensor& x = v[0].toTensor();
        const auto kind = v[1].toBool() ? Claim::kGradient : Claim::kOperand;
        if (can_claim(x)) {
          const Claim claim = claim_of(x, kind, interned(v[2].toStringRef()));
          compare(group_named(v[3].toStringRef()),
                  {.caller = v[2].toStringRef(), .shared = claimed(claim, kAllDims)});
        }
        return Values{x.new_empty(0)};
      });
  return instance;
}

const Operator& compared_gradient_operator() {
  static const Operator instance(
      "with_compared_gradient(Tensor x, str operation, str group) -> Tensor",
      [](const Values& v) { return Values{v[0].toTensor().clone(at::MemoryFormat::Contiguous)}; },
      [](const Values& v) {
        Values results = compared_gradient_operator().below_autograd(v);
        const auto backward = [operation = v[1], group = v[2]](const Tensors& grads,
                                                               const Tensors&) {
          comparison_operator()({grads[0], true, operation, group});
          return grads;
        };
        if (wants_grad(v[0].toTensor())) {
          record(v[0].toTensor(), results[0].toTensor(), {"anyshard::alias_backward", backward});
        }
        return results;
      });
  return instance;
}

std::vector<std::string> names_along(const MeshGroups& mesh, MeshDims dims) {
  std::vector<std::string> names;
  for (size_t m = 0; m < mesh.groups.size(); ++m) {
    if (((dims & mesh.dims) >> m & 1) != 0) names.push_back(mesh.groups[m]->name);
  }
  return names;
}

}  // namespace

at::Tensor without_base(const at::Tensor& input) {
  if (!input.is_view()) return input;
  if (is_traced()) return with_gradient_of(input, input);
  at::Tensor result = input.detach();
  if (wants_grad(input)) record(input, result, {"anyshard::alias_backward", pass_on});
  return result;
}

at::Tensor with_gradient_of(const at::Tensor& value, const at::Tensor& carrier) {
  return alias_operator()({value, carrier})[0].toTensor();
}

void record_comparison(const at::Tensor& x, const MeshGroups& mesh, MeshDims dims,
                       const std::string& operation) {
  for (const std::string& group : names_along(mesh, dims)) {
    comparison_operator()({x, false, operation, group});
  }
}

at::Tensor with_compared_gradient(at::Tensor x, const MeshGroups& mesh, MeshDims dims,
                                  const std::string& operation) {
  for (const std::string& group : names_along(mesh, dims)) {
    x = compared_gradient_operator()({x, operation, group})[0].toTensor();
  }
  return x;
}

void define_alias_operators() {
  alias_operator();
  comparison_operator();
  compared_gradient_operator();
}

}  // namespace anyshard
