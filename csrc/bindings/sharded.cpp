// What python/anyshard/_sharded/ needs: the executor, and two exchanges.
#include "autograd/collectives.h"
#include "bindings/bindings.h"
#include "comm/pace.h"
#include "dispatch/intercept.h"
#include "dispatch/labels.h"
#include "dispatch/methods.h"
#include "dispatch/origins.h"
#include "dispatch/writes.h"
#include "kernels/output.h"

namespace anyshard::bindings {
namespace {

void bind_executor(py::module_& module) {
  using namespace dispatch;
  module.def("start_executor", [](const py::kwargs& given) {
    set_hooks({given["sharded_class"], given["spec_class"], given["rules"], given["aten_names"],
               given["decide"], given["route_of"], given["redistribute"], given["before_reading"],
               given["spec_of_whole"], given["call_eagerly"]});
  });
  module.def("label", [](py::handle piece, py::handle spec) {
    label(piece, spec);
    return piece;
  });
  module.attr("torch_function") = torch_function();
  module.attr("dispatch") = dispatch_function();
  module.def("add_shortcut", add_shortcut);
  module.def("add_function_shortcut", add_function_shortcut);
  module.def("count_steps", count_steps);
  module.def("forget_steps", forget_steps);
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
  module.def("refuse_tracers", refuse_tracers);
  module.def("replace_member", replace_member);
  module.def("forget_accumulator", [](const at::Tensor& leaf) {
    if (auto* meta = torch::autograd::impl::get_autograd_meta(leaf))
      meta->grad_accumulator_.reset();
  });
  module.def("checks_every_call", checks_every_call);
  module.def("intercept", intercept);
  module.def("intercept_numbers", intercept_numbers);
  module.def("watch_results", watch_results);
}

// Every rank's numbers, of which each has as many.
py::list share(const GroupPtr& group, const Sizes& numbers, std::string caller,
               std::string settings) {
  dispatch::refuse_tracers();
  at::Tensor all;
  {
    const py::gil_scoped_release without_gil;
    // It has no origin: these numbers are about the call, and no part of a tensor.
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
  module.def(
      "exchange",
      [](const GroupPtr& group, const at::Tensor& x, Sizes sizes, Sizes recv_sizes,
         std::string caller, std::string settings) {
        return collective(group, {.collective = Collective::AllToAll,
                                  .x = x,
                                  .sizes = std::move(sizes),
                                  .recv_sizes = std::move(recv_sizes),
                                  .caller = std::move(caller),
                                  .settings = std::move(settings),
                                  .origin = dispatch::current_origin()})
            .tensor;
      },
      WithoutGil());
}

}  // namespace anyshard::bindings
