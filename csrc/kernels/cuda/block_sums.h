// Sums over a block's threads, in a fixed order.
#pragma once

#include "kernels/cuda/launch.h"

namespace anyshard::cuda {

// Gives each thread the merger of all threads' `own`. Its parts travel one by one, as `T`. A second
// call needs other shared memory.
template <class T, size_t kCount, class Merge>
ANYSHARD_DEVICE std::array<T, kCount> merged_over_block(
    std::array<T, kCount> own, const ThreadBlock& block,
    std::array<std::array<T, kCount>, kWarps>& of_warps, Merge merge) {
  for (int bit = 1; bit < kLanes; bit *= 2) {
    std::array<T, kCount> other{};
    for (size_t k = 0; k < kCount; ++k) other[k] = block.shuffle(own[k], bit);
    own = merge(own, other);
  }
  if (block.thread() % kLanes == 0) of_warps[block.thread() / kLanes] = own;
  block.barrier();
  own = of_warps[0];
  for (int warp = 1; warp < kWarps; ++warp) own = merge(own, of_warps[warp]);
  return own;
}

struct Added {
  template <class T, size_t kCount>
  ANYSHARD_DEVICE auto operator()(std::array<T, kCount> a, const std::array<T, kCount>& b) const {
    for (size_t k = 0; k < kCount; ++k) a[k] += b[k];
    return a;
  }
};

}  // namespace anyshard::cuda
