// A backward pass on a device.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

// While what it gives is held, Ctrl-C also reaches a backward that waits on another thread than the
// main one. The bindings set it.
inline std::shared_ptr<void> (*watch_interrupts)() = nullptr;

// For the result of a call between ranks. If it is on a device, this thread runs its backward
// passes itself from now on, as it does on the CPU.
//
// Autograd would give the device's nodes to a thread of its own. That races with the CPU's nodes,
// and numbers the nodes of a second derivative by its own count, which differs between ranks.
// Either way the ranks would reach their collectives in different orders.
void keep_backward_on_this_thread(const at::Tensor& result);

// If a pass is running and `x` is on a device, the pass heeds Ctrl-C from now on, and ends with the
// verdicts of all audits. Where passes nest, only the outermost waits for those.
void guard_device_pass(const at::Tensor& x);

}  // namespace anyshard
