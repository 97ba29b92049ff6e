// An operator in torch.ops.anyshard, which is how torch.compile sees a kernel or a collective.
//
// Its derivative is the function that eager calls use too. While a graph is traced, that function
// runs on tensors with no data and with symbolic shapes, so all that it does to them is to call
// torch's operators and these.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "autograd/node.h"

namespace anyshard {

using Values = std::vector<c10::IValue>;

class Operator {
 public:
  using Kernel = std::function<Values(const Values& arguments)>;

  // `run` computes on real data, below autograd. `differentiable` is called first, records the
  // node, and gets the results from `below_autograd`. Without it, the results have no history.
  //
  // A CUDA graph replays only the device's work, so Inductor is told to leave out an operator that
  // `waits` for the device, and one that has a group, whose ranks wait for its header.
  Operator(const std::string& schema, const Kernel& run, Kernel differentiable = nullptr,
           bool waits = false);

  // Defines an operator that is made of others, and that records its own node. A graph holds those.
  static void define_composite(const std::string& schema, Kernel kernel);

  Values operator()(Values arguments) const;
  [[nodiscard]] Values below_autograd(Values arguments) const;

 private:
  c10::OperatorHandle handle_;
};

// An undefined tensor is None.
c10::IValue optional_value(const at::Tensor& tensor);
at::Tensor optional_tensor(const c10::IValue& value);

}  // namespace anyshard
