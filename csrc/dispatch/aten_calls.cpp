#include "dispatch/aten_calls.h"

#include <ATen/ATen.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <pybind11/stl.h>

#include "kernels/decoding.h"

namespace anyshard::dispatch {
namespace {

using Pieces = std::span<const at::Tensor* const>;

// The name of a function that the table of rules has a row for. Otherwise empty.
std::string aten_name(py::handle function) {
  return hooks().rules.contains(function) ? function.attr("__name__").cast<std::string>() : "";
}

// One letter for each argument: a tensor, a list of tensors, an int, a float, None, a bool, a
// dtype, or "?". A keyword's name comes before its letter, as in "Ti keepdim=b".
std::string pattern_of(const Invocation& call) {
  const auto is_tensor = [](PyObject* x) { return THPVariable_CheckExact(x) || is_sharded(x); };
  std::string pattern;
  for (size_t i = 0; i < call.values.size(); ++i) {
    PyObject* x = call.values[i];
    if (i >= call.positional) {
      pattern.append(" ")
          .append(py::cast<std::string>(items_of(call.names)[i - call.positional]))
          .append("=");
    }
    pattern += is_tensor(x)                                                    ? 'T'
               : is_sequence(x) && std::ranges::all_of(items_of(x), is_tensor) ? 'L'
               : PyLong_CheckExact(x)                                          ? 'i'
               : PyFloat_CheckExact(x)                                         ? 'f'
               : x == Py_None                                                  ? 'N'
               : PyBool_Check(x)                                               ? 'b'
               : THPDtype_Check(x)                                             ? 'd'
                                                                               : '?';
  }
  return pattern;
}

// Autograd has nothing to record, and no mode, transform or autocast looks on. Inference mode and
// `run_aten_call` turn off autograd's own keys, which makes no difference.
bool is_unobserved(Pieces pieces) {
  if (at::GradMode::is_enabled()) return false;
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  const c10::DispatchKeySet own = c10::autograd_dispatch_keyset_with_ADInplaceOrView;
  return (keys.included_ | own) == (c10::default_included_set | own) &&
         (keys.excluded_ | own) == (c10::default_excluded_set | own) &&
         std::ranges::all_of(pieces, [](const at::Tensor* x) {
           return !at::isTensorSubclassLike(*x) && !x->_fw_grad(0).defined();
         });
}

template <class Other>
Step::AtenCall arithmetic(const std::string& name, const Other& other) {
  if (name == "add") return [=](Pieces x) { return x[0]->add(other(x)); };
  if (name == "sub") return [=](Pieces x) { return x[0]->sub(other(x)); };
  if (name == "mul") return [=](Pieces x) { return x[0]->mul(other(x)); };
  if (name == "pow") return [=](Pieces x) { return x[0]->pow(other(x)); };
  return nullptr;
}

Step::AtenCall as_the_user_called(const std::string& name, const Invocation& call) {
  const std::string pattern = pattern_of(call);
  const auto is = [&](const char* function, std::initializer_list<const char*> patterns) {
    return name == function && std::ranges::count(patterns, pattern) > 0;
  };
  const auto value = [&](size_t at) { return py::handle(call.values[at]); };
  if (is("linear", {"TT", "TTN", "TTT"})) {
    return [](Pieces x) {
      const at::Tensor bias = x.size() > 2 ? *x[2] : at::Tensor();
      return is_unobserved(x) ? linear_without_grad(*x[0], *x[1], bias)
                              : at::linear(*x[0], *x[1], bias);
    };
  }
  if (pattern == "TT") return arithmetic(name, [](Pieces x) -> const at::Tensor& { return *x[1]; });
  if (pattern == "Ti" || pattern == "Tf") {
    const at::Scalar number = pattern == "Ti" ? at::Scalar(value(1).cast<int64_t>())
                                              : at::Scalar(value(1).cast<double>());
    return arithmetic(name, [number](Pieces) -> const at::Scalar& { return number; });
  }
  if (is("neg", {"T"})) return [](Pieces x) { return x[0]->neg(); };
  if (is("rsqrt", {"T"})) return [](Pieces x) { return x[0]->rsqrt(); };
  if (is("silu", {"T inplace=b"}) && value(1).ptr() == Py_False) {
    return [](Pieces x) { return at::silu(*x[0]); };
  }
  if (is("to", {"Td"})) {
    return [dtype = value(1).cast<at::ScalarType>()](Pieces x) { return x[0]->to(dtype); };
  }
  if (is("mean", {"Tib", "Ti keepdim=b"})) {
    return [dim = value(1).cast<int64_t>(), keepdim = value(2).cast<bool>()](Pieces x) {
      return x[0]->mean(dim, keepdim);
    };
  }
  if (is("cat", {"Li", "L dim=i"})) {
    return [dim = value(1).cast<int64_t>()](Pieces x) {
      c10::SmallVector<at::Tensor, 4> tensors;
      for (const at::Tensor* each : x) tensors.push_back(*each);
      return at::cat(at::TensorList(tensors), dim);
    };
  }
  return nullptr;
}

// A direct call for an index that slices one dimension, or null. Rules write such an index as full
// slices, and one slice with explicit bounds.
Step::AtenCall one_slice(std::span<PyObject*> index) {
  Step::AtenCall found;
  for (int64_t dim = 0; dim < std::ssize(index); ++dim) {
    if (!PySlice_Check(index[dim])) return nullptr;
    if (reinterpret_cast<PySliceObject*>(index[dim])->stop == Py_None) continue;
    if (found) return nullptr;
    Py_ssize_t start = 0, stop = 0, step = 0;
    if (PySlice_Unpack(index[dim], &start, &stop, &step) != 0) throw py::error_already_set();
    found = [=](Pieces x) { return x[0]->slice(dim, start, stop, step); };
  }
  return found;
}

Step::AtenCall as_the_rule_wrote(const std::string& name, PyObject* argument) {
  if (!PyTuple_Check(argument)) return nullptr;
  if (name == "__getitem__") return one_slice(items_of(argument));
  if (name != "view" && name != "permute") return nullptr;
  const auto ints = py::cast<std::vector<int64_t>>(argument);
  if (name == "view") return [ints](Pieces x) { return x[0]->view(ints); };
  return [ints](Pieces x) { return x[0]->permute(ints); };
}

}  // namespace

at::Tensor run_aten_call(const Step& step, Pieces pieces) {
  // A view must pass through autograd's kernels. So must `linear` of a strided input, for which
  // torch picks its method by whether a view of the weight requires grad.
  const bool may_skip = !step.arguments && is_unobserved(pieces) &&
                        pieces[0]->layout() == at::kStrided && pieces[0]->is_contiguous();
  std::optional<at::AutoDispatchBelowADInplaceOrView> below_autograd;
  if (may_skip) below_autograd.emplace();
  return step.aten_call(pieces);
}

Step::AtenCall aten_call_for(const Invocation& call, const Step& step) {
  if (!call.is_cacheable ||
      !(step.kind == Kind::kNew || step.kind == Kind::kWhole || step.kind == Kind::kView)) {
    return nullptr;
  }
  const std::string name = aten_name(step.call ? step.call.ptr() : call.func);
  if (name.empty()) return nullptr;
  if (!step.arguments) return as_the_user_called(name, call);
  const auto arguments = items_of(step.arguments.ptr());
  return step.kind == Kind::kView && arguments.size() == 1 ? as_the_rule_wrote(name, arguments[0])
                                                           : nullptr;
}

}  // namespace anyshard::dispatch
