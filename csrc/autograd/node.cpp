#include "autograd/node.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "autograd/device_pass.h"
#include "autograd/releases.h"

namespace anyshard {
namespace {

namespace autograd = torch::autograd;

class AdjointNode final : public autograd::Node {
 public:
  AdjointNode(Adjoint& adjoint, autograd::edge_list&& edges)
      : Node(adjoint.sequence ? *adjoint.sequence : at::sequence_number::get_and_increment(),
             std::move(edges)),
        name_(std::move(adjoint.name)),
        backward_(std::move(adjoint.backward)) {}

  [[nodiscard]] std::string name() const override { return name_; }

  void save(const at::Tensor& tensor) {
    saved_.emplace_back(tensor, tensor.defined() && tensor.grad_fn().get() == this);
  }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (auto& variable : saved_) variable.reset_data();
  }

 private:
  Tensors apply(Tensors&& grads) override {
    Tensors saved;
    {
      const std::scoped_lock lock(mutex_);
      for (const auto& variable : saved_) saved.push_back(variable.unpack(getptr()));
    }
    for (size_t i = 0; i < grads.size(); ++i) {
      if (!grads[i].defined()) grads[i] = input_metadata(i).zeros_like();
    }
    guard_device_pass(grads[0]);
    try {
      return backward_(grads, saved);
    } catch (...) {
      rethrow_for_torch();
      throw;
    }
  }

  std::string name_;
  decltype(Adjoint::backward) backward_;
  std::vector<autograd::SavedVariable> saved_;
};

}  // namespace

void record(at::TensorList inputs, at::TensorList outputs, Adjoint adjoint) {
  if (!autograd::isDifferentiableType(outputs[0].scalar_type())) return;
  autograd::edge_list edges;
  for (const at::Tensor& input : inputs) {
    edges.push_back(input.defined() ? autograd::impl::gradient_edge(input) : autograd::Edge());
  }
  const auto node = make_node<AdjointNode>(adjoint, std::move(edges));
  for (const at::Tensor& output : outputs) autograd::set_history(output, node);
  for (const at::Tensor& tensor : adjoint.saved) node->save(tensor);
}

Tensors gradients_through(const std::function<at::Tensor(const Tensors&)>& forward,
                          const Tensors& inputs, const at::Tensor& grad) {
  // Differentiate with respect to aliases, so that each input gets only its own gradient even if
  // one is, or was computed from, another.
  Tensors aliases, wanted;
  for (const at::Tensor& x : inputs) {
    aliases.push_back(wants_grad(x) ? wanted.emplace_back(x.view_as(x)) : x);
  }
  const Tensors found = autograd::grad({forward(aliases)}, wanted, {grad}, true, true);
  Tensors gradients;
  auto next = found.begin();
  for (const at::Tensor& x : inputs) gradients.push_back(wants_grad(x) ? *next++ : at::Tensor());
  return gradients;
}

bool wants_grad(const at::Tensor& input) {
  return at::GradMode::is_enabled() && input.defined() && input.requires_grad();
}

at::Tensor alias_for_node(const at::Tensor& input) {
  if (input.is_inference()) return input.clone();
  const at::NoGradGuard no_history;
  at::Tensor alias = input.view_as(input);
  // After a write to a view, torch would rebuild its history without the node. This makes it raise.
  autograd::impl::get_view_autograd_meta(alias)->set_creation_meta(
      autograd::CreationMeta::IN_CUSTOM_FUNCTION);
  return alias;
}

}  // namespace anyshard
