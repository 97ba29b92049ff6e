// Calls a native function with the arguments of a Python one, whose frame would be a fifth of a
// small collective. anyshard/_ranks/shortcut.py has the rest.
#include "bindings/bindings.h"

namespace anyshard::bindings {
namespace {

constexpr size_t kMostParameters = 12;

// It lives as long as the module, and so never frees what it refers to.
struct Shortcut {
  PyObject head;
  vectorcallfunc call;
  PyObject* function;
  PyObject* native;
  // Each of the function's parameters, the positional ones first: its name, its default or null,
  // and its place among the native function's.
  size_t count;
  size_t positional;
  std::array<PyObject*, kMostParameters> names;
  std::array<PyObject*, kMostParameters> defaults;
  std::array<size_t, kMostParameters> places;
  // The function itself is called while this entry of this dict is not False.
  PyObject* space;
  PyObject* flag;
};

// As they are within torch.compile, which must then get the function's.
bool frames_are_watched() {
  return _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) != _PyEval_EvalFrameDefault;
}

// Python interns the keywords of a call. Any other call, or a wrong one, is left to the function.
PyObject* call_shortcut(PyObject* callable, PyObject* const* values, size_t flags, PyObject* keys) {
  const auto& self = *reinterpret_cast<Shortcut*>(callable);
  const auto given = static_cast<size_t>(PyVectorcall_NARGS(flags));
  const auto keywords = keys != nullptr ? dispatch::items_of(keys) : std::span<PyObject*>();
  std::array<PyObject*, kMostParameters> arguments{};
  size_t used = 0;
  bool is_whole = given <= self.positional && !frames_are_watched() &&
                  PyDict_GetItem(self.space, self.flag) == Py_False;
  for (size_t i = 0; i < self.count && is_whole; ++i) {
    PyObject* value = self.defaults[i];
    if (i < given) {
      value = values[i];
    } else if (const auto key = std::ranges::find(keywords, self.names[i]); key != keywords.end()) {
      value = values[given + (key - keywords.begin())];
      ++used;
    }
    arguments[self.places[i]] = value;
    is_whole = value != nullptr;
  }
  if (!is_whole || used != keywords.size()) {
    return PyObject_Vectorcall(self.function, values, flags, keys);
  }
  return PyObject_Vectorcall(self.native, arguments.data(), self.count, nullptr);
}

}  // namespace

void bind_shortcut(py::module_& module) {
  static std::array slots{PyType_Slot{0, nullptr}};
  static PyType_Spec spec{"anyshard._C.Shortcut", sizeof(Shortcut), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots.data()};
  static const py::handle base = dispatch::owned(PyType_FromSpec(&spec)).release();
  module.attr("Shortcut") = base;

  // `parameters` has (name, place) or (name, place, default) for each.
  module.def("connect_shortcut", [](py::object object, py::object function, py::object native,
                                    const std::vector<py::tuple>& parameters, size_t positional,
                                    const std::pair<py::dict, py::str>& flag) {
    TORCH_CHECK(py::isinstance(object, base) && parameters.size() <= kMostParameters);
    const auto kept = [](py::object each) { return each.release().ptr(); };
    auto& self = *reinterpret_cast<Shortcut*>(kept(std::move(object)));
    self.call = call_shortcut;
    self.function = kept(std::move(function));
    self.native = kept(std::move(native));
    self.count = parameters.size();
    self.positional = positional;
    for (size_t i = 0; i < self.count; ++i) {
      self.names[i] = kept(parameters[i][0]);
      self.places[i] = parameters[i][1].cast<size_t>();
      self.defaults[i] = parameters[i].size() > 2 ? kept(parameters[i][2]) : nullptr;
    }
    self.space = kept(flag.first);
    self.flag = kept(flag.second);
    // Python 3.11 does not hand this down to a class defined in Python.
    self.head.ob_type->tp_vectorcall_offset = offsetof(Shortcut, call);
    self.head.ob_type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
  });
}

}  // namespace anyshard::bindings
