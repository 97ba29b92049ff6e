// A backward pass on a device, which autograd runs on a thread of its own.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

// While what it gives is held, Ctrl-C also reaches a backward that waits on another thread than the
// main one. The bindings set it.
inline std::shared_ptr<void> (*watch_interrupts)() = nullptr;

// If a pass is running and `x` is on a device, the pass heeds Ctrl-C from now on, and ends with the
// verdicts of all audits. Where passes nest, only the outermost waits for those.
void guard_device_pass(const at::Tensor& x);

}  // namespace anyshard
