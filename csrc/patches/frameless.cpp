#include "patches/frameless.h"

namespace anyshard::dispatch {
namespace {

constexpr size_t kMostParameters = 12;

// It lives as long as the module, and so never frees what it refers to.
struct Frameless {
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
};

// True within torch.compile, which must then see the Python function.
bool frames_are_watched() {
  return _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) != _PyEval_EvalFrameDefault;
}

// Python interns the keywords of a call. Any other call, or a wrong one, is left to the function.
PyObject* call_frameless(PyObject* callable, PyObject* const* values, size_t flags,
                         PyObject* keys) {
  const auto& self = *reinterpret_cast<Frameless*>(callable);
  const auto given = static_cast<size_t>(PyVectorcall_NARGS(flags));
  const auto keywords = keys != nullptr ? items_of(keys) : std::span<PyObject*>();
  std::array<PyObject*, kMostParameters> arguments{};
  size_t used = 0;
  bool is_whole = given <= self.positional && !frames_are_watched();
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

py::object frameless_class() {
  static std::array slots{PyType_Slot{0, nullptr}};
  static PyType_Spec spec{"anyshard._C.Frameless", sizeof(Frameless), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots.data()};
  static const py::handle base = owned(PyType_FromSpec(&spec)).release();
  return py::reinterpret_borrow<py::object>(base);
}

void connect_frameless(py::object object, py::object function, py::object native,
                       const std::vector<py::tuple>& parameters, size_t positional) {
  TORCH_CHECK(py::isinstance(object, frameless_class()) && parameters.size() <= kMostParameters);
  const auto kept = [](py::object each) { return each.release().ptr(); };
  auto& self = *reinterpret_cast<Frameless*>(kept(std::move(object)));
  self.call = call_frameless;
  self.function = kept(std::move(function));
  self.native = kept(std::move(native));
  self.count = parameters.size();
  self.positional = positional;
  for (size_t i = 0; i < self.count; ++i) {
    self.names[i] = kept(parameters[i][0]);
    self.places[i] = parameters[i][1].cast<size_t>();
    self.defaults[i] = parameters[i].size() > 2 ? kept(parameters[i][2]) : nullptr;
  }
  // Python 3.11 does not inherit the vectorcall slot in a subclass that is defined in Python.
  self.head.ob_type->tp_vectorcall_offset = offsetof(Frameless, call);
  self.head.ob_type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
}

}  // namespace anyshard::dispatch
