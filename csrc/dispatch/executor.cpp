#include "dispatch/executor.h"

#include "autograd/aliases.h"
#include "autograd/empty_views.h"
#include "comm/handshake/pace.h"
#include "dispatch/aten_calls.h"
#include "dispatch/labels.h"
#include "dispatch/operands.h"
#include "dispatch/origins.h"
#include "dispatch/writes.h"

namespace anyshard::dispatch {
namespace {

std::pair<Way, PyObject*> rule_of(PyObject* func) {
  PyObject* rule = PyDict_GetItemWithError(hooks().rules.ptr(), func);
  if (rule == nullptr && PyErr_Occurred() != nullptr) throw py::error_already_set();
  if (rule == nullptr) return {Way::kStep, nullptr};
  return {static_cast<Way>(PyLong_AsLong(PyTuple_GET_ITEM(rule, 0))), PyTuple_GET_ITEM(rule, 1)};
}

const at::Tensor& tensor_of(py::handle object) { return THPVariable_Unpack(object.ptr()); }
py::object object_of(const at::Tensor& tensor) { return owned(THPVariable_Wrap(tensor)); }

// Calls callable([first,] *values). torch.compile would try to compile any Python function that
// starts while it is active, so those are called from one that it is told to leave alone.
py::object invoke(PyObject* callable, PyObject* first, std::span<PyObject* const> values,
                  PyObject* names) {
  const size_t positional = values.size() - count_named(names);
  const bool is_native = PyCFunction_Check(callable) || Py_IS_TYPE(callable, &PyMethodDescr_Type) ||
                         Py_IS_TYPE(callable, &PyWrapperDescr_Type);
  if (is_native && first == nullptr) {
    return owned(PyObject_Vectorcall(callable, values.data(), positional, names));
  }
  c10::SmallVector<PyObject*, 12> all{callable};
  if (first != nullptr) all.push_back(first);
  const size_t added = all.size();
  all.append(values.begin(), values.end());
  return owned(
      PyObject_Vectorcall(hooks().call_eagerly.ptr(), all.data(), positional + added, names));
}

py::object ask_piece(PyObject* func, std::span<PyObject* const> values, PyObject* names) {
  const AsPieces as_pieces;
  const size_t positional = values.size() - count_named(names);
  return owned(PyObject_Vectorcall(func, values.data(), positional, names));
}

bool share_memory(const at::Tensor& a, const at::Tensor& b) {
  return a.has_storage() && b.has_storage() && a.is_alias_of(b);
}

// An operation on up to this many elements keeps the GIL, since releasing it would take about as
// long as the operation.
constexpr int64_t kMostWithGil = 4096;

// One run of a step.
class Execution {
 public:
  Execution(const Invocation& call, const Step& step) : call_(call), step_(step) {}

  py::object run() {
    py::object result = step_.kind == Kind::kComposite ? make_call() : run_on_pieces();
    return step_.then ? invoke(step_.then.ptr(), result.ptr(), {}, nullptr) : result;
  }

 private:
  py::object run_on_pieces() {
    const AsPieces as_pieces;
    place_operands();
    c10::SmallVector<Step::Seen, 1> before;
    for (const size_t index : step_.written) {
      const at::Tensor& x = call_.operands[index].tensor();
      count_write(x);
      if (call_.operands[index].label)
        OriginScope::note_write(as_label(call_.operands[index].label));
      // If the base of a view has just gained a history, torch takes the view for a leaf and
      // refuses the write, until something asks for the view's history.
      if (wants_grad(x) && x.is_view()) std::ignore = x.grad_fn();
      if (step_.kind == Kind::kWhole) before.push_back(geometry_of(x));
    }
    py::object result = make_call();
    switch (step_.kind) {
      case Kind::kNew:
        return with_each_tensor(result,
                                [&](const py::object& y, size_t i) { return as_new(y, i); });
      case Kind::kWhole:
        relabel_reshaped(before);
        return with_each_tensor(result, [&](const py::object& y, size_t) { return as_whole(y); });
      case Kind::kView:
        keep_history_if_empty(tensor_of(result));
        label_view(result, result_spec(), call_.operands[0].object);
        break;
      case Kind::kWrite:
        if (!step_.result.is_none()) label(call_.operands[0].object, step_.result);
        break;
      default:
        break;
    }
    return result;
  }

  void place_operands() {
    for (const Step::Placed& placed : step_.placed) {
      const Operand& operand = call_.operands[placed.operand];
      py::object piece = operand.object;
      if (placed.route) {
        piece = object_of(prepared(operand, *placed.route));
      } else if (placed.needs_detaching) {
        piece = object_of(operand.tensor().detach());
      }
      // Torch refuses a write whose source overlaps its target in some ways, but only some ranks'
      // pieces would overlap. So copy such a source first.
      if (step_.kind == Kind::kWrite &&
          share_memory(tensor_of(piece), call_.operands[0].tensor())) {
        piece = object_of(tensor_of(piece).clone());
      }
      if (piece.is(operand.object)) continue;
      if (pieces_.empty()) {
        for (const Operand& each : call_.operands) pieces_.push_back(each.object);
      }
      pieces_[placed.operand] = std::move(piece);
    }
  }

  [[nodiscard]] const py::object& result_spec() const {
    return step_.result.is_none() ? call_.operands[0].spec() : step_.result;
  }

  [[nodiscard]] const py::object& piece(size_t operand) const {
    return pieces_.empty() ? call_.operands[operand].object : pieces_[operand];
  }

  [[nodiscard]] py::object make_aten_call() const {
    c10::SmallVector<const at::Tensor*, 4> tensors;
    bool is_small = true;
    for (size_t i = 0; i < call_.operands.size(); ++i) {
      const at::Tensor& x = *tensors.emplace_back(&tensor_of(piece(i)));
      is_small = is_small && x.is_cpu() && x.numel() <= kMostWithGil;
    }
    at::Tensor result;
    {
      std::optional<py::gil_scoped_release> without_gil;
      if (!is_small) without_gil.emplace();
      result = run_aten_call(step_, tensors);
    }
    return owned(THPVariable_Wrap(std::move(result)));
  }

  [[nodiscard]] py::object make_call() const {
    if (step_.aten_call) return make_aten_call();
    PyObject* callable = step_.call ? step_.call.ptr() : call_.func;
    c10::SmallVector<PyObject*, 8> values;
    if (step_.arguments) {
      for (const Step::Placed& placed : step_.placed) values.push_back(piece(placed.operand).ptr());
      for (size_t i = 0; step_.placed.empty() && i < call_.operands.size(); ++i) {
        values.push_back(piece(i).ptr());
      }
      for (PyObject* argument : items_of(step_.arguments.ptr())) values.push_back(argument);
      return invoke(callable, nullptr, {values.data(), values.size()}, nullptr);
    }
    if (pieces_.empty()) {
      PyObject* first = step_.kind == Kind::kComposite ? call_.func : nullptr;
      return invoke(callable, first, call_.values, call_.names);
    }
    Objects given;
    const py::object* next = pieces_.data();
    for (PyObject* value : call_.values) {
      values.push_back(given.emplace_back(substituted(value, next)).ptr());
    }
    return invoke(callable, nullptr, {values.data(), values.size()}, call_.names);
  }

  template <class Change>
  static py::object with_each_tensor(const py::object& result, Change change) {
    if (THPVariable_CheckExact(result.ptr())) return change(result, 0);
    Objects tensors;
    collect_tensors(result.ptr(), tensors);
    for (size_t i = 0; i < tensors.size(); ++i) tensors[i] = change(tensors[i], i);
    const py::object* next = tensors.data();
    return substituted(result.ptr(), next);
  }

  // A new tensor is contiguous on every rank, has memory of its own, and is no view to autograd.
  [[nodiscard]] py::object as_new(py::object result, size_t position) const {
    const at::Tensor& y = tensor_of(result);
    bool is_borrowed = false;
    for (const Operand& operand : call_.operands) {
      if (operand.label && operand.object.is(result)) return result;  // as from x.to(x.dtype)
      is_borrowed = is_borrowed || share_memory(y, operand.tensor());
    }
    for (const Step::Placed& placed : step_.placed) {  // a reduction may be a remembered one
      is_borrowed = is_borrowed || (placed.route && !placed.is_fresh &&
                                    share_memory(y, tensor_of(piece(placed.operand))));
    }
    if (is_borrowed) {
      result = object_of(y.clone(at::MemoryFormat::Contiguous));
    } else if (is_dense(y) && (!y.is_contiguous() || y.is_view())) {
      result = object_of(without_base(y.contiguous()));
    }
    PyObject* specs = result_spec().ptr();
    if (PyTuple_Check(specs)) {
      TORCH_CHECK(position < items_of(specs).size(), "a step has fewer specs than results");
      specs = items_of(specs)[position];
    }
    const bool is_read_off = PyCallable_Check(specs) != 0;
    label(result, is_read_off ? invoke(specs, result.ptr(), {}, nullptr)
                              : py::reinterpret_borrow<py::object>(specs));
    return result;
  }

  static bool is_dense(const at::Tensor& x) { return x.layout() == at::kStrided && !x.is_nested(); }

  static Step::Seen geometry_of(const at::Tensor& x) {
    if (!is_dense(x)) return {};
    return {at::DimVector(x.sizes()), at::DimVector(x.strides())};
  }

  static bool has_geometry(const at::Tensor& x, const Step::Seen& seen) {
    return is_dense(x) && x.sizes().equals(seen.sizes) && x.strides().equals(seen.strides);
  }

  // Updates the spec of a replicated tensor whose shape an operation such as t_() or resize_() has
  // changed.
  void relabel_reshaped(c10::ArrayRef<Step::Seen> before) const {
    for (size_t i = 0; i < before.size(); ++i) {
      const Operand& x = call_.operands[step_.written[i]];
      if (x.label && !has_geometry(x.tensor(), before[i])) {
        label(x.object, hooks().spec_of_whole(x.spec(), x.object));
      }
    }
  }

  // Labels a result of a call on replicas. Its shape may depend on the data, so the spec is taken
  // from the result itself.
  [[nodiscard]] py::object as_whole(py::object result) const {
    for (size_t i = 0; i < call_.operands.size(); ++i) {
      const Operand& operand = call_.operands[i];
      if (!operand.object.is(result)) continue;
      if (operand.label || std::ranges::count(step_.written, i) > 0) return result;
      result = object_of(operand.tensor().view_as(operand.tensor()));  // the user's stays plain
    }
    const at::Tensor& y = tensor_of(result);
    const auto* base = std::ranges::find_if(
        call_.operands, [&](const Operand& x) { return share_memory(y, x.tensor()); });
    const py::object spec = spec_of_whole(result);
    if (base != call_.operands.end() && base->label) {
      // If the base is a copy that stands for a view, so is any view of it.
      label_view(result, base->is_copy() ? hooks().spec_of_whole(base->spec(), result) : spec,
                 base->object);
      return result;
    }
    if (base != call_.operands.end()) hand_out(y);
    label(result, spec);
    return result;
  }

  [[nodiscard]] py::object spec_of_whole(const py::object& result) const {
    const at::Tensor& y = tensor_of(result);
    const auto known = std::ranges::find_if(
        step_.seen, [&](const Step::Seen& seen) { return has_geometry(y, seen); });
    if (known != step_.seen.end()) return known->spec;
    Step::Seen seen = geometry_of(y);
    seen.spec = hooks().spec_of_whole(step_.result, result);
    constexpr size_t kMostSeen = 4;
    if (is_dense(y) && step_.seen.size() < kMostSeen) step_.seen.push_back(seen);
    return seen.spec;
  }

  const Invocation& call_;
  const Step& step_;
  Objects pieces_;  // one for each operand, or none while each is its own piece
};

// Brings copies up to date, and under ANYSHARD_CHECK compares the replicas.
void before_reading(const Invocation& call) {
  if (!call.has_copy && !checks_every_call()) return;
  py::list operands;
  for (const Operand& operand : call.operands) {
    if (operand.is_read) operands.append(operand.object);
  }
  hooks().before_reading(py::handle(call.func), operands);
}

StepPtr step_for(const Invocation& call) {
  StepPtr step = cached_step(call);
  return step ? step : decided_step(call);
}

// Refreshing a copy may change its `requires_grad`, and so the call's key in the cache. This looks
// the call up again.
py::object run_after_refresh(const Invocation& stale) {
  const Invocation call(stale.func, stale.values.data(), stale.positional, stale.names);
  return Execution(call, *step_for(call)).run();
}

// The same call, with its arguments in the order and under the names that the step has.
py::object run_rebound(const Invocation& call, const Step& step) {
  c10::SmallVector<PyObject*, 8> values;
  for (PyObject* index : items_of(step.arguments.ptr())) {
    values.push_back(call.values[PyLong_AsSize_t(index)]);
  }
  const size_t named = items_of(step.result.ptr()).size();
  return execute(call.func, values.data(), values.size() - named,
                 named > 0 ? step.result.ptr() : nullptr);
}

py::object run_step(const Invocation& call, const Step& step) {
  if (step.kind == Kind::kConstant) return step.result;
  if (step.kind == Kind::kSame) return call.operands[0].object;
  if (step.kind == Kind::kRebind) return run_rebound(call, step);
  if (OriginScope::is_open()) return Execution(call, step).run();
  enter_trace();
  if (!step.tracking) return Execution(call, step).run();
  OriginScope scope(call, *step.tracking);
  before_reading(call);
  py::object result = call.has_copy ? run_after_refresh(call) : Execution(call, step).run();
  scope.stamp(result);
  return result;
}

std::span<PyObject* const> all_of(PyObject* const* values, size_t positional, PyObject* names) {
  return {values, positional + count_named(names)};
}

PyObject* trace_follower = nullptr;

}  // namespace

void follow_traces(py::object enter) { trace_follower = enter.release().ptr(); }

int64_t enter_trace() {
  if (recording != 0) return -recording;
  return is_traced() ? py::handle(trace_follower)().cast<int64_t>() : 0;
}

py::object execute(PyObject* func, PyObject* const* values, size_t positional, PyObject* names) {
  const auto [way, function] = rule_of(func);
  if (way == Way::kAsPiece) return ask_piece(func, all_of(values, positional, names), names);
  if (way == Way::kDirect) {
    const auto held = py::reinterpret_borrow<py::object>(function);  // it may replace its own rule
    return invoke(held.ptr(), func, all_of(values, positional, names), names);
  }
  const Invocation call(func, values, positional, names);
  return run_step(call, *step_for(call));
}

py::object execute_if_known(KnownFunction& known, PyObject* const* values, size_t positional,
                            PyObject* names) {
  PyObject* func = known.func;
  if (known.times_forgotten != times_forgotten()) {
    known.times_forgotten = times_forgotten();
    known.way = rule_of(func).first;
  }
  const Way way = known.way;
  if (way == Way::kAsPiece) return ask_piece(func, all_of(values, positional, names), names);
  if (way == Way::kDirect) return {};
  const Invocation call(func, values, positional, names);
  const StepPtr step = call.has_other_subclass ? nullptr : cached_step(call);
  return step ? run_step(call, *step) : py::object();
}

}  // namespace anyshard::dispatch
