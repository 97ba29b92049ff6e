// What python/anyshard/_torch/patches changes torch and CPython with.
#include "bindings/bindings.h"
#include "dispatch/executor.h"
#include "patches/frameless.h"
#include "patches/intercept.h"
#include "patches/shortcuts.h"

namespace anyshard::bindings {

void bind_patches(py::module_& module) {
  using namespace dispatch;
  module.def("intercept", intercept);
  module.def("intercept_numbers", intercept_numbers);
  module.def("watch_results", watch_results);
  module.def("replace_member", replace_member);
  module.def("add_shortcut", add_shortcut);
  module.def("add_function_shortcut", add_function_shortcut);
  module.def("follow_traces", follow_traces);
  module.attr("Frameless") = frameless_class();
  module.def("connect_frameless", connect_frameless);
}

}  // namespace anyshard::bindings
