#include <torch/csrc/utils/python_symnode.h>

#include "bindings/bindings.h"
#include "dispatch/origins.h"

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
  }
  dispatch::check_dense(tensor, argument);
  return tensor;
}

at::Tensor tensor_with_data(py::handle object, const char* argument) {
  at::Tensor tensor = plain_tensor(object, argument);
  TORCH_CHECK(!tensor.is_meta(), argument, " is on the meta device, and has no data to exchange");
  return tensor;
}

int64_t integer(py::handle object, const char* argument) {
  TORCH_CHECK_TYPE(PyIndex_Check(object.ptr()), argument, " must be an int, not ",
                   Py_TYPE(object.ptr())->tp_name);
  const int64_t value = PyNumber_AsSsize_t(object.ptr(), PyExc_ValueError);
  if (value == -1 && PyErr_Occurred() != nullptr) throw py::error_already_set();
  return value;
}

c10::SymInt symbolic_integer(py::handle object, const char* argument) {
  return torch::is_symint(object) ? object.cast<c10::SymInt>() : integer(object, argument);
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

Link link_from(const GivenLink& given) {
  const auto& [group, caller, settings, shared] = given;
  return {group_from(group), caller, settings, shared, dispatch::current_origin()};
}

std::vector<Link> links_from(const std::vector<GivenLink>& given) {
  std::vector<Link> links;
  for (const GivenLink& each : given) links.push_back(link_from(each));
  return links;
}

Neighbours neighbours_from(const GivenNeighbours& given) {
  return given ? Neighbours{link_from(given->first), given->second} : Neighbours();
}

}  // namespace anyshard::bindings
