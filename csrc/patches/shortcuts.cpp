#include "patches/shortcuts.h"

#include <c10/util/flat_hash_map.h>

#include "dispatch/executor.h"
#include "dispatch/labels.h"
#include "dispatch/steps.h"
#include "patches/intercept.h"

namespace anyshard::dispatch {
namespace {

bool may_skip_torch() {
  return skips_parsing && rules_are_on() && !is_within_dispatcher() &&
         !at::impl::torch_function_mode_enabled();
}

// Runs the call from the cache of steps if it is known there, and otherwise through `inherited`.
template <class Inherited>
PyObject* known_or(KnownFunction& func, std::span<PyObject* const> positional, PyObject* names,
                   Inherited inherited) {
  const auto holds = [](PyObject* x) { return holds_sharded(x); };
  if (std::ranges::none_of(positional, holds) || !may_skip_torch()) return inherited();
  PyObject* result = to_python(
      [&] { return execute_if_known(func, positional.data(), positional.size(), names); });
  return result != nullptr || PyErr_Occurred() != nullptr ? result : inherited();
}

// Shortcuts live as long as their class, so they never release their references.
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

}  // namespace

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
