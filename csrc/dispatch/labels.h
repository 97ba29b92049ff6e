// A ShardedTensor is its piece, with another class and three attributes: its spec, its origin, and
// the Copy that it lies on, if any.
#pragma once

#include "dispatch/python.h"

namespace anyshard::dispatch {

// What Python gives this folder, once. python/anyshard/_sharded/executor.py says what each does.
struct Hooks {
  py::object sharded_class;
  py::object spec_class;
  py::dict rules;
  py::object decide;
  py::object prepare_operand;
  py::object before_reading;
  py::object spec_of_whole;
  py::object call_eagerly;
};
void set_hooks(Hooks given);
const Hooks& hooks();

bool is_sharded(py::handle object);
py::object spec_of(py::handle x);
bool is_replicated(py::handle spec);
uint32_t origin_of(py::handle x);
void set_origin(py::handle x, uint32_t origin);
bool is_copy(py::handle x);

// Turns a tensor that nobody else has into a ShardedTensor, at no cost to autograd.
void label(py::handle piece, py::handle spec);
// The same, for a tensor on the memory of the ShardedTensor `base`.
void label_view(py::handle piece, py::handle spec, py::handle base);

}  // namespace anyshard::dispatch
