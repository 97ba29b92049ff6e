// Which form of a kernel runs.
#pragma once

#include <ATen/core/TensorBase.h>

#include "kernels/cpu/vector_kernels.h"
#include "kernels/device_kernels.h"

namespace anyshard {

// The elements below which a loop is not worth a second thread.
constexpr int64_t kParallelGrain = 32768;

// The kernels for the widest vector instructions that both this CPU and ATEN_CPU_CAPABILITY allow.
const cpu::VectorKernels& vector_kernels();

bool is_amd();

// Every kernel also has a form in ATen operations, for devices without a native one. Tests run
// those forms on the CPU by forcing them.
bool has_cpu_kernels(at::Device device);
inline bool has_cpu_kernels(const at::TensorBase& x) { return has_cpu_kernels(x.device()); }
void force_aten_kernels(bool force);

// Null for the CPU, and for a device that this build has no kernels for. A test can install a table
// for CPU tensors too.
const DeviceKernels* device_kernels(const at::TensorBase& tensor);
void lend_device_kernels(const DeviceKernels* kernels);
bool built_with_cuda();

}  // namespace anyshard
