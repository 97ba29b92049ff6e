// A ShardedTensor is its piece, with another class and a Label in its `__dict__`. Python sees the
// label as the attributes `_spec` and `_copy`.
#pragma once

#include "comm/handshake/origin.h"
#include "dispatch/python.h"

namespace anyshard::dispatch {

// What Python gives this folder, once: see python/anyshard/_sharded/core/executor.py.
struct Hooks {
  py::object sharded_class;
  py::object spec_class;
  py::dict rules;
  py::object decide;
  py::object route_of;
  py::object redistribute;
  py::object before_reading;
  py::object spec_of_whole;
  py::object call_eagerly;
};
void set_hooks(Hooks given);

// It is never freed, since Python has ended by the time that statics are.
inline const Hooks* given_hooks = nullptr;
inline const Hooks& hooks() { return *given_hooks; }

// A cached all-reduce of a tensor, of its gradient, or of both: see operands.h.
struct Remembered {
  bool is_reduced;
  uint64_t shared_mesh_dims;
  std::array<int64_t, 6> state;
  at::Tensor result;
};

struct Label {
  PyObject base;
  py::object spec;
  // The digest belongs to this tensor alone. The rest of its origin belongs to its memory, and is
  // shared with its views.
  uint32_t digest;
  bool covers_memory;  // so that to overwrite it leaves none of that memory's values
  bool is_copy;
  std::shared_ptr<Lineage> memory;
  std::shared_ptr<Lineage> gradient;  // that of its `grad`, or null
  std::vector<Remembered> remembered;
};

inline bool is_sharded(py::handle object) {
  return py::type::handle_of(object).is(hooks().sharded_class);
}

// The label of a ShardedTensor. It is a Python object, and `label_in` returns a reference that
// keeps it alive.
py::object label_in(py::handle x);
inline Label& as_label(py::handle label) { return *reinterpret_cast<Label*>(label.ptr()); }

bool is_replicated(py::handle spec);
// What a spec has in common with those that differ from it only in their lengths.
py::object form_of(py::handle spec);

// Turns a tensor that nobody else refers to into a ShardedTensor, without adding an autograd node.
// One that is sharded already keeps its origin, and stays a copy if it is one.
void label(py::handle piece, py::handle spec);
// The same, for a tensor on the memory of the ShardedTensor `base`.
void label_view(py::handle piece, py::handle spec, py::handle base);
// Makes `x` share the origin of `base`, whose values it has and will keep having.
void share_origin(py::handle x, py::handle base);

}  // namespace anyshard::dispatch
