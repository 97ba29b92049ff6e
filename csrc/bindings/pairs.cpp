// comm.shift, comm.send and comm.recv.
#include "autograd/pairs.h"

#include "bindings/bindings.h"

namespace anyshard::bindings {
namespace {

int64_t rank_from(py::handle object, const char* argument, const Group& group) {
  const int64_t rank = integer(object, argument);
  TORCH_CHECK_VALUE(rank >= 0 && rank < group.size(), argument, " is ", rank,
                    ", but the group has ", group.size(), " ranks");
  return rank;
}

// An `x` that cannot be read is not raised here: the rank that expects it has to hear of it first.
void read_input(SwapCall& call, py::handle x) {
  try {
    call.x = tensor_with_data(x, "x");
  } catch (...) {
    call.problem = lasting_exception();
  }
}

py::object start_swap(const GroupPtr& group, SwapCall call, bool async) {
  refuse_tracers("shift, send or recv");
  group->check_not_barred();
  const at::Tensor held = call.x;  // so that its last owner lets go with the GIL
  std::unique_ptr<PendingSwap> pending;
  at::Tensor result;
  {
    const py::gil_scoped_release without_gil;
    if (async) {
      pending = std::make_unique<PendingSwap>(group, std::move(call));
    } else {
      result = swap(group, std::move(call));
    }
  }
  return async ? py::cast(std::move(pending)) : py::cast(result);
}

}  // namespace

void bind_pairs(py::module_& module) {
  py::class_<PendingSwap>(module, "PairHandle")
      .def("is_completed", &PendingSwap::is_completed, WithoutGil())
      .def("wait", &PendingSwap::wait, WithoutGil());

  module.def("shift", [](py::handle given, py::handle x, py::handle by, bool wrap, bool async) {
    const GroupPtr group = group_from(given);
    const int64_t ranks = group->size();
    const int64_t asked = integer(by, "by");
    const int64_t steps = wrap ? asked % ranks : std::clamp(asked, -ranks, ranks);
    const auto reached = [&](int64_t rank) {
      if (wrap) return (rank + ranks) % ranks;
      return rank >= 0 && rank < ranks ? rank : kNobody;
    };
    SwapCall call{{.collective = Collective::Shift},
                  reached(group->rank() + steps),
                  reached(group->rank() - steps)};
    read_input(call, x);
    return start_swap(group, std::move(call), async);
  });
  module.def("send", [](py::handle given, py::handle x, py::handle to, bool async) {
    const GroupPtr group = group_from(given);
    SwapCall call{{.collective = Collective::Send}, rank_from(to, "group_dst", *group)};
    read_input(call, x);
    return start_swap(group, std::move(call), async);
  });
  module.def("recv", [](py::handle given, py::handle from, std::optional<at::Device> device,
                        bool async) {
    const GroupPtr group = group_from(given);
    SwapCall call{
        {.collective = Collective::Recv}, kNobody, rank_from(from, "group_src", *group), device};
    return start_swap(group, std::move(call), async);
  });
}

}  // namespace anyshard::bindings
