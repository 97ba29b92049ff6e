#include "bindings/bindings.h"

namespace anyshard::bindings {

at::Tensor plain_tensor(py::handle object, const char* argument) {
  const char* type = Py_TYPE(object.ptr())->tp_name;
  TORCH_CHECK_TYPE(THPVariable_Check(object.ptr()), argument, " must be a tensor, not ", type);
  const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
  if (!THPVariable_CheckExact(object.ptr())) {
    TORCH_CHECK_TYPE(
        !dispatch::rules_are_on() || !py::hasattr(py::type::handle_of(object), "to_local"),
        argument, " is a ", type, ", but this function takes plain tensors. Pass ", argument,
        ".to_local().");
    TORCH_CHECK_TYPE(!tensor.key_set().has(c10::DispatchKey::Python), argument, " is a ", type,
                     ", which wraps its data, but this function takes plain tensors");
  }
  TORCH_CHECK_TYPE(tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
                   argument, " must be a dense tensor, not a sparse, nested or quantized one");
  TORCH_CHECK(tensor.has_storage() && !tensor.key_set().has_any(c10::functorch_transforms_ks) &&
                  !tensor.key_set().has(c10::DispatchKey::FuncTorchGradWrapper) &&
                  !tensor.key_set().has(c10::DispatchKey::Batched),
              "anyshard does not work under torch.func transforms or batched gradients");
  TORCH_CHECK_NOT_IMPLEMENTED(!tensor._fw_grad(0).defined(),
                              "anyshard has no forward-mode derivatives");
  return tensor;
}

int64_t integer(py::handle object, const char* argument) {
  TORCH_CHECK_TYPE(PyIndex_Check(object.ptr()), argument, " must be an int, not ",
                   Py_TYPE(object.ptr())->tp_name);
  const int64_t value = PyNumber_AsSsize_t(object.ptr(), PyExc_ValueError);
  if (value == -1 && PyErr_Occurred() != nullptr) throw py::error_already_set();
  return value;
}

std::vector<int64_t> integers(py::handle object, const char* argument) {
  TORCH_CHECK_TYPE(py::isinstance<py::iterable>(object), argument,
                   " must be a sequence of ints, not ", Py_TYPE(object.ptr())->tp_name);
  std::vector<int64_t> values;
  for (const py::handle item : object) {
    TORCH_CHECK_TYPE(PyIndex_Check(item.ptr()), argument, " must hold ints, not ",
                     Py_TYPE(item.ptr())->tp_name);
    values.push_back(integer(item, argument));
  }
  return values;
}

std::optional<Sizes> sizes_from(py::handle object, const char* argument) {
  if (object.is_none()) return std::nullopt;
  return integers(object, argument);
}

}  // namespace anyshard::bindings
