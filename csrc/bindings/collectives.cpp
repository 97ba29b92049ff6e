// The functions of anyshard.comm.
#include "autograd/collectives.h"

#include "bindings/bindings.h"
#include "comm/collectives/nest.h"
#include "comm/handshake/pace.h"
#include "dispatch/origins.h"

namespace anyshard::bindings {
namespace {

using Object = py::handle;

std::string repr_of(Object object) { return py::repr(object); }

Op op_from(Object object) {
  if (PyUnicode_Check(object.ptr())) return op_named(object.cast<std::string>());
  using c10d::ReduceOp;
  const bool is_member = py::isinstance<ReduceOp::RedOpType>(object);
  if (is_member || py::isinstance<ReduceOp>(object)) {
    const auto op = is_member ? object.cast<ReduceOp::RedOpType>() : object.cast<ReduceOp>().op_;
    if (op == ReduceOp::SUM) return Op::Sum;
    if (op == ReduceOp::AVG) return Op::Avg;
    if (op == ReduceOp::MAX) return Op::Max;
    if (op == ReduceOp::MIN) return Op::Min;
  }
  return op_named(repr_of(object));
}

Grad grad_from(Object object) {
  if (object.is_none()) return Grad::Unsaid;
  return grad_named(PyUnicode_Check(object.ptr()) ? object.cast<std::string>() : repr_of(object));
}

at::Tensor tensor_from(Object object, const char* argument) {
  return object.is_none() ? at::Tensor() : tensor_with_data(object, argument);
}

py::object nests(const char* function) {
  return py::module_::import("anyshard._ranks.nests").attr(function);
}

bool is_nest(Collective which, Object x) {
  if ((which != Collective::AllGather && which != Collective::Gather) || x.is_none() ||
      THPVariable_Check(x.ptr())) {
    return false;
  }
  return dispatch::is_sequence(x.ptr()) ||
         py::isinstance(x, py::module_::import("collections.abc").attr("Mapping"));
}

std::shared_ptr<const Nest> nest_from(Object x) {
  const auto [skeleton, names, leaves] =
      nests("flatten")(x).cast<std::tuple<std::string, std::vector<std::string>, py::list>>();
  Nest nest{skeleton, names};
  for (size_t i = 0; i < names.size(); ++i) {
    nest.leaves.push_back(tensor_from(leaves[i], names[i].c_str()));
  }
  return std::make_shared<const Nest>(std::move(nest));
}

// How a call's result is returned to Python: as a tensor, a list, a nest or a handle, with or
// without the sizes.
struct Form {
  Collective collective;
  bool with_sizes;
  py::object outline = py::none();  // of this rank's nest

  py::object operator()(const Result& result) const {
    if (result.skeleton) {
      const auto rebuilt = [&](const auto& leaves) {
        return nests("rebuild")(outline, *result.skeleton, leaves);
      };
      if (!with_sizes) return rebuilt(result.list);
      return py::make_tuple(rebuilt(result.list), rebuilt(result.leaf_sizes));
    }
    if (collective == Collective::AllGatherList) return py::cast(result.list);
    if (!with_sizes) return dispatch::owned(THPVariable_Wrap(result.tensor));
    return py::make_tuple(result.tensor,
                          collective == Collective::AllToAll ? result.recv_sizes : result.sizes);
  }
};

struct Handle {
  std::unique_ptr<Pending> pending;
  Form form;
};

// The arguments that most collectives have. Under a tracer, the lengths may be symbols.
struct Options {
  Object sizes = Py_None;
  Object recv_sizes = Py_None;
  bool with_sizes = false;
  bool async = false;
};

std::optional<SymSizes> symbolic_sizes_from(Object given, const char* argument) {
  if (given.is_none()) return std::nullopt;
  SymSizes sizes;
  for (const Object item : given) sizes.push_back(symbolic_integer(item, argument));
  return sizes;
}

py::object through_operator(const Link& link, const Call& call, const Options& options) {
  if (options.async) refuse_tracers("an asynchronous collective");
  SymCall symbolic = SymCall::of(call);
  symbolic.sizes = symbolic_sizes_from(options.sizes, "sizes");
  symbolic.recv_sizes = symbolic_sizes_from(options.recv_sizes, "recv_sizes");
  if (call.collective == Collective::AllGatherList)
    return py::cast(all_gather_list_by_operator(link, symbolic));
  at::Tensor result = call_operator(link, symbolic);
  if (call.out.defined()) {
    TORCH_CHECK_VALUE(
        call.out.sym_sizes().equals(result.sym_sizes()) && call.out.dtype() == result.dtype(),
        "`out` must be ", result.dtype(), " of shape ", result.sym_sizes());
    result = call.out.copy_(result);
  }
  if (!options.with_sizes) return py::cast(result);
  return py::make_tuple(result, symbolic.recv_sizes ? symbolic.recv_sizes : symbolic.sizes);
}

// `given` is a group, or a link: a tuple of a group and what its ranks must agree on. An argument
// that cannot be read is not raised here, because the other ranks have to hear of it first.
template <class Read>
py::object start(Object given, Collective which, Object x, Read read, const Options& options = {}) {
  const bool is_link = PyTuple_CheckExact(given.ptr()) && PyTuple_GET_SIZE(given.ptr()) == 4;
  const Link link = is_link
                        ? link_from(given.cast<GivenLink>())
                        : Link{.group = group_from(given), .origin = dispatch::current_origin()};
  const GroupPtr& group = link.group;
  const bool async = options.async, is_eager = !is_traced();
  Call call = is_link && is_eager ? link.call() : Call{.origin = link.origin};
  call.collective = which;
  Form form{which, options.with_sizes};
  try {
    if (is_nest(which, x)) {
      call.nest = nest_from(x);
      form.outline = nests("outline")(x);
    } else {
      call.x = tensor_from(x, "x");
    }
    if (is_eager) {
      call.recv_sizes = sizes_from(options.recv_sizes, "recv_sizes");
      call.sizes = sizes_from(options.sizes);
    }
    read(call);
  } catch (...) {
    if (is_traced_without_data()) throw;
    call.problem = lasting_exception();
  }
  if (!is_eager && !call.problem) return through_operator(link, call, options);
  // Torch takes the GIL when it drops the last C++ reference to a tensor that has a Python object.
  // Holding references here delays that until this thread has the GIL again anyway.
  const std::array held{call.x, call.out};
  const bool uses_accelerator =
      async && is_eager && learns_device(call) && at::getAccelerator() &&
      device_module_says(at::getAccelerator().value_or(at::kCPU), "is_initialized");
  std::unique_ptr<Pending> pending;
  Result result;
  {
    const py::gil_scoped_release without_gil;
    if (async && is_eager) {
      pending = std::make_unique<Pending>(group, std::move(call), uses_accelerator);
    } else {
      result = collective(group, std::move(call));
    }
  }
  return async ? py::cast(Handle{std::move(pending), std::move(form)}) : form(result);
}

template <class Argument>
Argument argument_from(PyObject* object) {
  if constexpr (std::is_same_v<Argument, bool>) {
    return object != Py_False && Object(object).cast<bool>();
  } else {
    return object;
  }
}

template <class Body, class... Arguments>
py::object call_with(std::span<PyObject* const> given, py::object (Body::*)(Arguments...) const) {
  TORCH_CHECK_TYPE(given.size() == sizeof...(Arguments), "this takes ", sizeof...(Arguments),
                   " arguments");
  return [&]<size_t... kAt>(std::index_sequence<kAt...>) {
    return Body()(argument_from<Arguments>(given[kAt])...);
  }(std::index_sequence_for<Arguments...>());
}

// As `module.def`, without pybind11's dispatcher, which would be a tenth of a small call. So no
// cast in the body may need a temporary, as an implicit conversion does.
template <class Body>
void define_fast(py::module_& module, const char* name, Body /*body*/) {
  const auto call = [](PyObject*, PyObject* const* given, Py_ssize_t count) {
    return dispatch::to_python(
        [&] { return call_with({given, static_cast<size_t>(count)}, &Body::operator()); });
  };
  static PyMethodDef method{name, function_cast<PyCFunction>(+call), METH_FASTCALL, nullptr};
  module.attr(name) =
      dispatch::owned(PyCFunction_NewEx(&method, nullptr, module.attr("__name__").ptr()));
}

}  // namespace

void bind_collectives(py::module_& module) {
  using enum Collective;
  py::class_<Handle>(module, "Handle")
      .def("is_completed", [](const Handle& handle) { return handle.pending->is_completed(); })
      .def("wait", [](const Handle& handle) {
        const Result& result = [&]() -> const Result& {
          const py::gil_scoped_release without_gil;
          return handle.pending->wait();
        }();
        return handle.form(result);
      });

  define_fast(module, "all_gather",
              [](Object group, Object x, Object dim, Object sizes, Object grad, Object out,
                 bool return_sizes, bool async) {
                const auto read = [&](Call& call) {
                  call.dim = integer(dim, "dim");
                  call.grad = grad_from(grad);
                  call.out = tensor_from(out, "out");
                };
                return start(group, AllGather, x, read, {sizes, Py_None, return_sizes, async});
              });
  module.def("all_gather_list", [](Object group, Object x, Object grad) {
    return start(group, AllGatherList, x, [&](Call& call) { call.grad = grad_from(grad); });
  });
  define_fast(module, "all_reduce",
              [](Object group, Object x, Object op, Object grad, Object out, bool async) {
                const auto read = [&](Call& call) {
                  call.op = op_from(op);
                  call.grad = grad_from(grad);
                  call.out = tensor_from(out, "out");
                };
                return start(group, AllReduce, x, read, {.async = async});
              });
  define_fast(
      module, "reduce_scatter",
      [](Object group, Object x, Object dim, Object sizes, Object op, Object out, bool async) {
        const auto read = [&](Call& call) {
          call.dim = integer(dim, "dim");
          call.op = op_from(op);
          call.out = tensor_from(out, "out");
        };
        return start(group, ReduceScatter, x, read, {.sizes = sizes, .async = async});
      });
  define_fast(module, "all_to_all",
              [](Object group, Object x, Object dim, Object cat_dim, Object sizes,
                 Object recv_sizes, Object out, bool return_sizes, bool async) {
                const auto read = [&](Call& call) {
                  call.dim = integer(dim, "dim");
                  if (!cat_dim.is_none()) call.cat_dim = integer(cat_dim, "cat_dim");
                  call.out = tensor_from(out, "out");
                };
                return start(group, AllToAll, x, read, {sizes, recv_sizes, return_sizes, async});
              });
  module.def("scatter", [](Object group, Object x, Object dim, Object sizes, Object root) {
    return start(group, Scatter, x,
                 [&](Call& call) {
                   call.dim = integer(dim, "dim");
                   call.root = integer(root, "group_src");
                 },
                 {sizes});
  });
  module.def("gather", [](Object group, Object x, Object dim, Object sizes, Object root) {
    return start(group, Gather, x,
                 [&](Call& call) {
                   call.dim = integer(dim, "dim");
                   call.root = integer(root, "group_dst");
                 },
                 {sizes});
  });
  module.def("broadcast", [](Object group, Object x, Object root, Object grad) {
    return start(group, Broadcast, x, [&](Call& call) {
      call.root = integer(root, "group_src");
      call.grad = grad_from(grad);
    });
  });
  module.def("split", [](Object group, Object x, Object dim, Object sizes, bool trusted) {
    return start(group, Split, x,
                 [&](Call& call) {
                   call.trusted = trusted;
                   call.dim = integer(dim, "dim");
                 },
                 {sizes});
  });
  module.def("sum_grad", [](Object group, Object x, bool trusted) {
    return start(group, SumGrad, x, [&](Call& call) { call.trusted = trusted; });
  });
  // Tells the other ranks that this one cannot make the call, and raises `error`.
  module.def("refuse", [](Object group, const py::object& error) {
    return start(group, AllReduce, py::none(), [&](Call&) {
      PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
      throw py::error_already_set();
    });
  });
}

}  // namespace anyshard::bindings
