// Every other operator is the CPU's kernel, run later on a stream.
//
// A launch must give its results' shapes and its arguments' errors at once, without the values. So
// the kernel is first rehearsed on tensors of zeros, or of ones if it refuses those.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "tensors.h"

namespace stand_in {

using Names = std::set<std::string, std::less<>>;
using torch::jit::Stack;

template <class Map>
c10::IValue with_tensors(const c10::IValue& value, const Map& map) {
  if (value.isTensor()) return value.toTensor().defined() ? map(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(with_tensors(item, map));
  return list;
}

template <class Map>
Stack with_tensors(const Stack& values, const Map& map) {
  Stack mapped;
  for (const c10::IValue& value : values) mapped.push_back(with_tensors(value, map));
  return mapped;
}

template <class Values>
std::vector<at::Tensor> tensors_in(const Values& values) {
  std::vector<at::Tensor> found;
  with_tensors(values, [&](const at::Tensor& x) { return found.emplace_back(x); });
  return found;
}

class Launch {
 public:
  Launch(const c10::OperatorHandle& op, Stack arguments)
      : op_(op), name_(op.schema().name().substr(6)), arguments_(std::move(arguments)) {
    check_devices();
  }

  Stack run() {
    const c10::DeviceGuard on(device_);
    Queue& queue = current_queue(device_);
    prepare_arguments();
    const bool reads = reads_values();
    if (!reads) {
      for (const int fill : {0, 1}) {
        Stack rehearsed = stand_ins([&](const at::Tensor& x) { return filled_like(x, fill); });
        try {
          return defer(queue, rehearsed, call(op_, rehearsed));
        } catch (const c10::Error&) {  // the next attempt tells whether the values were at fault
        }
      }
    }
    // No GPU would wait for an operator that refuses both, so that wait is not counted.
    reads ? host_wait(queue.end()) : queue.end().await();
    const Stack seen = stand_ins([](const at::Tensor& x) {
      at::Tensor copy = filled_like(x, 0);
      if (x.numel() > 0) {
        std::memcpy(copy.mutable_data_ptr(), as_on_device(x).const_data_ptr(), bytes_reached(x, 0));
      }
      return copy;
    });
    const Stack results = call(op_, seen);
    const Stack made = placed(seen, results);
    const auto bring = [](const auto& to, const auto& from) {
      const auto targets = tensors_in(to), sources = tensors_in(from);
      for (size_t i = 0; i < targets.size(); ++i) as_on_device(targets[i]).copy_(sources[i]);
    };
    for (const size_t i : written()) bring(arguments_[i], seen[i]);
    bring(made, results);
    return made;
  }

 private:
  static Stack call(const c10::OperatorHandle& op, Stack arguments) {
    op.callBoxed(arguments);
    return arguments;
  }

  static at::Tensor filled_like(const at::Tensor& x, int value) {
    const auto count = static_cast<int64_t>(bytes_reached(x, 0) / x.itemsize());
    at::Tensor flat = at::detail::empty_cpu({count}, x.scalar_type());
    if (count > 0) std::memset(flat.mutable_data_ptr(), 0, flat.nbytes());
    if (value != 0) flat.fill_(value);
    return shaped_like(x, flat.storage(), 0);
  }

  [[nodiscard]] bool is_index(size_t argument) const {
    return arguments_[argument].isOptionalTensorList();
  }

  [[nodiscard]] std::vector<size_t> written() const {
    std::vector<size_t> places;
    for (size_t i = 0; i < arguments_.size(); ++i) {
      const auto* alias = op_.schema().arguments()[i].alias_info();
      if (alias != nullptr && alias->isWrite()) places.push_back(i);
    }
    return places;
  }

  // CUDA takes a CPU scalar in elementwise operators and a few more, and CPU indices in `x[i]`.
  void check_devices() {
    static const Names no_scalars{"cat",     "gather",       "index_add", "index_copy", "dot",
                                  "scatter", "index_select", "take",      "scatter_add"};
    const bool takes_scalars =
        !no_scalars.contains(name_.substr(0, name_.find_last_not_of('_') + 1));
    for (const at::Tensor& x : tensors_in(arguments_)) {
      if (!x.is_cpu() && !device_.has_index()) device_ = x.device();
    }
    const std::vector<size_t> targets = written();
    for (size_t i = 0; i < arguments_.size(); ++i) {
      const bool is_read = std::ranges::count(targets, i) == 0;
      const bool is_on_host = name_.starts_with("_ctc_loss") && i > 1;
      for (const at::Tensor& x : tensors_in(arguments_[i])) {
        const bool is_scalar = takes_scalars && is_read && x.dim() == 0;
        TORCH_CHECK(
            x.device() == device_ || (x.is_cpu() && (is_scalar || is_index(i) || is_on_host)),
            "Expected all tensors to be on the same device, but found at least two "
            "devices, ",
            device_, " and ", x.device(), ", in ", name_);
      }
    }
    device_ = resolved(device_);
  }

  void prepare_arguments() {
    const std::vector<at::Tensor> all = tensors_in(arguments_);
    for (const size_t i : written()) {
      std::ranges::for_each(tensors_in(arguments_[i]), before_writing);
      for (const at::Tensor& x : op_.hasTag(at::Tag::pointwise) ? all : std::vector<at::Tensor>()) {
        if (arguments_[i].isTensor()) at::assert_no_partial_overlap(arguments_[i].toTensor(), x);
      }
    }
    for (size_t i = 0; i < arguments_.size(); ++i) {
      c10::IValue& value = arguments_[i];
      if (is_index(i)) {
        value = with_tensors(value, [&](const at::Tensor& x) { return x.to(device_); });
      } else if (op_.schema().arguments()[i].name() == "generator") {
        const at::Generator given = value.isNone() ? Generator::of(device_) : value.toGenerator();
        TORCH_CHECK(given.device().type() == kType, "Expected a '", kType,
                    "' device type for generator but found '", given.device().type(), "'");
        value = given.get<Generator>()->for_one_launch();
      }
    }
  }

  // Whether the host needs values from the device, as CUDA's kernel would.
  [[nodiscard]] bool reads_values() const {
    static const Names reading{"unique_dim",
                               "_unique",
                               "histogram",
                               "_histogramdd_bin_edges",
                               "_ctc_loss",
                               "_ctc_loss_backward",
                               "_nested_tensor_from_mask"};
    for (size_t i = 0; i < arguments_.size(); ++i) {
      if (!is_index(i)) continue;
      const auto indices = tensors_in(arguments_[i]);
      const auto is_mask = [](const at::Tensor& x) { return x.itemsize() == 1; };
      const bool fills = name_ != "index" && indices.size() == 1 &&
                         arguments_[i + 1].toTensor().is_cpu() && !arguments_[i + 2].toBool();
      return std::ranges::any_of(indices, is_mask) && !fills;
    }
    if (name_ == "repeat_interleave") return arguments_.back().isNone();
    return op_.hasTag(at::Tag::dynamic_output_shape) ||
           op_.hasTag(at::Tag::data_dependent_output) || reading.contains(name_);
  }

  // The arguments for the CPU's kernel. What is on the host is read now.
  template <class Map>
  [[nodiscard]] Stack stand_ins(const Map& map) const {
    Stack mapped = with_tensors(arguments_, [&](const at::Tensor& x) {
      if (!x.is_cpu()) return map(x);
      at::Tensor copy = x.clone();
      if (x.unsafeGetTensorImpl()->is_wrapped_number()) {
        copy.unsafeGetTensorImpl()->set_wrapped_number(true);
      }
      return copy;
    });
    for (c10::IValue& value : mapped) {
      if (value.isGenerator()) value = value.toGenerator().clone();
      if (value.isDevice()) value = c10::Device(at::kCPU);
    }
    return mapped;
  }

  // The results of a call on the CPU, as tensors of the device. It resizes those that were `out`.
  [[nodiscard]] Stack placed(const Stack& seen, const Stack& results) const {
    std::map<const c10::TensorImpl*, at::Tensor> originals;
    for (const size_t i : written()) {
      const auto own = tensors_in(arguments_[i]), theirs = tensors_in(seen[i]);
      for (size_t j = 0; j < own.size(); ++j) {
        originals[theirs[j].unsafeGetTensorImpl()] = own[j];
        if (own[j].sizes() == theirs[j].sizes()) continue;
        own[j].unsafeGetTensorImpl()->set_sizes_and_strides(theirs[j].sizes(), theirs[j].strides());
        make_room(own[j]);
      }
    }
    return with_tensors(results, [&](const at::Tensor& x) {
      if (const auto found = originals.find(x.unsafeGetTensorImpl()); found != originals.end()) {
        return found->second;
      }
      TORCH_CHECK_NOT_IMPLEMENTED(x.layout() == at::kStrided && !x.is_quantized(),
                                  "the stand-in has only dense tensors");
      return at::has_internal_overlap(x) == at::MemOverlap::Yes
                 ? empty(x.sizes(), x.scalar_type(), {}, {}, {}, {})
                 : empty_strided(x.sizes(), x.strides(), x.scalar_type());
    });
  }

  Stack defer(Queue& queue, const Stack& rehearsed, const Stack& results) const {
    Stack made = placed(rehearsed, results);
    queue.launch([op = op_, arguments = stand_ins(as_on_device),
                  targets = tensors_in(with_tensors(made, as_on_device))] {
      const std::vector<at::Tensor> values = tensors_in(call(op, arguments));
      for (size_t i = 0; i < values.size(); ++i) {
        TORCH_CHECK(values[i].sizes() == targets[i].sizes(), "the shape of ", op.schema().name(),
                    " depends on values, so reads_values must list it");
        if (values[i].const_data_ptr() != targets[i].const_data_ptr()) targets[i].copy_(values[i]);
      }
    });
    return made;
  }

  c10::OperatorHandle op_;
  std::string name_;
  Stack arguments_;
  c10::Device device_ = kType;
};

inline void launch_kernel(const c10::OperatorHandle& op, Stack* stack) {
  const AsKernel as_kernel;
  Stack results = Launch(op, torch::jit::pop(*stack, op.schema().arguments().size())).run();
  std::ranges::move(results, std::back_inserter(*stack));
}

// Unlike the CPU's, CUDA's takes integers.
inline void launch_histc(const c10::OperatorHandle& op, Stack* stack) {
  c10::IValue& x = torch::jit::peek(*stack, 0, op.schema().arguments().size());
  const at::ScalarType dtype = x.toTensor().scalar_type();
  if (!at::isFloatingType(dtype)) x = x.toTensor().to(at::kDouble);
  launch_kernel(op, stack);
  stack->back() = stack->back().toTensor().to(dtype);
}

// The device gets a kernel wherever the CPU has one, so the same operators are composite on both.
inline void register_kernels(torch::Library& aten) {
  static const Names choosing_by_device{"aten::convolution", "aten::_convolution",
                                        "aten::convolution_backward", "aten::_grouped_mm"};
  aten.impl("histc", torch::CppFunction::makeFromBoxedFunction<launch_histc>());
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findOp(name);
    if (name.name.starts_with("aten::") &&
        !op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1) &&
        (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) ||
         choosing_by_device.contains(name.name))) {
      aten.impl(c10::toString(name).c_str(),
                torch::CppFunction::makeFromBoxedFunction<launch_kernel>());
    }
  }
}

}  // namespace stand_in
