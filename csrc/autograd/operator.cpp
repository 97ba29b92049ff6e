#include "autograd/operator.h"

#include <torch/library.h>

#include "autograd/device_pass.h"

namespace anyshard {
namespace {

class BoxedKernel final : public c10::OperatorKernel {
 public:
  explicit BoxedKernel(Operator::Kernel kernel) : kernel_(std::move(kernel)) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet /*keys*/, Values* stack) {
    const Values arguments = torch::jit::pop(*stack, handle.schema().arguments().size());
    if (arguments[0].isTensor())
      guard_device_pass(arguments[0].toTensor());  // in a compiled backward
    try {
      for (c10::IValue& result : kernel_(arguments)) stack->push_back(std::move(result));
    } catch (...) {
      rethrow_for_torch();
      throw;
    }
  }

 private:
  Operator::Kernel kernel_;
};

torch::Library& library() {
  static auto* const instance =
      new torch::Library(torch::Library::DEF, "anyshard", std::nullopt, __FILE__, __LINE__);
  return *instance;
}

c10::OperatorHandle declared(const std::string& schema, bool waits) {
  std::vector<at::Tag> tags;
  if (waits || schema.find(" group") != std::string::npos) {
    tags.push_back(at::Tag::cudagraph_unsafe);
  }
  library().def(schema.c_str(), std::as_const(tags));
  const std::string name = "anyshard::" + schema.substr(0, schema.find('('));
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
}

void implement(const c10::OperatorHandle& handle, c10::DispatchKey key, Operator::Kernel kernel) {
  library().impl(handle.schema().name().c_str(),
                 torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(
                                          std::make_unique<BoxedKernel>(std::move(kernel)))));
}

}  // namespace

Operator::Operator(const std::string& schema, const Kernel& run, Kernel differentiable, bool waits)
    : handle_(declared(schema, waits)) {
  implement(handle_, c10::DispatchKey::CompositeExplicitAutograd, [run](const Values& arguments) {
    const at::NoGradGuard no_history;
    return run(arguments);
  });
  if (!differentiable) {
    differentiable = [this](const Values& arguments) { return below_autograd(arguments); };
  }
  implement(handle_, c10::DispatchKey::Autograd, std::move(differentiable));
}

Values Operator::operator()(Values arguments) const {
  handle_.callBoxed(&arguments);
  return arguments;
}

Values Operator::below_autograd(Values arguments) const {
  const at::AutoDispatchBelowAutograd guard;
  return (*this)(std::move(arguments));
}

Tensors tensors_of(std::span<const c10::IValue> values) {
  Tensors tensors;
  for (const c10::IValue& value : values) tensors.push_back(value.toTensor());
  return tensors;
}

Values with_empties(const Tensors& tensors, const at::Tensor& like) {
  Values values;
  for (const at::Tensor& x : tensors)
    values.emplace_back(x.defined() ? x.contiguous() : like.new_empty(0));
  return values;
}

Tensors without_empties(std::span<const c10::IValue> values, std::span<const bool> needs) {
  Tensors tensors = tensors_of(values.last(needs.size()));
  for (size_t i = 0; i < needs.size(); ++i) {
    if (!needs[i]) tensors[i].reset();
  }
  return tensors;
}

c10::IValue optional_value(const at::Tensor& tensor) {
  return tensor.defined() ? c10::IValue(tensor) : c10::IValue();
}

at::Tensor optional_tensor(const c10::IValue& value) {
  return value.isNone() ? at::Tensor() : value.toTensor();
}

}  // namespace anyshard
