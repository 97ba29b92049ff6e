#include "dispatch/methods.h"

#include "dispatch/executor.h"

namespace anyshard::dispatch {
namespace {

py::object from_torch(std::span<PyObject* const> given, PyObject* keywords) {
  std::array<PyObject*, 4> parameters{};  // func, types, args, kwargs
  const size_t named = count_named(keywords);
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
  if (is_within_dispatcher()) {
    const AsPieces as_pieces;
    return owned(PyObject_Call(parameters[0], args.ptr(), is_given(3) ? parameters[3] : nullptr));
  }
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
    const size_t count = positional + count_named(names);
    return to_python([=] { return kBody({values, count}, names); });
  };
  static PyMethodDef method{name, function_cast<PyCFunction>(+call), METH_FASTCALL | METH_KEYWORDS,
                            nullptr};
  return owned(PyCFunction_New(&method, nullptr));
}

py::object from_anyshard(std::span<PyObject* const> given, PyObject* names) {
  const size_t positional = given.size() - count_named(names);
  TORCH_CHECK_TYPE(positional > 0, "dispatch takes the function first");
  return execute(given[0], given.data() + 1, positional - 1, names);
}

}  // namespace

py::object torch_function() { return native_function<from_torch>("__torch_function__"); }

py::object dispatch_function() { return native_function<from_anyshard>("dispatch"); }

}  // namespace anyshard::dispatch
