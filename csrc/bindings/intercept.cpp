// Some of torch's native functions never consult __torch_function__, and would take a
// ShardedTensor's piece for the whole. This hands such calls to Python first.
//
// Each function stays the same object, and only its call slot changes. A wrapper in its place would
// miss `from torch import tensor`, and break the tables of torch.compile, TorchScript and
// torch.device, which know these functions by identity.
#include <ATen/Operators.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/library.h>

#include <span>
#include <unordered_map>

#include "bindings/bindings.h"

namespace anyshard::bindings {
namespace {

PyTypeObject* watched = nullptr;  // ShardedTensor
PyObject* read_number = nullptr;

// A list counts only if it starts with a tensor or a list, so that a list of numbers costs nothing.
bool holds_watched(PyObject* object, int depth = 0) {
  if (Py_TYPE(object) == watched) return true;
  if (depth == 2 || !(PyList_Check(object) || PyTuple_Check(object))) return false;
  const std::span items(PySequence_Fast_ITEMS(object), PySequence_Fast_GET_SIZE(object));
  return !items.empty() && (THPVariable_Check(items[0]) || PyList_Check(items[0])) &&
         std::ranges::any_of(items, [&](PyObject* item) { return holds_watched(item, depth + 1); });
}

struct Diversion {
  vectorcallfunc original;  // null where calls went through tp_call
  py::handle handler;
};

auto& diversions() {
  static auto* const map = new std::unordered_map<PyObject*, Diversion>;
  return *map;
}

PyObject* diverted_call(PyObject* callable, PyObject* const* values, size_t flags, PyObject* keys) {
  try {
    const auto [original, handler] = diversions().at(callable);
    const size_t count = PyVectorcall_NARGS(flags);
    const std::span all(values, count + (keys != nullptr ? PyTuple_GET_SIZE(keys) : 0));
    if (std::ranges::any_of(all, [](PyObject* x) { return holds_watched(x); }) && rules_are_on()) {
      PyObject* result = PyObject_Vectorcall(handler.ptr(), values, count, keys);
      if (result != Py_NotImplemented) return result;
      Py_DECREF(result);
    }
    if (original != nullptr) return original(callable, values, flags, keys);
    const py::tuple args(count);
    const py::dict kwargs;
    for (size_t i = 0; i < count; ++i) args[i] = py::handle(all[i]);
    for (size_t i = count; i < all.size(); ++i)
      kwargs[PyTuple_GET_ITEM(keys, i - count)] = py::handle(all[i]);
    return Py_TYPE(callable)->tp_call(callable, args.ptr(), keys != nullptr ? kwargs.ptr() : keys);
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  }
}

// A bound method is a new object that calls its C function directly, and tells it nothing of which
// method it is. So each intercepted method needs a C function of its own, and `kNumber` makes them.
template <int kNumber = 0>
void intercept_method(PyMethodDef& method, py::object handler) {
  static PyCFunctionWithKeywords original = nullptr;
  static py::handle diverted;
  if (original != nullptr) {
    if constexpr (kNumber < 4) return intercept_method<kNumber + 1>(method, std::move(handler));
    TORCH_CHECK(false, "too many methods are intercepted");
  }
  TORCH_CHECK_TYPE((method.ml_flags & ~METH_COEXIST) == (METH_VARARGS | METH_KEYWORDS),
                   "cannot intercept ", method.ml_name);
  original =
      reinterpret_cast<PyCFunctionWithKeywords>(reinterpret_cast<void (*)()>(method.ml_meth));
  diverted = handler.release();
  const PyCFunctionWithKeywords call = [](PyObject* self, PyObject* args, PyObject* kwargs) {
    bool sharded = holds_watched(self) || holds_watched(args);
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; kwargs != nullptr && PyDict_Next(kwargs, &at, nullptr, &value) != 0;)
      sharded = sharded || holds_watched(value);
    if (sharded && rules_are_on()) {
      const auto bound = py::reinterpret_steal<py::object>(PyMethod_New(diverted.ptr(), self));
      PyObject* result = bound ? PyObject_Call(bound.ptr(), args, kwargs) : nullptr;
      if (result != Py_NotImplemented) return result;
      Py_DECREF(result);
    }
    return original(self, args, kwargs);
  };
  method.ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call));
}

// The setters of `data` and `grad` look for __torch_function__ on the tensor, but not on the value.
void intercept_setter(PyGetSetDef& attribute, py::object handler) {
  struct Setter {
    setter original;
    py::handle handler;
  };
  TORCH_CHECK_TYPE(attribute.closure == nullptr, "cannot intercept ", attribute.name);
  attribute.closure = new Setter{attribute.set, handler.release()};
  attribute.set = [](PyObject* self, PyObject* value, void* closure) {
    const auto [original, diverted] = *static_cast<Setter*>(closure);
    if (value != nullptr && Py_TYPE(value) == watched && Py_TYPE(self) != watched &&
        rules_are_on()) {
      const auto result = py::reinterpret_steal<py::object>(
          PyObject_CallFunctionObjArgs(diverted.ptr(), self, value, nullptr));
      if (result.ptr() != Py_NotImplemented) return result ? 0 : -1;
    }
    return original(self, value, nullptr);
  };
}

// `callable` is a native function, method or attribute, or a class. `handler` gets the arguments of
// each call that has a ShardedTensor among them, and gives its result, or NotImplemented to let it
// go on.
void intercept(py::object callable, py::object handler) {
  if (Py_IS_TYPE(callable.ptr(), &PyMethodDescr_Type)) {
    intercept_method(*reinterpret_cast<PyMethodDescrObject*>(callable.ptr())->d_method,
                     std::move(handler));
    return;
  }
  if (Py_IS_TYPE(callable.ptr(), &PyGetSetDescr_Type)) {
    intercept_setter(*reinterpret_cast<PyGetSetDescrObject*>(callable.ptr())->d_getset,
                     std::move(handler));
    return;
  }
  PyTypeObject* kind = Py_TYPE(callable.ptr());
  TORCH_CHECK_TYPE(kind->tp_vectorcall_offset > 0, "cannot intercept a ", kind->tp_name);
  kind->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;  // Python 3.11 leaves it off a metaclass
  if (PyCFunction_Check(callable.ptr())) {
    // In hot code, Python skips the slot of a function whose flags are exactly those of a fast
    // call. This flag means nothing else here.
    reinterpret_cast<PyCFunctionObject*>(callable.ptr())->m_ml->ml_flags |= METH_COEXIST;
  }
  auto* slot = reinterpret_cast<vectorcallfunc*>(reinterpret_cast<char*>(callable.ptr()) +
                                                 kind->tp_vectorcall_offset);
  diversions().try_emplace(callable.release().ptr(), *slot, handler.release());
  *slot = diverted_call;
}

// Wherever torch takes a tensor for a number, as in torch.arange(n) or alpha=p, it calls this
// operator from C++.
at::Scalar number_of(c10::DispatchKeySet keys, const at::Tensor& x) {
  PyObject* object = x.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  if (object != nullptr && Py_TYPE(object) == watched) {
    const py::gil_scoped_acquire gil;
    const auto whole = py::reinterpret_steal<py::object>(PyObject_CallOneArg(read_number, object));
    if (!whole) throw_python_error();
    if (!whole.is_none()) return THPVariable_Unpack(whole.ptr()).item();
  }
  const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  return at::_ops::_local_scalar_dense::redispatch(keys & below, x);
}

}  // namespace

void bind_intercept(py::module_& module) {
  // `whole_of(x)` gives the plain tensor whose number stands for x, or None to read x's piece.
  module.def("watch", [](py::type kind, py::object whole_of) {
    watched = reinterpret_cast<PyTypeObject*>(kind.release().ptr());
    read_number = whole_of.release().ptr();
    static auto* const library = new torch::Library(
        torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
    library->impl("_local_scalar_dense", TORCH_FN(number_of));
  });
  module.def("intercept", intercept);
}

}  // namespace anyshard::bindings
