// Reductions over the ranks' pieces, on any device.
#pragma once

#include <span>

#include "kernels/copy.h"
#include "kernels/reduction.h"

namespace anyshard {

// Throws where `op` is not defined for `dtype`.
ReduceKernel reduce_kernel(at::ScalarType dtype, Op op);

// Reduces the sources in order. All regions are contiguous, of one size, and hold `to`'s dtype.
void reduce(const Region& to, std::span<const Region> sources, Op op);

}  // namespace anyshard
