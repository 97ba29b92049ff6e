#include "kernels/dispatch.h"

#include <ATen/Version.h>

#include <atomic>

namespace anyshard {
namespace {

std::atomic<bool> aten_forced{false};
std::atomic<const DeviceKernels*> lent{nullptr};

#ifdef ANYSHARD_CUDA
constexpr DeviceKernels kBuiltKernels;
constexpr const DeviceKernels* kCudaKernels = &kBuiltKernels;
#else
constexpr const DeviceKernels* kCudaKernels = nullptr;
#endif

cpu::VectorKernels choose_vector_kernels() {
#ifdef __x86_64__
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") return cpu::AVX512::vector_kernels();
  if (capability == "AVX2") return cpu::AVX2::vector_kernels();
#endif
  return cpu::DEFAULT::vector_kernels();
}

}  // namespace

const cpu::VectorKernels& vector_kernels() {
  static const cpu::VectorKernels kernels = choose_vector_kernels();
  return kernels;
}

bool is_amd() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

bool has_cpu_kernels(at::Device device) {
  return device.is_cpu() && !aten_forced.load(std::memory_order_relaxed);
}

void force_aten_kernels(bool force) { aten_forced.store(force); }

const DeviceKernels* device_kernels(const at::TensorBase& tensor) {
  if (aten_forced.load(std::memory_order_relaxed)) return tensor.is_cpu() ? lent.load() : nullptr;
  return tensor.is_cuda() ? kCudaKernels : nullptr;
}

void lend_device_kernels(const DeviceKernels* kernels) { lent.store(kernels); }

bool built_with_cuda() {
#ifdef ANYSHARD_CUDA
  return true;
#else
  return false;
#endif
}

}  // namespace anyshard
