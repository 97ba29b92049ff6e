#include "layout/errors.h"

#include <torch/csrc/Exceptions.h>

#include "autograd/node.h"
#include "bindings/bindings.h"

namespace anyshard::bindings {
namespace {

// A peer's text may have been cut in the middle of a character.
void set_error(py::handle type, const std::string& message) {
  PyErr_SetObject(type.ptr(),
                  py::reinterpret_steal<py::object>(
                      PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "replace"))
                      .ptr());
}

// Sets Python's error for the exceptions that torch does not know, and rethrows the rest.
void translate(std::exception_ptr error) {  // NOLINT(performance-unnecessary-value-param)
  const auto ours = [](const char* name) -> py::object {
    return py::module_::import("anyshard._errors").attr(name);
  };
  try {
    if (error) std::rethrow_exception(error);
  } catch (const MismatchError& e) {
    set_error(ours("MismatchError"), e.what());
  } catch (const NoRuleError& e) {
    set_error(ours("NoRuleError"), e.what());
  } catch (const PeerError& e) {
    set_error(ours("PeerError"), e.what());
  } catch (const std::system_error& e) {
    set_error(PyExc_OSError, e.what());
  } catch (const std::invalid_argument& e) {
    set_error(PyExc_ValueError, e.what());
  } catch (const std::out_of_range& e) {
    set_error(PyExc_IndexError, e.what());
  }
}

}  // namespace

std::exception_ptr lasting_exception() {
  try {
    try {
      throw;
    } catch (py::error_already_set& error) {
      error.restore();
      dispatch::throw_python_error();
    }
  } catch (...) {
    return std::current_exception();
  }
}

void bind_errors(py::module_& /*module*/) {
  py::register_local_exception_translator(translate);
  // NOLINTNEXTLINE(performance-unnecessary-value-param)
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      if (error) std::rethrow_exception(error);
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(error);
    } catch (const python_error&) {
      torch::translate_exception_to_python(error);
    }
  });
  rethrow_for_torch = [] {
    const py::gil_scoped_acquire gil;
    try {
      translate(std::current_exception());
    } catch (py::error_already_set& error) {
      error.restore();
    }
    dispatch::throw_python_error();
  };
}

}  // namespace anyshard::bindings
