// The one kind of autograd node that anyshard makes: a name, saved tensors and a function.
//
// torch::autograd::Function decides from its own inputs whether to record. A collective needs a
// node when any rank's input needs a gradient, also on a rank that passed no input at all.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace anyshard {

using Tensors = std::vector<at::Tensor>;

// Rethrows the current exception in a form that keeps its Python class on the way through torch's
// autograd engine or its dispatcher. The bindings set it.
inline void (*rethrow_for_torch)() = [] { throw; };

struct Adjoint {
  std::string name;
  // From the outputs' gradients, zeros where unused, and the saved tensors, to the inputs'.
  std::function<Tensors(const Tensors& grads, const Tensors& saved)> backward;
  Tensors saved = {};
  // The node's sequence number, which orders backward. It is set for an asynchronous call, whose
  // node is made later than the call.
  std::optional<uint64_t> sequence = {};
};

// Makes `adjoint` the history of those `outputs` whose dtype has gradients. An input may be
// undefined.
void record(at::TensorList inputs, at::TensorList outputs, Adjoint adjoint);

// For a fused backward that is itself to be differentiated: computes the forward again, in plain
// operations, and gives its gradients with their history. An input may be undefined.
Tensors gradients_through(const std::function<at::Tensor(const Tensors&)>& forward,
                          const Tensors& inputs, const at::Tensor& grad);

bool wants_grad(const at::Tensor& input);

// A second tensor on the memory of `input`, to be given a history of its own.
at::Tensor alias_for_node(const at::Tensor& input);

}  // namespace anyshard
