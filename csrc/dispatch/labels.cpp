#include "dispatch/labels.h"

namespace anyshard::dispatch {
namespace {

struct Attributes {
  static PyObject* interned(const char* name) { return PyUnicode_InternFromString(name); }
  PyObject* kind = interned("__class__");
  PyObject* spec = interned("_spec");
  PyObject* origin = interned("_origin");
  PyObject* copy = interned("_copy");
  PyObject* replicated = interned("replicated");
};

// These are never freed, since Python has ended by the time that statics are.
const Hooks* given_hooks = nullptr;
const Attributes* attributes = nullptr;

py::object get(py::handle x, PyObject* name) { return owned(PyObject_GetAttr(x.ptr(), name)); }

void set(py::handle x, PyObject* name, py::handle value) {
  if (PyObject_SetAttr(x.ptr(), name, value.ptr()) != 0) throw py::error_already_set();
}

}  // namespace

void set_hooks(Hooks given) {
  attributes = new Attributes;
  given_hooks = new Hooks(std::move(given));
}

const Hooks& hooks() { return *given_hooks; }

bool is_sharded(py::handle object) { return py::type::handle_of(object).is(hooks().sharded_class); }

py::object spec_of(py::handle x) { return get(x, attributes->spec); }

bool is_replicated(py::handle spec) { return get(spec, attributes->replicated).ptr() == Py_True; }

uint32_t origin_of(py::handle x) {
  return PyLong_AsUnsignedLongMask(get(x, attributes->origin).ptr());
}

void set_origin(py::handle x, uint32_t origin) { set(x, attributes->origin, py::int_(origin)); }

bool is_copy(py::handle x) { return !get(x, attributes->copy).is_none(); }

void label(py::handle piece, py::handle spec) {
  set(piece, attributes->kind, hooks().sharded_class);
  set(piece, attributes->spec, spec);
}

void label_view(py::handle piece, py::handle spec, py::handle base) {
  label(piece, spec);
  set(piece, attributes->origin, get(base, attributes->origin));
  if (is_copy(base)) set(piece, attributes->copy, get(base, attributes->copy));
}

}  // namespace anyshard::dispatch
