// One call of a torch function on ShardedTensors: its tensors, and its key in the cache of steps.
#pragma once

#include <c10/util/SmallVector.h>

#include "dispatch/labels.h"

namespace anyshard::dispatch {

using Objects = c10::SmallVector<py::object, 6>;
using Key = c10::SmallVector<uint64_t, 48>;

struct Operand {
  py::object object;
  py::object label;     // null for a plain tensor
  size_t key_at = 0;    // where the key has its spec
  bool is_read = true;  // false for `out`

  [[nodiscard]] const at::Tensor& tensor() const { return THPVariable_Unpack(object.ptr()); }
  [[nodiscard]] const py::object& spec() const { return as_label(label).spec; }
  [[nodiscard]] bool is_copy() const { return label && as_label(label).is_copy; }
};

class Invocation {
 public:
  // The arguments are in Python's vectorcall form: positional ones, then those that `names` names.
  Invocation(PyObject* func, PyObject* const* values, size_t positional, PyObject* names);

  PyObject* func;
  std::span<PyObject* const> values;
  size_t positional;
  PyObject* names;  // a tuple, or null

  // All tensors, also those within lists, tuples, slices and dicts, in the order of `substituted`.
  c10::SmallVector<Operand, 6> operands;
  // All that a rule may depend on, but for `func`. Numbers count by type and bits, so 1, 1.0 and
  // True are three keys, and so are 0.0 and -0.0.
  Key key;
  // The specs among the arguments. The key has their addresses, so a cache must keep them alive.
  c10::SmallVector<PyObject*, 2> given_specs;
  // False for an argument that has no known value, such as a generator, and for a very long call.
  bool is_cacheable = true;
  // Whether an operand is a view that had to be a copy.
  bool has_copy = false;
  // Whether one is of another subclass, whose own __torch_function__ may come first.
  bool has_other_subclass = false;
  // The floats among the arguments, which ranks may have rounded differently.
  c10::SmallVector<double, 4> numbers;
  // A hash of the arguments that are neither tensors nor floats. It is the same on ranks that make
  // the same call.
  uint64_t options_digest = 0;

  [[nodiscard]] py::tuple args() const;
  [[nodiscard]] py::dict kwargs() const;

 private:
  void add(PyObject* value);
  void add_tensor(PyObject* value);
  void add_text(PyObject* value);
  void add_word(uint64_t tag, uint64_t word, bool is_same_on_all_ranks);

  bool in_read_ = true;
};

// The tensors within `value`.
void collect_tensors(PyObject* value, Objects& tensors);

// `value` with its tensors replaced in turn, from `next` on, which is moved past those used.
py::object substituted(PyObject* value, const py::object*& next);

}  // namespace anyshard::dispatch
