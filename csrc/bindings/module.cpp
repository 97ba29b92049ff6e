#include "bindings/bindings.h"

PYBIND11_MODULE(_C, module) {
  using namespace anyshard::bindings;
  bind_errors(module);
  bind_group(module);
  bind_collectives(module);
  bind_kernels(module);
  bind_layout(module);
  bind_origins(module);
  bind_intercept(module);
}
