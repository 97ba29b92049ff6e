#include "patches/intercept.h"

#include <ATen/Operators.h>
#include <torch/library.h>

#include <unordered_map>

#include "autograd/releases.h"
#include "dispatch/labels.h"

namespace anyshard::dispatch {
namespace {

PyObject* read_number = nullptr;

// Among the items of a tuple, or the values of a dict, which may be null.
bool any_holds_sharded(PyObject* tuple, PyObject* dict) {
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; dict != nullptr && PyDict_Next(dict, &at, nullptr, &value) != 0;) {
    if (holds_sharded(value)) return true;
  }
  return std::ranges::any_of(items_of(tuple), [](PyObject* x) { return holds_sharded(x); });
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
  const auto [original, handler] = diversions().at(callable);
  const size_t count = PyVectorcall_NARGS(flags);
  const std::span all(values, count + count_named(keys));
  if (std::ranges::any_of(all, [](PyObject* x) { return holds_sharded(x); }) && rules_are_on()) {
    PyObject* result = PyObject_Vectorcall(handler.ptr(), values, count, keys);
    if (result != Py_NotImplemented) return result;
    Py_DECREF(result);
  }
  return (original != nullptr ? original : call_with_tuple)(callable, values, flags, keys);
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
  original = function_cast<PyCFunctionWithKeywords>(method.ml_meth);
  diverted = handler.release();
  const PyCFunctionWithKeywords call = [](PyObject* self, PyObject* args, PyObject* kwargs) {
    if ((is_sharded(self) || any_holds_sharded(args, kwargs)) && rules_are_on()) {
      const auto bound = py::reinterpret_steal<py::object>(PyMethod_New(diverted.ptr(), self));
      PyObject* result = bound ? PyObject_Call(bound.ptr(), args, kwargs) : nullptr;
      if (result != Py_NotImplemented) return result;
      Py_DECREF(result);
    }
    return original(self, args, kwargs);
  };
  method.ml_meth = function_cast<PyCFunction>(call);
}

// A setter such as that of `grad` looks for __torch_function__ on the tensor, but not on the value.
void intercept_setter(PyGetSetDef& attribute, py::object handler) {
  struct Setter {
    setter original;
    py::handle handler;
  };
  TORCH_CHECK_TYPE(attribute.closure == nullptr, "cannot intercept ", attribute.name);
  attribute.closure = new Setter{attribute.set, handler.release()};
  attribute.set = [](PyObject* self, PyObject* value, void* closure) {
    const auto [original, diverted] = *static_cast<Setter*>(closure);
    if (value != nullptr && holds_sharded(value) && !is_sharded(self) && rules_are_on()) {
      const auto result = py::reinterpret_steal<py::object>(
          PyObject_CallFunctionObjArgs(diverted.ptr(), self, value, nullptr));
      if (result.ptr() != Py_NotImplemented) return result ? 0 : -1;
    }
    return original(self, value, nullptr);
  };
}

// Wherever torch takes a tensor for a number, as in torch.arange(n) or alpha=p, it calls this
// operator from C++.
at::Scalar number_of(c10::DispatchKeySet keys, const at::Tensor& x) {
  PyObject* object = x.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  if (object != nullptr && is_sharded(object)) {
    const py::gil_scoped_acquire gil;
    const auto whole = py::reinterpret_steal<py::object>(PyObject_CallOneArg(read_number, object));
    if (!whole) throw_python_error();
    if (!whole.is_none()) return THPVariable_Unpack(whole.ptr()).item();
  }
  const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  return at::_ops::_local_scalar_dense::redispatch(keys & below, x);
}

}  // namespace

bool holds_sharded(PyObject* object, int depth) {
  if (is_sharded(object)) return true;
  if (depth == 2 || !is_sequence(object)) return false;
  const auto items = items_of(object);
  return !items.empty() &&
         (items[0] == Py_None || THPVariable_Check(items[0]) || PyList_Check(items[0])) &&
         std::ranges::any_of(items, [&](PyObject* item) { return holds_sharded(item, depth + 1); });
}

PyObject* call_with_tuple(PyObject* callable, PyObject* const* values, size_t flags,
                          PyObject* keys) {
  return to_python([&] {
    const size_t count = PyVectorcall_NARGS(flags);
    const py::tuple args(count);
    for (size_t i = 0; i < count; ++i) PyTuple_SET_ITEM(args.ptr(), i, Py_NewRef(values[i]));
    const py::object kwargs = keys != nullptr ? py::dict() : py::object();
    for (size_t i = 0; kwargs && i < items_of(keys).size(); ++i) {
      kwargs[items_of(keys)[i]] = py::handle(values[count + i]);
    }
    return py::reinterpret_steal<py::object>(
        Py_TYPE(callable)->tp_call(callable, args.ptr(), kwargs.ptr()));
  });
}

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
    // Python's specialising interpreter bypasses the call slot of a function whose flags are
    // exactly those of a fast call. Adding a flag that means nothing here prevents that.
    reinterpret_cast<PyCFunctionObject*>(callable.ptr())->m_ml->ml_flags |= METH_COEXIST;
  }
  auto* slot = reinterpret_cast<vectorcallfunc*>(reinterpret_cast<char*>(callable.ptr()) +
                                                 kind->tp_vectorcall_offset);
  diversions().try_emplace(callable.release().ptr(), *slot, handler.release());
  *slot = diverted_call;
}

void watch_results(const py::object& class_method, py::object handler) {
  TORCH_CHECK_TYPE(Py_IS_TYPE(class_method.ptr(), &PyClassMethodDescr_Type),
                   "only a native class method can be watched");
  PyMethodDef& method = *reinterpret_cast<PyMethodDescrObject*>(class_method.ptr())->d_method;
  static const PyMethodDef original = method;
  static const py::handle watcher = handler.release();
  TORCH_CHECK(method.ml_meth == original.ml_meth && (method.ml_flags & METH_VARARGS) != 0,
              "cannot watch ", method.ml_name);
  constexpr auto call = [](PyObject* kind, PyObject* args, PyObject* kwargs) {
    return to_python([=] {
      py::object result = owned(call_method(original, kind, args, kwargs));
      const bool gives = PyTuple_Check(result.ptr()) ? any_holds_sharded(result.ptr(), nullptr)
                                                     : is_sharded(result);
      if ((gives || any_holds_sharded(args, kwargs)) && rules_are_on()) {
        watcher(py::handle(kind), py::handle(args),
                py::handle(kwargs != nullptr ? kwargs : Py_None), result);
      }
      return result;
    });
  };
  replace_method(method, call);
}

void replace_member(const py::type& kind, const char* name, const py::object& value) {
  auto* type = reinterpret_cast<PyTypeObject*>(kind.ptr());
  if (PyDict_SetItemString(type->tp_dict, name, value.ptr()) != 0) throw py::error_already_set();
  PyType_Modified(type);
}

void intercept_numbers(py::object whole_of) {
  read_number = whole_of.release().ptr();
  static auto* const library = new torch::Library(
      torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  library->impl("_local_scalar_dense", TORCH_FN(number_of));
}

}  // namespace anyshard::dispatch
