// What a backward pass needs when its tensors are on a GPU.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

// Returns a guard. While that lives, Ctrl-C also interrupts a backward that is waiting on a thread
// other than the main one. The bindings set it.
inline std::shared_ptr<void> (*watch_interrupts)() = nullptr;

// For the result of a call between ranks. If it is on a device, this thread runs its backward
// passes itself from now on, as it does on the CPU.
//
// Autograd would give the device's nodes to a thread of its own. That races with the CPU's nodes,
// and numbers the nodes of a second derivative by its own count, which differs between ranks.
// Either way the ranks would reach their collectives in different orders.
void keep_backward_on_this_thread(const at::Tensor& result);

// If a backward pass is running and `x` is on a GPU, makes the pass respond to Ctrl-C, and wait at
// its end for the background comparisons of comm/device/audits.h. Of nested passes only the
// outermost waits.
void guard_device_pass(const at::Tensor& x);

}  // namespace anyshard
