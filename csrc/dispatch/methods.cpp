#include "dispatch/methods.h"

#include <c10/util/flat_hash_map.h>

#include "dispatch/executor.h"
#include "dispatch/intercept.h"
#include "dispatch/labels.h"

namespace anyshard::dispatch {
namespace {

bool may_skip_torch() { return rules_are_on() && !at::impl::torch_function_mode_enabled(); }

// Gives what the executor does, its error included, or else what `inherited` does.
template <class Inherited>
PyObject* known_or(KnownFunction& func, std::span<PyObject* const> positional, PyObject* names,
                   Inherited inherited) {
  const auto holds = [](PyObject* x) { return holds_sharded(x); };
  if (std::ranges::none_of(positional, holds) || !may_skip_torch()) return inherited();
  PyObject* result = to_python(
      [&] { return execute_if_known(func, positional.data(), positional.size(), names); });
  return result != nullptr || PyErr_Occurred() != nullptr ? result : inherited();
}

// Shortcuts are made once and stay in their class, so they never let go of what they hold.
struct Shortcut {
  PyObject* inherited;
  KnownFunction func;
};

auto& method_shortcuts() {
  static auto* const map = new ska::flat_hash_map<PyObject*, Shortcut>;
  return *map;
}

PyObject* call_method(PyObject* self, PyObject* const* values, size_t flags, PyObject* names) {
  Shortcut& method = method_shortcuts().find(self)->second;
  return known_or(method.func, {values, static_cast<size_t>(PyVectorcall_NARGS(flags))}, names,
                  [&] { return PyObject_Vectorcall(method.inherited, values, flags, names); });
}

// Torch.compile knows only Python's own kinds of descriptor. So this is a twin of the inherited
// one, with another call slot.
py::object method_shortcut(const Shortcut& shortcut) {
  const auto* inherited = reinterpret_cast<PyMethodDescrObject*>(shortcut.inherited);
  py::object twin = owned(PyDescr_NewMethod(PyDescr_TYPE(inherited), inherited->d_method));
  reinterpret_cast<PyMethodDescrObject*>(twin.ptr())->vectorcall = call_method;
  method_shortcuts().emplace(twin.inc_ref().ptr(), shortcut);
  return twin;
}

py::object property_shortcut(const Shortcut& shortcut) {
  const auto* inherited = reinterpret_cast<PyGetSetDescrObject*>(shortcut.inherited);
  auto* twin = new PyGetSetDef(*inherited->d_getset);
  twin->closure = new Shortcut(shortcut);
  twin->get = [](PyObject* self, void* closure) {
    Shortcut& own = *static_cast<Shortcut*>(closure);
    return known_or(own.func, {&self, 1}, nullptr, [&] {
      return Py_TYPE(own.inherited)->tp_descr_get(own.inherited, self, nullptr);
    });
  };
  twin->set = [](PyObject* self, PyObject* value, void* closure) {
    PyObject* original = static_cast<Shortcut*>(closure)->inherited;
    return Py_TYPE(original)->tp_descr_set(original, self, value);
  };
  return owned(PyDescr_NewGetSet(PyDescr_TYPE(inherited), twin));
}

// Only the class's slot changes. With a `__getitem__` of its own, Python would take a ShardedTensor
// for a sequence, which torch's tensors are not.
void shortcut_brackets(PyObject* func) {
  PyMappingMethods* slots =
      reinterpret_cast<PyTypeObject*>(hooks().sharded_class.ptr())->tp_as_mapping;
  static const binaryfunc inherited = slots->mp_subscript;
  static KnownFunction known_as{func};
  slots->mp_subscript = [](PyObject* self, PyObject* index) {
    const std::array values{self, index};
    return known_or(known_as, values, nullptr, [&] { return inherited(self, index); });
  };
}

auto& function_shortcuts() {
  static auto* const map = new ska::flat_hash_map<PyObject*, KnownFunction>;
  return *map;
}

PyObject* call_function(PyObject* self, PyObject* const* values, size_t flags, PyObject* names) {
  const std::span positional(values, PyVectorcall_NARGS(flags));
  return known_or(function_shortcuts().find(self)->second, positional, names,
                  [&] { return call_with_tuple(self, values, flags, names); });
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
  const auto is_given = [&](size_t at) {
    return parameters[at] != nullptr && parameters[at] != Py_None;
  };
  const py::tuple args =
      is_given(2) ? py::tuple(py::reinterpret_borrow<py::object>(parameters[2])) : py::tuple();
  const auto positional = items_of(args.ptr());
  if (!is_given(3)) return execute(parameters[0], positional.data(), positional.size(), nullptr);
  const py::dict kwargs(py::reinterpret_borrow<py::object>(parameters[3]));
  std::vector<PyObject*> values(positional.begin(), positional.end());
  const py::tuple names(kwargs.size());
  for (const auto& [name, value] : kwargs) {
    names[values.size() - positional.size()] = name;
    values.push_back(value.ptr());
  }
  return execute(parameters[0], values.data(), positional.size(),
                 kwargs.empty() ? nullptr : names.ptr());
}

template <py::object (*kBody)(std::span<PyObject* const>, PyObject*)>
py::object native_function(const char* name) {
  constexpr auto call = [](PyObject* /*module*/, PyObject* const* values, Py_ssize_t positional,
                           PyObject* names) {
    const size_t count = positional + (names != nullptr ? PyTuple_GET_SIZE(names) : 0);
    return to_python([=] { return kBody({values, count}, names); });
  };
  static PyMethodDef method{name, function_cast<PyCFunction>(+call), METH_FASTCALL | METH_KEYWORDS,
                            nullptr};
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

void add_function_shortcut(py::object func) {
  if (!PyCFunction_Check(func.ptr())) return;  // another library has wrapped it
  auto* native = reinterpret_cast<PyCFunctionObject*>(func.ptr());
  if (native->vectorcall != nullptr) return;  // only one that takes a tuple has this slot free
  function_shortcuts().emplace(func.ptr(), KnownFunction{func.inc_ref().ptr()});
  native->vectorcall = call_function;
}

void add_shortcut(const std::string& name, py::object func) {
  const py::object& kind = hooks().sharded_class;
  const Shortcut shortcut{py::object(kind.attr(name.c_str())).release().ptr(),
                          {func.release().ptr()}};
  if (name == "__getitem__") {
    shortcut_brackets(shortcut.func.func);
  } else if (Py_IS_TYPE(shortcut.inherited, &PyGetSetDescr_Type)) {
    kind.attr(name.c_str()) = property_shortcut(shortcut);
  } else if (Py_IS_TYPE(shortcut.inherited, &PyMethodDescr_Type)) {
    kind.attr(name.c_str()) = method_shortcut(shortcut);
  }
}

}  // namespace anyshard::dispatch
