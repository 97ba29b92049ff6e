// Reductions over the ranks' pieces, on any device.
#pragma once

#include <span>

#include "kernels/copy.h"
#include "kernels/reduction.h"

namespace anyshard {

// Whether sums of this dtype are taken in float32.
inline bool is_narrow(at::ScalarType dtype) {
  return at::isReducedFloatingType(dtype) || dtype == at::kComplexHalf;
}

// Throws where `op` is not defined for `dtype`.
ReduceKernel reduce_kernel(at::ScalarType dtype, Op op);

// Reduces the sources in order. All regions are contiguous, of one size, and hold `to`'s dtype.
void reduce(const Region& to, std::span<const Region> sources, Op op);

}  // namespace anyshard
