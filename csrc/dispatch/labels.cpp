#include "dispatch/labels.h"

namespace anyshard::dispatch {
namespace {

struct Names {
  static PyObject* interned(const char* name) { return PyUnicode_InternFromString(name); }
  PyObject* label = interned("_label");
  // A Copy may lead back to its tensor, so it is in the `__dict__`, where the collector sees it.
  PyObject* copy = interned("_copy");
  PyObject* replicated = interned("replicated");
  PyObject* form = interned("form");
};

const Names* names = nullptr;
PyTypeObject* label_type = nullptr;

py::object dict_of(py::handle x) { return owned(PyObject_GenericGetDict(x.ptr(), nullptr)); }

void put(py::handle dict, PyObject* name, py::handle value) {
  if (PyDict_SetItem(dict.ptr(), name, value.ptr()) != 0) throw py::error_already_set();
}

PyTypeObject* new_label_type() {
  auto* type = new PyTypeObject{PyVarObject_HEAD_INIT(nullptr, 0)};
  type->tp_name = "anyshard._C.Label";
  type->tp_basicsize = sizeof(Label);
  type->tp_dealloc = [](PyObject* self) {
    std::destroy_at(&as_label(self).spec);
    std::destroy_at(&as_label(self).memory);
    std::destroy_at(&as_label(self).gradient);
    std::destroy_at(&as_label(self).remembered);
    PyObject_Free(self);
  };
  if (PyType_Ready(type) != 0) throw py::error_already_set();
  return type;
}

// Changes the tensor's class to ShardedTensor. Its `__dict__` must exist already.
void make_sharded(py::handle piece) {
  // From Python 3.13 on, an object may keep attributes in a form that depends on its class.
  if (PY_VERSION_HEX >= 0x030D0000 || py::type::handle_of(piece).ptr() != THPVariableClass) {
    py::setattr(piece, "__class__", hooks().sharded_class);
    return;
  }
  Py_SET_TYPE(piece.ptr(), reinterpret_cast<PyTypeObject*>(hooks().sharded_class.inc_ref().ptr()));
  Py_DECREF(THPVariableClass);
}

py::object get_spec(py::handle x) { return as_label(label_in(x)).spec; }
void set_spec(py::handle x, py::handle spec) { label(x, spec); }

py::object get_copy(py::handle x) {
  return as_label(label_in(x)).is_copy ? py::object(dict_of(x)[names->copy]) : py::none();
}
void set_copy(py::handle x, py::handle copy) {
  put(dict_of(x), names->copy, copy);
  as_label(label_in(x)).is_copy = !copy.is_none();
}

template <py::object (*kGet)(py::handle), void (*kSet)(py::handle, py::handle)>
void add_attribute(const char* name) {
  static PyGetSetDef attribute{
      name, [](PyObject* x, void*) { return to_python([x] { return kGet(x); }); },
      [](PyObject* x, PyObject* value, void*) {
        const auto done = py::reinterpret_steal<py::object>(to_python([=] {
          TORCH_CHECK_TYPE(value != nullptr, "a ShardedTensor's label cannot be deleted");
          kSet(x, value);
          return py::none();
        }));
        return done ? 0 : -1;
      }};
  const py::object& kind = hooks().sharded_class;
  kind.attr(name) =
      owned(PyDescr_NewGetSet(reinterpret_cast<PyTypeObject*>(kind.ptr()), &attribute));
}

}  // namespace

void set_hooks(Hooks given) {
  names = new Names;
  label_type = new_label_type();
  given_hooks = new Hooks(std::move(given));
  add_attribute<get_spec, set_spec>("_spec");
  add_attribute<get_copy, set_copy>("_copy");
}

py::object label_in(py::handle x) {
  PyObject* found = PyDict_GetItemWithError(dict_of(x).ptr(), names->label);
  TORCH_CHECK(found != nullptr && Py_IS_TYPE(found, label_type),
              "this ShardedTensor has no layout. Make one with distribute or from_local.");
  return py::reinterpret_borrow<py::object>(found);
}

bool is_replicated(py::handle spec) {
  return py::getattr(spec, names->replicated).ptr() == Py_True;
}

py::object form_of(py::handle spec) { return py::getattr(spec, names->form); }

namespace {

// Gives `piece` a label with this spec. It has no origin yet, unless it was sharded before.
Label& new_label(py::handle piece, py::handle spec) {
  const py::object before = is_sharded(piece) ? label_in(piece) : py::object();
  const py::object object = owned(reinterpret_cast<PyObject*>(PyObject_New(Label, label_type)));
  Label& made = as_label(object);
  std::construct_at(&made.spec, py::reinterpret_borrow<py::object>(spec));
  std::construct_at(&made.memory, before ? as_label(before).memory : nullptr);
  std::construct_at(&made.gradient, before ? as_label(before).gradient : nullptr);
  std::construct_at(&made.remembered);
  made.digest = before ? as_label(before).digest : 0;
  made.covers_memory = !before || as_label(before).covers_memory;
  made.is_copy = before && as_label(before).is_copy;
  put(dict_of(piece), names->label, object);
  if (!before) make_sharded(piece);
  return made;
}

void take_origin(Label& view, const Label& base) {
  view.digest = base.digest;
  view.memory = base.memory;
  view.covers_memory = base.covers_memory && view.spec.is(base.spec);
}

}  // namespace

void label(py::handle piece, py::handle spec) {
  Label& made = new_label(piece, spec);
  if (!made.memory) made.memory = std::make_shared<Lineage>();
}

void label_view(py::handle piece, py::handle spec, py::handle base) {
  const py::object of_base = label_in(base);
  Label& made = new_label(piece, spec);
  take_origin(made, as_label(of_base));
  if (as_label(of_base).is_copy) set_copy(piece, get_copy(base));
}

void share_origin(py::handle x, py::handle base) {
  take_origin(as_label(label_in(x)), as_label(label_in(base)));
}

}  // namespace anyshard::dispatch
