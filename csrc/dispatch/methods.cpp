#include "dispatch/methods.h"

#include "dispatch/executor.h"
#include "dispatch/labels.h"

namespace anyshard::dispatch {
namespace {

// Shortcuts are made once and stay in their class, so they never let go of what they hold.
struct Shortcut {
  PyObject base;
  vectorcallfunc vectorcall;
  PyObject* inherited;
  PyObject* func;
};

Shortcut& as_shortcut(PyObject* object) { return *reinterpret_cast<Shortcut*>(object); }

bool may_skip_torch(PyObject* self) {
  return is_sharded(self) && rules_are_on() && !at::impl::torch_function_mode_enabled();
}

PyObject* call_method(PyObject* self, PyObject* const* values, size_t flags, PyObject* names) {
  const Shortcut& method = as_shortcut(self);
  const size_t positional = PyVectorcall_NARGS(flags);
  if (positional > 0 && may_skip_torch(values[0])) {
    PyObject* result =
        to_python([&] { return execute_if_known(method.func, values, positional, names); });
    if (result != nullptr || PyErr_Occurred() != nullptr) return result;
  }
  return PyObject_Vectorcall(method.inherited, values, flags, names);
}

PyObject* bind_method(PyObject* self, PyObject* instance, PyObject* /*owner*/) {
  return instance == nullptr ? Py_NewRef(as_shortcut(self).inherited)
                             : PyMethod_New(self, instance);
}

PyObject* get_property(PyObject* self, PyObject* instance, PyObject* owner) {
  const Shortcut& property = as_shortcut(self);
  if (instance != nullptr && may_skip_torch(instance)) {
    PyObject* result =
        to_python([&] { return execute_if_known(property.func, &instance, 1, nullptr); });
    if (result != nullptr || PyErr_Occurred() != nullptr) return result;
  }
  return Py_TYPE(property.inherited)->tp_descr_get(property.inherited, instance, owner);
}

int set_property(PyObject* self, PyObject* instance, PyObject* value) {
  PyObject* inherited = as_shortcut(self).inherited;
  return Py_TYPE(inherited)->tp_descr_set(inherited, instance, value);
}

// So that `x.view.__name__` and its like are what they were.
PyObject* get_attribute(PyObject* self, PyObject* name) {
  PyObject* own = PyObject_GenericGetAttr(self, name);
  if (own != nullptr) return own;
  PyErr_Clear();
  return PyObject_GetAttr(as_shortcut(self).inherited, name);
}

PyTypeObject* new_shortcut_type(bool is_property) {
  auto* type = new PyTypeObject{PyVarObject_HEAD_INIT(nullptr, 0)};
  type->tp_name = is_property ? "anyshard._C.PropertyShortcut" : "anyshard._C.MethodShortcut";
  type->tp_basicsize = sizeof(Shortcut);
  type->tp_flags = Py_TPFLAGS_DEFAULT;
  type->tp_getattro = get_attribute;
  type->tp_descr_get = is_property ? get_property : bind_method;
  if (is_property) {
    type->tp_descr_set = set_property;
  } else {
    // With the second flag, `x.view(...)` makes no bound method.
    type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR;
    type->tp_vectorcall_offset = offsetof(Shortcut, vectorcall);
    type->tp_call = PyVectorcall_Call;
  }
  if (PyType_Ready(type) != 0) throw py::error_already_set();
  return type;
}

py::object from_torch(std::span<PyObject* const> given, PyObject* keywords) {
  std::array<PyObject*, 4> parameters{};  // func, types, args, kwargs
  const size_t named = keywords != nullptr ? items_of(keywords).size() : 0;
  TORCH_CHECK_TYPE(given.size() - named >= 2 && given.size() <= 4,
                   "__torch_function__ takes func, types, args and kwargs");
  for (size_t i = 0; i < given.size(); ++i) {
    if (i + named < given.size()) {
      parameters[i] = given[i];
    } else {
      PyObject* name = items_of(keywords)[i + named - given.size()];
      parameters[PyUnicode_CompareWithASCIIString(name, "args") == 0 ? 2 : 3] = given[i];
    }
  }
  const py::tuple args = parameters[2] != nullptr
                             ? py::tuple(py::reinterpret_borrow<py::object>(parameters[2]))
                             : py::tuple();
  const auto positional = items_of(args.ptr());
  if (parameters[3] == nullptr || PyObject_IsTrue(parameters[3]) != 1) {
    return execute(parameters[0], positional.data(), positional.size(), nullptr);
  }
  const py::dict kwargs(py::reinterpret_borrow<py::object>(parameters[3]));
  c10::SmallVector<PyObject*, 12> values(positional.begin(), positional.end());
  const py::tuple names(kwargs.size());
  for (const auto& [name, value] : kwargs) {
    names[values.size() - positional.size()] = name;
    values.push_back(value.ptr());
  }
  return execute(parameters[0], values.data(), positional.size(), names.ptr());
}

template <py::object (*kBody)(std::span<PyObject* const>, PyObject*)>
py::object native_function(const char* name) {
  constexpr auto call = [](PyObject* /*module*/, PyObject* const* values, Py_ssize_t positional,
                           PyObject* names) {
    const size_t count = positional + (names != nullptr ? PyTuple_GET_SIZE(names) : 0);
    return to_python([=] { return kBody({values, count}, names); });
  };
  static PyMethodDef method{name,
                            reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(+call)),
                            METH_FASTCALL | METH_KEYWORDS, nullptr};
  return owned(PyCFunction_New(&method, nullptr));
}

py::object from_anyshard(std::span<PyObject* const> given, PyObject* names) {
  const size_t positional = given.size() - (names != nullptr ? items_of(names).size() : 0);
  TORCH_CHECK_TYPE(positional > 0, "dispatch takes the function first");
  return execute(given[0], given.data() + 1, positional - 1, names);
}

}  // namespace

py::object torch_function() { return native_function<from_torch>("__torch_function__"); }

py::object dispatch_function() { return native_function<from_anyshard>("dispatch"); }

py::object shortcut(py::object inherited, py::object func) {
  static PyTypeObject* const method_type = new_shortcut_type(false);
  static PyTypeObject* const property_type = new_shortcut_type(true);
  const bool is_property = Py_IS_TYPE(inherited.ptr(), &PyGetSetDescr_Type);
  py::object result = owned(PyType_GenericAlloc(is_property ? property_type : method_type, 0));
  Shortcut& fields = as_shortcut(result.ptr());
  fields.vectorcall = call_method;
  fields.inherited = inherited.release().ptr();
  fields.func = func.release().ptr();
  return result;
}

}  // namespace anyshard::dispatch
