// An operator in torch.ops.anyshard, which is how a tracer sees a kernel or a collective.
//
// Its derivative is the function that eager calls use too. While a graph is traced, that function
// runs on tensors with no data and with symbolic shapes, so all that it does to them is to call
// torch's operators and these.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

#include "autograd/node.h"
#include "kernels/tracers.h"

namespace anyshard {

using Values = std::vector<c10::IValue>;

class Operator {
 public:
  using Kernel = std::function<Values(const Values& arguments)>;

  // `run` computes on real data, below autograd. `differentiable` is called first, records the
  // node, and gets the results from `below_autograd`. Without it, the results have no history.
  //
  // A CUDA graph replays only the GPU's work. So Inductor is told to keep an operator out of CUDA
  // graphs if it `waits` for the GPU, or has a group, whose ranks exchange a header on the host.
  Operator(const std::string& schema, const Kernel& run, Kernel differentiable = nullptr,
           bool waits = false);

  Values operator()(Values arguments) const;
  [[nodiscard]] Values below_autograd(Values arguments) const;

 private:
  c10::OperatorHandle handle_;
};

Tensors tensors_of(std::span<const c10::IValue> values);

// An operator cannot return None, so this turns undefined gradients into empty tensors.
Values with_empties(const Tensors& tensors, const at::Tensor& like);
// The reverse: takes the last `needs.size()` values, and makes those that are not needed undefined.
Tensors without_empties(std::span<const c10::IValue> values, std::span<const bool> needs);

// An undefined tensor is None.
c10::IValue optional_value(const at::Tensor& tensor);
at::Tensor optional_tensor(const c10::IValue& value);

}  // namespace anyshard
