// The loss's two operations on every logit, as single instructions where the GPU has them. With the
// library's forms, half precision is bound by arithmetic and not by memory.
#pragma once

#include <cmath>

#include "kernels/cuda/launch.h"

namespace anyshard::cuda {

// In float32, off by about as much as rounding `x` itself would cause, and 0 below 1e-38.
template <class T>
ANYSHARD_DEVICE T quick_exp(T x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, float>) {
    constexpr float kLog2OfE = 1.44269504F;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * kLog2OfE));
    return x;
  }
#endif
  return std::exp(x);
}

// NaN if either is.
template <class T>
ANYSHARD_DEVICE T greater(T a, T b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, float>) {
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
    return a;
  }
#endif
  return a > b || std::isnan(a) ? a : b;
}

// Keeps 0 * -inf out of a product with exp(d), which is 0 long before this bound.
template <class T>
ANYSHARD_DEVICE T bounded_below(T d) {
  return d < -10000 ? -10000 : d;
}

}  // namespace anyshard::cuda
