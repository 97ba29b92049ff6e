// What this folder needs of Python and of torch's Python layer. All of it needs the GIL.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <span>

#include "autograd/node.h"
#include "autograd/releases.h"
#include "kernels/tracers.h"
#include "layout/errors.h"

namespace anyshard::dispatch {

namespace py = pybind11;

// Whether a ShardedTensor stands for the whole. Otherwise it is its local piece.
inline bool rules_are_on() {
  return at::impl::PythonTorchFunctionTLS::get_disabled_state() == at::impl::ENABLED;
}

// Whether a `__torch_dispatch__` is running, such as a tracer's or a flop counter's. Its operator
// is already a local one, as in a backward, so any ShardedTensor that it handles stands for its
// piece.
inline bool is_within_dispatcher() {
  return c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::PythonTLSSnapshot);
}

// Within its scope, torch takes each ShardedTensor for its piece. Modes stay on.
class AsPieces {
 public:
  AsPieces() {
    if (were_on_) State::set_disabled_state(at::impl::SUBCLASSES_DISABLED);
  }
  AsPieces(const AsPieces&) = delete;
  AsPieces& operator=(const AsPieces&) = delete;
  ~AsPieces() {
    if (were_on_) State::set_disabled_state(at::impl::ENABLED);
  }

 private:
  using State = at::impl::PythonTorchFunctionTLS;
  bool were_on_ = rules_are_on();
};

// Throws unless a kernel or a collective can read the memory of `tensor`. Errors call it
// `argument`.
inline void check_dense(const at::Tensor& tensor, const char* argument) {
  TORCH_CHECK_TYPE(!tensor.key_set().has(c10::DispatchKey::Python) || is_traced(), argument,
                   " is of a class that wraps its data, but this function takes plain tensors");
  TORCH_CHECK_TYPE(tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
                   argument, " must be a dense tensor, not a sparse, nested or quantized one");
  TORCH_CHECK(tensor.has_storage() && !tensor.key_set().has_any(c10::functorch_transforms_ks) &&
                  !tensor.key_set().has(c10::DispatchKey::FuncTorchGradWrapper) &&
                  !tensor.key_set().has(c10::DispatchKey::Batched),
              "anyshard does not work under torch.func transforms or batched gradients");
  TORCH_CHECK_NOT_IMPLEMENTED(!tensor._fw_grad(0).defined(),
                              "anyshard has no forward-mode derivatives");
}

// Takes the result of a call into Python's C API, and throws its error.
inline py::object owned(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Throws Python's current error. Unlike pybind11's exception it can be restored more than once, as
// a handle's wait() needs, and torch's own bindings understand it.
[[noreturn]] inline void throw_python_error() {
  python_error error;
  error.persist();
  throw std::move(error);
}

// For a function that Python calls without pybind11: gives the result, or null with the error set.
template <class Body>
PyObject* to_python(Body body) {
  try {
    try {
      return body().release().ptr();
    } catch (const py::error_already_set&) {
      throw;
    } catch (...) {
      rethrow_for_torch();
      throw;
    }
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (...) {
    torch::translate_exception_to_python(std::current_exception());
  }
  return nullptr;
}

inline bool is_sequence(PyObject* object) { return PyTuple_Check(object) || PyList_Check(object); }

inline std::span<PyObject*> items_of(PyObject* sequence) {
  return {PySequence_Fast_ITEMS(sequence), static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence))};
}

// How many of a vectorcall's arguments are given by name. `names` may be null.
inline size_t count_named(PyObject* names) {
  return names != nullptr ? PyTuple_GET_SIZE(names) : 0;
}

}  // namespace anyshard::dispatch
