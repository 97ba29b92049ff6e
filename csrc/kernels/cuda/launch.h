// All that the kernels need of CUDA. tests/cpp/host_launch.h defines the same names with host
// threads, which is how ctest runs the kernels on a machine with no GPU.
//
// for_each_item(on, count, body) calls body(i) for each i, in any order.
//
// for_each_block(on, count, body) calls body(i, block, shared) for each i, on all kThreads threads
// of a block. They have one Body::Shared between them.
#pragma once

#include <ATen/core/TensorBase.h>

#include <algorithm>
#include <array>

#include "layout/shape.h"

namespace anyshard::cuda {

constexpr int kThreads = 256;
constexpr int kLanes = 32;
constexpr int kWarps = kThreads / kLanes;

// What a thread loads or stores in one instruction.
template <class T>
struct alignas(16) Pack {
  static constexpr int kSize = 16 / sizeof(T);
  std::array<T, kSize> items;
};

}  // namespace anyshard::cuda

#ifdef __CUDACC__
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#define ANYSHARD_DEVICE __device__ __forceinline__
#define ANYSHARD_ASSERT CUDA_KERNEL_ASSERT
#define ANYSHARD_UNROLL _Pragma("unroll")

namespace anyshard::cuda {

struct ThreadBlock {
  [[nodiscard]] ANYSHARD_DEVICE int thread() const { return static_cast<int>(threadIdx.x); }
  ANYSHARD_DEVICE void barrier() const { __syncthreads(); }
  // The value of the lane whose number differs from this one's in `bits`. The whole warp calls it.
  template <class T>
  [[nodiscard]] ANYSHARD_DEVICE T shuffle(T value, int bits) const {
    return __shfl_xor_sync(0xFFFFFFFFU, value, bits);
  }
};

template <class T>
ANYSHARD_DEVICE void add_atomically(T* to, T value) {
  atomicAdd(to, value);
}

// nvcc splits a plain store of a pack where it can share the parts with narrower stores nearby.
template <class T>
ANYSHARD_DEVICE void store_whole(T* to, const Pack<T>& pack) {
  __stwb(reinterpret_cast<uint4*>(to), *reinterpret_cast<const uint4*>(&pack));
}

// __grid_constant__ lets a body index its own arrays without a copy of them for each thread.
template <class Body>
__global__ void __launch_bounds__(kThreads)
    run_items(int64_t first, int64_t count, const __grid_constant__ Body body) {
  const int64_t i = ((first + blockIdx.x) * kThreads) + threadIdx.x;
  if (i < count) body(i);
}

template <class Body>
__global__ void __launch_bounds__(kThreads)
    run_blocks(int64_t first, int64_t /*count*/, const __grid_constant__ Body body) {
  __shared__ typename Body::Shared shared;
  body(first + blockIdx.x, ThreadBlock(), shared);
}

template <class Body>
void launch(void (*kernel)(int64_t, int64_t, Body), const at::TensorBase& on, int64_t blocks,
            int64_t count, const Body& body) {
  constexpr int64_t kMostBlocks = INT32_MAX;
  const c10::cuda::CUDAGuard guard(on.device());
  for (int64_t first = 0; first < blocks; first += kMostBlocks) {
    const auto grid = static_cast<unsigned>(std::min(blocks - first, kMostBlocks));
    kernel<<<grid, kThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(first, count, body);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }
}

template <class Body>
void for_each_item(const at::TensorBase& on, int64_t count, const Body& body) {
  launch<Body>(run_items<Body>, on, ceil_div(count, kThreads), count, body);
}

template <class Body>
void for_each_block(const at::TensorBase& on, int64_t count, const Body& body) {
  launch<Body>(run_blocks<Body>, on, count, count, body);
}

}  // namespace anyshard::cuda
#endif
