#include "dispatch/invocation.h"

#include <ATen/autocast_mode.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Layout.h>
#include <torch/csrc/MemoryFormat.h>

#include "kernels/checksum.h"

namespace anyshard::dispatch {
namespace {

// A call with a longer key is not cached, which bounds the memory of an entry.
constexpr size_t kLongestKey = 512;

// What the next words of a key are.
enum Tag : uint8_t { kInt, kFloat, kText, kObject, kDevice, kTuple, kList, kSlice, kTensor };

uint64_t address_of(const void* object) { return reinterpret_cast<uintptr_t>(object); }

uint64_t word_of(at::Device device) {
  return (static_cast<uint64_t>(device.type()) << 8) | static_cast<uint8_t>(device.index());
}

// The values within a list, a tuple, a slice or a dict.
template <class Visit>
void for_each_item(PyObject* value, Visit visit) {
  if (is_sequence(value)) {
    for (PyObject* item : items_of(value)) visit(item);
  } else if (PySlice_Check(value)) {
    const auto* slice = reinterpret_cast<PySliceObject*>(value);
    for (PyObject* item : {slice->start, slice->stop, slice->step}) visit(item);
  } else if (PyDict_CheckExact(value)) {
    PyObject* item = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(value, &at, nullptr, &item) != 0;) visit(item);
  }
}

bool is_tensor(PyObject* value) {
  // Tensor and its subclasses are heap types, and most other arguments' are not.
  return is_sharded(value) ||
         (PyType_HasFeature(Py_TYPE(value), Py_TPFLAGS_HEAPTYPE) != 0 &&
          PyObject_TypeCheck(value, reinterpret_cast<PyTypeObject*>(THPVariableClass)) != 0);
}

// Limits the depth of recursion, so that a list that contains itself raises RecursionError.
struct Nesting {
  Nesting() {
    if (Py_EnterRecursiveCall(" in the arguments") != 0) throw py::error_already_set();
  }
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting() { Py_LeaveRecursiveCall(); }
};

}  // namespace

Invocation::Invocation(PyObject* func, PyObject* const* values, size_t positional, PyObject* names)
    : func(func),
      values(values, positional + count_named(names)),
      positional(positional),
      names(names) {
  // The excluded dispatch keys tell whether autocast is on for each device, and inference mode.
  const auto excluded = c10::impl::tls_local_dispatch_key_set().excluded_;
  key.append({excluded.raw_repr(),
              (positional << 1) | static_cast<uint64_t>(c10::GradMode::is_enabled())});
  const bool casts = !excluded.isSupersetOf(c10::autocast_dispatch_keyset);
  for (size_t i = 0; i < this->values.size(); ++i) {
    const uint64_t digest = options_digest;
    bool counts = true;
    if (i >= positional) {
      PyObject* name = PyTuple_GET_ITEM(names, i - positional);
      add_text(name);
      options_digest = digest;  // ranks may pass one argument by name or by position
      in_read_ = PyUnicode_CompareWithASCIIString(name, "out") != 0;
      counts = in_read_ && PyUnicode_CompareWithASCIIString(name, "device") != 0;
    }
    add(values[i]);
    if (!counts) options_digest = digest;  // a device's number differs between ranks
  }
  for (const Operand& x : casts ? c10::ArrayRef<Operand>(operands) : c10::ArrayRef<Operand>()) {
    const at::DeviceType device = x.tensor().device().type();
    if (at::autocast::is_autocast_available(device)) {
      key.push_back(static_cast<uint64_t>(at::autocast::get_autocast_dtype(device)));
    }
  }
  is_cacheable = is_cacheable && key.size() <= kLongestKey;
}

void Invocation::add_word(uint64_t tag, uint64_t word, bool is_same_on_all_ranks) {
  key.push_back(tag);
  key.push_back(word);
  options_digest = mixed(options_digest, is_same_on_all_ranks ? word : 0);
}

void Invocation::add_text(PyObject* value) {
  Py_ssize_t length = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value, &length);
  if (text == nullptr) throw py::error_already_set();
  key.append({kText, static_cast<uint64_t>(length)});
  const size_t first = key.size();
  key.resize(first + ((length + 7) / 8), 0);
  std::memcpy(key.data() + first, text, length);
  options_digest = checksum(text, length, options_digest);
}

void Invocation::add_tensor(PyObject* value) {
  const at::Tensor& x = THPVariable_Unpack(value);
  const Operand& operand = operands.emplace_back(
      Operand{py::reinterpret_borrow<py::object>(value),
              is_sharded(value) ? label_in(value) : py::object(), key.size() + 1, in_read_});
  has_copy = has_copy || operand.is_copy();
  const uint64_t facts = (word_of(x.device()) << 24) |
                         (static_cast<uint64_t>(x.scalar_type()) << 16) |
                         (x.requires_grad() ? 512 : 0) | (operand.is_copy() ? 256 : 0);
  key.push_back(facts | kTensor);
  key.push_back(operand.label ? address_of(operand.spec().ptr()) : address_of(Py_TYPE(value)));
  if (operand.label) {
    __builtin_prefetch(as_label(operand.label).memory.get());  // its origin is read next
    return;
  }
  has_other_subclass = has_other_subclass || !THPVariable_CheckExact(value);
  if (x.is_nested()) {
    is_cacheable = false;
    return;
  }
  key.push_back(x.dim());
  key.append(x.sizes().begin(), x.sizes().end());
}

void Invocation::add(PyObject* value) {
  if (PyLong_CheckExact(value)) {
    int overflow = 0;
    add_word(kInt, PyLong_AsLongLongAndOverflow(value, &overflow), true);
    is_cacheable = is_cacheable && overflow == 0;
  } else if (is_tensor(value)) {
    add_tensor(value);
  } else if (PyFloat_Check(value)) {
    add_word(kFloat, std::bit_cast<uint64_t>(numbers.emplace_back(PyFloat_AS_DOUBLE(value))),
             false);
  } else if (PyBool_Check(value)) {
    key.append({kObject, address_of(value)});
    options_digest = mixed(options_digest, value == Py_True ? 1 : 0);
  } else if (value == Py_None || value == Py_Ellipsis || THPDtype_Check(value) ||
             THPMemoryFormat_Check(value) || THPLayout_Check(value)) {
    add_word(kObject, address_of(value), false);  // these live as long as the process
  } else if (is_sequence(value) || PySlice_Check(value) || PyDict_CheckExact(value)) {
    const Nesting nesting;
    key.push_back(PySlice_Check(value) ? kSlice : PyList_Check(value) ? kList : kTuple);
    if (is_sequence(value)) key.push_back(items_of(value).size());
    is_cacheable = is_cacheable && !PyDict_CheckExact(value);
    for_each_item(value, [&](PyObject* item) { add(item); });
  } else if (PyUnicode_Check(value)) {
    add_text(value);
  } else if (THPDevice_Check(value)) {
    add_word(kDevice, word_of(reinterpret_cast<THPDevice*>(value)->device), false);
  } else if (py::type::handle_of(value).is(hooks().spec_class)) {
    add_word(kObject, address_of(value), false);
    given_specs.push_back(value);
  } else {
    add_word(kObject, 0, false);
    is_cacheable = false;
  }
}

py::tuple Invocation::args() const {
  py::tuple args(positional);
  for (size_t i = 0; i < positional; ++i) args[i] = py::handle(values[i]);
  return args;
}

py::dict Invocation::kwargs() const {
  py::dict kwargs;
  for (size_t i = positional; i < values.size(); ++i) {
    kwargs[PyTuple_GET_ITEM(names, i - positional)] = py::handle(values[i]);
  }
  return kwargs;
}

void collect_tensors(PyObject* value, Objects& tensors) {
  if (is_tensor(value)) return tensors.push_back(py::reinterpret_borrow<py::object>(value));
  const Nesting nesting;
  for_each_item(value, [&](PyObject* item) { collect_tensors(item, tensors); });
}

py::object substituted(PyObject* value, const py::object*& next) {
  if (is_tensor(value)) return *next++;
  Objects items;
  bool changed = false;
  for_each_item(value, [&](PyObject* item) {
    changed = items.emplace_back(substituted(item, next)).ptr() != item || changed;
  });
  if (!changed) return py::reinterpret_borrow<py::object>(value);
  if (PySlice_Check(value))
    return owned(PySlice_New(items[0].ptr(), items[1].ptr(), items[2].ptr()));
  if (PyDict_CheckExact(value)) {
    py::dict dict;
    const py::object* item = items.begin();
    for (const auto& entry : py::reinterpret_borrow<py::dict>(value)) dict[entry.first] = *item++;
    return dict;
  }
  py::tuple tuple(items.size());
  for (size_t i = 0; i < items.size(); ++i) tuple[i] = items[i];
  if (PyTuple_CheckExact(value)) return tuple;
  const py::handle kind = py::type::handle_of(value);
  const bool is_named_tuple = !PyList_CheckExact(value) && py::hasattr(kind, "_make");
  return is_named_tuple ? kind(*tuple) : kind(tuple);
}

}  // namespace anyshard::dispatch
