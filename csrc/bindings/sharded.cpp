// What python/anyshard/_sharded/ needs: the executor, and an exchange of numbers.
#include <pybind11/native_enum.h>

#include "autograd/collectives.h"
#include "bindings/bindings.h"
#include "comm/handshake/pace.h"
#include "dispatch/executor.h"
#include "dispatch/labels.h"
#include "dispatch/methods.h"
#include "dispatch/origins.h"
#include "dispatch/writes.h"
#include "kernels/output.h"

namespace anyshard::bindings {
namespace {

// `names` are in the order of the enum's values.
template <class Enum>
void bind_enum(py::module_& module, const char* name, std::initializer_list<const char*> names) {
  py::native_enum<Enum> bound(module, name, "enum.IntEnum");
  for (uint8_t value = 0; const char* each : names) bound.value(each, static_cast<Enum>(value++));
  bound.finalize();
}

void bind_executor(py::module_& module) {
  using namespace dispatch;
  bind_enum<Kind>(module, "Kind",
                  {"NEW", "VIEW", "WRITE", "WHOLE", "PLAIN", "CONSTANT", "SAME", "COMPOSITE",
                   "REBIND", "COPY"});
  bind_enum<Use>(module, "Use",
                 {"IGNORED", "BY_VALUE", "SHAPE", "READ", "REPLICA", "UPDATED",
                  "PARTLY_OVERWRITTEN", "OVERWRITTEN"});
  bind_enum<Way>(module, "Way", {"STEP", "AS_PIECE", "DIRECT"});
  module.def("start_executor", [](const py::kwargs& given) {
    set_hooks({given["sharded_class"], given["spec_class"], given["rules"], given["decide"],
               given["route_of"], given["redistribute"], given["before_reading"],
               given["spec_of_whole"], given["call_eagerly"]});
  });
  module.def("label", [](py::handle piece, py::handle spec) {
    label(piece, spec);
    return piece;
  });
  module.attr("torch_function") = torch_function();
  module.attr("dispatch") = dispatch_function();
  module.def("count_steps", count_steps);
  module.def("forget_steps", forget_steps);
  module.def("use_shortcuts", [](bool past_parsing, bool to_aten) {
    skips_parsing = past_parsing;
    calls_aten = to_aten;
  });
  module.def("tensors_in", [](py::handle value) {
    Objects tensors;
    collect_tensors(value.ptr(), tensors);
    return std::vector(tensors.begin(), tensors.end());
  });
  module.def("substituted", [](py::handle value, const std::vector<py::object>& replacements) {
    Objects tensors;
    collect_tensors(value.ptr(), tensors);
    TORCH_CHECK_VALUE(tensors.size() == replacements.size(), "each tensor needs a replacement");
    const py::object* next = replacements.data();
    return substituted(value.ptr(), next);
  });
  module.def("state_of", state_of);
  module.def("content_of", content_of);
  module.def("count_write", count_write);
  module.def("hand_out", hand_out);
  module.def("enter_trace", enter_trace);
  module.def("forget_accumulator", [](const at::Tensor& leaf) {
    if (auto* meta = torch::autograd::impl::get_autograd_meta(leaf))
      meta->grad_accumulator_.reset();
  });
  module.def("checks_every_call", checks_every_call);
}

// An all-gather of a few integers. Every rank must pass the same number of them.
py::list share(const GroupPtr& group, const Sizes& numbers, std::string caller,
               std::string settings) {
  const Untraced untraced;
  at::Tensor all;
  {
    const py::gil_scoped_release without_gil;
    // These numbers are metadata and no part of a tensor, so the call compares no origin.
    Call call{.x = new_output({1, std::ssize(numbers)}, at::kLong, at::kCPU),
              .caller = std::move(caller),
              .settings = std::move(settings),
              .on_host = true};
    std::ranges::copy(numbers, call.x.mutable_data_ptr<int64_t>());
    all = collective(group, std::move(call)).tensor;
  }
  const auto* next = all.const_data_ptr<int64_t>();
  py::list rows;
  for (int64_t rank = 0; rank < group->size(); ++rank) {
    const py::tuple row(numbers.size());
    for (size_t i = 0; i < numbers.size(); ++i) row[i] = *next++;
    rows.append(row);
  }
  return rows;
}

}  // namespace

void bind_sharded(py::module_& module) {
  bind_executor(module);
  module.def("share", share);
}

}  // namespace anyshard::bindings
