// All that the kernels need of CUDA. Without nvcc the same calls run their threads one after
// another on the host, which is how ctest checks the kernels on a machine with no GPU.
#pragma once

#include <ATen/core/TensorBase.h>

#include <algorithm>
#include <vector>

#ifdef __CUDACC__
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <ATen/cuda/Atomic.cuh>
#define ANYSHARD_DEVICE __device__ __forceinline__
#define ANYSHARD_ASSERT CUDA_KERNEL_ASSERT
#define ANYSHARD_UNROLL _Pragma("unroll")
#else
#define ANYSHARD_DEVICE inline
#define ANYSHARD_ASSERT(condition) TORCH_CHECK(condition)
#define ANYSHARD_UNROLL
#endif

namespace anyshard::cuda {

constexpr int kThreads = 256;

// for_each_item(on, count, body) calls body(i) for each i, in any order.
//
// for_each_block(on, count, body) calls body(phase, block, thread, shared) for Body::kPhases
// phases, with a barrier after each. `shared` has one Body::Shared for each of the block's threads.
#ifdef __CUDACC__

template <class T>
ANYSHARD_DEVICE void add_atomically(T* to, T value) {
  gpuAtomicAddNoReturn(to, value);
}

template <class Body>
__global__ void __launch_bounds__(kThreads) run_items(int64_t count, const Body body) {
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t i = (int64_t{blockIdx.x} * kThreads) + threadIdx.x; i < count; i += step) body(i);
}

template <class Body>
__global__ void __launch_bounds__(kThreads) run_blocks(int64_t count, const Body body) {
  __shared__ typename Body::Shared shared[kThreads];
  for (int64_t block = blockIdx.x; block < count; block += gridDim.x) {
    ANYSHARD_UNROLL
    for (int phase = 0; phase < Body::kPhases; ++phase) {
      body(phase, block, static_cast<int>(threadIdx.x), shared);
      __syncthreads();
    }
  }
}

template <class Body>
void launch(void (*kernel)(int64_t, Body), const at::TensorBase& on, int64_t blocks, int64_t count,
            const Body& body) {
  if (count == 0) return;
  const c10::cuda::CUDAGuard guard(on.device());
  const auto grid = static_cast<unsigned>(std::min<int64_t>(blocks, 1 << 20));
  kernel<<<grid, kThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(count, body);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

template <class Body>
void for_each_item(const at::TensorBase& on, int64_t count, const Body& body) {
  launch<Body>(run_items<Body>, on, (count + kThreads - 1) / kThreads, count, body);
}

template <class Body>
void for_each_block(const at::TensorBase& on, int64_t count, const Body& body) {
  launch<Body>(run_blocks<Body>, on, count, count, body);
}

#else

template <class T>
void add_atomically(T* to, T value) {
  *to += value;
}

template <class Body>
void for_each_item(const at::TensorBase& /*on*/, int64_t count, const Body& body) {
  for (int64_t i = count - 1; i >= 0; --i) body(i);
}

template <class Body>
void for_each_block(const at::TensorBase& /*on*/, int64_t count, const Body& body) {
  std::vector<typename Body::Shared> shared(kThreads);
  for (int64_t block = 0; block < count; ++block) {
    for (int phase = 0; phase < Body::kPhases; ++phase) {
      // Alternate blocks go backwards, so that a missing barrier shows.
      for (int t = 0; t < kThreads; ++t)
        body(phase, block, block % 2 == 0 ? t : kThreads - 1 - t, shared.data());
    }
  }
}

#endif

}  // namespace anyshard::cuda
