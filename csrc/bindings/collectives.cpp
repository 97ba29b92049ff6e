#include "autograd/collectives.h"

#include <torch/csrc/autograd/python_variable.h>

#include "autograd/devices.h"
#include "autograd/loss_rows.h"
#include "autograd/node.h"
#include "bindings/bindings.h"
#include "kernels/output.h"

namespace anyshard::bindings {
namespace {

using Object = py::handle;

bool says(Object object, const char* word) {
  return PyUnicode_Check(object.ptr()) && PyUnicode_CompareWithASCIIString(object.ptr(), word) == 0;
}

std::string repr_of(Object object) { return py::repr(object); }

Op op_from(Object object) {
  for (const Op op : {Op::Sum, Op::Avg, Op::Max, Op::Min}) {
    if (says(object, op_name(op))) return op;
  }
  using c10d::ReduceOp;
  if (py::isinstance<ReduceOp>(object) || py::isinstance<ReduceOp::RedOpType>(object)) {
    const auto op = object.cast<ReduceOp>().op_;
    if (op == ReduceOp::SUM) return Op::Sum;
    if (op == ReduceOp::AVG) return Op::Avg;
    if (op == ReduceOp::MAX) return Op::Max;
    if (op == ReduceOp::MIN) return Op::Min;
  }
  TORCH_CHECK_VALUE(false, R"(op must be "sum", "avg", "max", "min" or the same ReduceOp, not )",
                    repr_of(object));
}

Grad grad_from(Object object) {
  if (object.is_none()) return Grad::Unsaid;
  if (says(object, "sum")) return Grad::Sum;
  TORCH_CHECK_VALUE(says(object, "local"), R"(grad must be "sum", "local" or None, not )",
                    repr_of(object));
  return Grad::Local;
}

at::Tensor tensor_from(Object object, const char* argument) {
  if (object.is_none()) return {};
  at::Tensor tensor = plain_tensor(object, argument);
  TORCH_CHECK(!tensor.is_meta(), argument, " is on the meta device, and has no data to exchange");
  return tensor;
}

std::optional<Sizes> sizes_from(Object object, const char* argument = "sizes") {
  if (object.is_none()) return std::nullopt;
  return integers(object, argument);
}

py::object to_python(const Result& result, Collective collective, bool with_sizes) {
  if (collective == Collective::AllGatherList) return py::cast(result.list);
  if (!with_sizes) return py::cast(result.tensor);
  return py::make_tuple(result.tensor,
                        collective == Collective::AllToAll ? result.recv_sizes : result.sizes);
}

struct Handle {
  std::unique_ptr<Pending> pending;
  Collective collective;
  bool with_sizes;
};

// An argument that cannot be read is not raised here: the other ranks have to hear of it first.
template <class Read>
py::object start(const GroupPtr& group, Collective which, Object x, Read read,
                 bool with_sizes = false, bool async = false) {
  Call call{.collective = which, .origin = current_origin()};
  try {
    call.x = tensor_from(x, "x");
    read(call);
  } catch (...) {
    call.problem = lasting_exception();
  }
  // A tensor whose count of C++ owners falls to one takes the GIL, so keep a second until the end.
  const std::array held{call.x, call.out};
  std::unique_ptr<Pending> pending;
  Result result;
  {
    const py::gil_scoped_release without_gil;
    if (async) {
      pending = std::make_unique<Pending>(group, std::move(call));
    } else {
      result = collective(group, std::move(call));
    }
  }
  if (async) return py::cast(Handle{std::move(pending), which, with_sizes});
  return to_python(result, which, with_sizes);
}

// What a function built on a collective adds to its header: (name, settings, checksum).
using Caller = std::tuple<std::string, std::string, uint64_t>;

Call call_from(const Caller& caller) {
  Call call{.origin = current_origin()};
  std::tie(call.caller, call.settings, call.checksum) = caller;
  return call;
}

void bind_comm(py::module_& module) {
  using enum Collective;
  py::class_<Handle>(module, "Handle")
      .def("is_completed", [](const Handle& handle) { return handle.pending->is_completed(); })
      .def("wait", [](const Handle& handle) {
        const Result& result = [&]() -> const Result& {
          const py::gil_scoped_release without_gil;
          return handle.pending->wait();
        }();
        return to_python(result, handle.collective, handle.with_sizes);
      });

  module.def("all_gather", [](const GroupPtr& group, Object x, Object dim, Object sizes,
                              Object grad, Object out, bool return_sizes, bool async) {
    const auto read = [&](Call& call) {
      call.sizes = sizes_from(sizes);
      call.dim = integer(dim, "dim");
      call.grad = grad_from(grad);
      call.out = tensor_from(out, "out");
    };
    return start(group, AllGather, x, read, return_sizes, async);
  });
  module.def("all_gather_list", [](const GroupPtr& group, Object x, Object grad) {
    return start(group, AllGatherList, x, [&](Call& call) { call.grad = grad_from(grad); });
  });
  module.def("all_reduce",
             [](const GroupPtr& group, Object x, Object op, Object grad, Object out, bool async) {
               const auto read = [&](Call& call) {
                 call.op = op_from(op);
                 call.grad = grad_from(grad);
                 call.out = tensor_from(out, "out");
               };
               return start(group, AllReduce, x, read, false, async);
             });
  module.def("reduce_scatter", [](const GroupPtr& group, Object x, Object dim, Object sizes,
                                  Object op, Object out, bool async) {
    const auto read = [&](Call& call) {
      call.dim = integer(dim, "dim");
      call.sizes = sizes_from(sizes);
      call.op = op_from(op);
      call.out = tensor_from(out, "out");
    };
    return start(group, ReduceScatter, x, read, false, async);
  });
  module.def("all_to_all",
             [](const GroupPtr& group, Object x, Object dim, Object cat_dim, Object sizes,
                Object recv_sizes, Object out, bool return_sizes, bool async) {
               const auto read = [&](Call& call) {
                 call.recv_sizes = sizes_from(recv_sizes, "recv_sizes");
                 call.dim = integer(dim, "dim");
                 if (!cat_dim.is_none()) call.cat_dim = integer(cat_dim, "cat_dim");
                 call.sizes = sizes_from(sizes);
                 call.out = tensor_from(out, "out");
               };
               return start(group, AllToAll, x, read, return_sizes, async);
             });
  module.def("scatter", [](const GroupPtr& group, Object x, Object dim, Object sizes, Object root) {
    return start(group, Scatter, x, [&](Call& call) {
      call.dim = integer(dim, "dim");
      call.sizes = sizes_from(sizes);
      call.root = integer(root, "group_src");
    });
  });
  module.def("gather", [](const GroupPtr& group, Object x, Object dim, Object sizes, Object root) {
    return start(group, Gather, x, [&](Call& call) {
      call.sizes = sizes_from(sizes);
      call.dim = integer(dim, "dim");
      call.root = integer(root, "group_dst");
    });
  });
  module.def("broadcast", [](const GroupPtr& group, Object x, Object root, Object grad) {
    return start(group, Broadcast, x, [&](Call& call) {
      call.root = integer(root, "group_src");
      call.grad = grad_from(grad);
    });
  });
  module.def("split", [](const GroupPtr& group, Object x, Object dim, Object sizes, bool trusted) {
    return start(group, Split, x, [&](Call& call) {
      call.trusted = trusted;
      call.dim = integer(dim, "dim");
      call.sizes = sizes_from(sizes);
    });
  });
  module.def("sum_grad", [](const GroupPtr& group, Object x, bool trusted) {
    return start(group, SumGrad, x, [&](Call& call) { call.trusted = trusted; });
  });
}

void bind_vocab(py::module_& module) {
  // Tells the other ranks that this one cannot make the call, and raises `error`. `x` says which
  // kind of device the call was for.
  module.def("refuse", [](const GroupPtr& group, const py::object& error, Object x) {
    const bool is_tensor = THPVariable_CheckExact(x.ptr());
    return start(group, Collective::AllReduce, is_tensor ? x : py::none(), [&](Call&) {
      PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
      throw py::error_already_set();
    });
  });
  module.def("checksum", checksum_of, WithoutGil());
  module.def(
      "discover_sizes",
      [](const GroupPtr& group, int64_t length, const Caller& caller) {
        Call call = call_from(caller);
        call.x = at::empty({length, 0}, at::kByte);  // a header and no payload
        return collective(group, std::move(call)).sizes;
      },
      WithoutGil());
  using Options = std::tuple<int64_t, double, double, bool, bool>;
  module.def(
      "log_probs",
      [](const GroupPtr& group, const at::Tensor& logits, const at::Tensor& index,
         const std::optional<at::Tensor>& weight, const Options& options, const Caller& caller) {
        const LogProbs result =
            sharded_log_probs(group, logits, index, weight.value_or(at::Tensor()),
                              std::make_from_tuple<RowOptions>(options), call_from(caller));
        return std::tuple(result.picked, result.lse, result.entropy, result.weighted, result.max,
                          result.log_sum, result.weight_sum);
      },
      WithoutGil());
  module.def(
      "log_probs_gradient",
      [](const at::Tensor& logits, const at::Tensor& index, const std::optional<at::Tensor>& weight,
         const Options& options, const std::array<at::Tensor, 4>& kept, const Tensors& grads,
         bool in_place) {
        const at::NoGradGuard first_order;
        return log_probs_gradient(nullptr, logits, index, weight.value_or(at::Tensor()),
                                  std::make_from_tuple<RowOptions>(options),
                                  {{}, {}, kept[0], {}, kept[1], kept[2], kept[3]}, grads,
                                  in_place);
      },
      WithoutGil());
}

// Any collective by its name, for a function that is built on it. `phase` is None where autograd is
// to record it, and for a registered operator says what it is a part of.
void bind_by_name(py::module_& module) {
  module.def("collective", [](const GroupPtr& group, std::string_view name, Object x,
                              std::array<int64_t, 3> dims_and_root, Object sizes, Object recv_sizes,
                              Object op, Object grad, const Caller& caller, Object phase) {
    auto which = Collective::AllGather;
    while (name != collective_name(which)) {
      TORCH_CHECK_VALUE(which != Collective::SumGrad, "there is no collective called ", name);
      which = static_cast<Collective>(static_cast<int>(which) + 1);
    }
    const auto read = [&](Call& call) {
      std::tie(call.caller, call.settings, call.checksum) = caller;
      std::tie(call.dim, call.cat_dim, call.root) = std::tuple_cat(dims_and_root);
      call.sizes = sizes_from(sizes);
      call.recv_sizes = sizes_from(recv_sizes, "recv_sizes");
      call.op = op_from(op);
      call.grad = grad_from(grad);
      if (!phase.is_none()) call.has_backward = says(phase, "forward");
      if (says(phase, "backward")) {
        call.undoes = kSomeCall;
        call.trusted = which == Collective::Split;
      }
    };
    return start(group, which, x, read, /*with_sizes=*/true);
  });
}

void bind_sharded(py::module_& module) {
  module.def(
      "exchange",
      [](const GroupPtr& group, const at::Tensor& x, Sizes sizes, Sizes recv_sizes,
         const Caller& caller) {
        Call call = call_from(caller);
        call.collective = Collective::AllToAll;
        call.x = x;
        call.sizes = std::move(sizes);
        call.recv_sizes = std::move(recv_sizes);
        return collective(group, std::move(call)).tensor;
      },
      WithoutGil());
  // Every rank's numbers, of which each has as many.
  module.def("share", [](const GroupPtr& group, const Sizes& numbers, const Caller& caller) {
    at::Tensor all;
    {
      const py::gil_scoped_release without_gil;
      Call call = call_from(caller);
      call.origin = 0;  // these numbers are about the call, and no part of a tensor
      call.x = new_output({1, std::ssize(numbers)}, at::kLong, at::kCPU);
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
  });
}

void bind_devices(py::module_& module) {
  module.def("devices_scatter",
             [](Object x, const std::vector<at::Device>& to, Object sizes, Object dim,
                const std::vector<std::optional<c10::Stream>>& streams) {
               const at::Tensor whole = plain_tensor(x, "x");
               const auto lengths = sizes_from(sizes);
               const int64_t along = integer(dim, "dim");
               const py::gil_scoped_release without_gil;
               return devices::scatter(whole, to, lengths, along, streams);
             });
  module.def("devices_gather", [](const py::list& objects, at::Device to, Object dim) {
    Tensors tensors;
    for (const Object object : objects) tensors.push_back(plain_tensor(object, "tensors[i]"));
    const int64_t along = integer(dim, "dim");
    const py::gil_scoped_release without_gil;
    return devices::gather(tensors, to, along);
  });
}

}  // namespace

void bind_collectives(py::module_& module) {
  bind_comm(module);
  bind_vocab(module);
  bind_by_name(module);
  bind_sharded(module);
  bind_devices(module);
}

}  // namespace anyshard::bindings
