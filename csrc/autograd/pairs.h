// Differentiable shift, send and recv. The adjoint of a swap is the swap in the other direction.
#pragma once

#include "autograd/link.h"
#include "comm/p2p/swap.h"

namespace anyshard {

// Returns the tensor that was received, or an empty one if there is none. Its backward also fetches
// the gradient of what was sent.
at::Tensor swap(const GroupPtr& group, SwapCall call);

class PendingSwap {
 public:
  PendingSwap(GroupPtr group, SwapCall call);

  [[nodiscard]] bool is_completed();
  // Gives the result or throws the call's error, each time it is called.
  const at::Tensor& wait();

 private:
  GroupPtr group_;
  uint64_t sequence_;
  Swap swap_;
  std::mutex mutex_;
  at::Tensor result_;
};

}  // namespace anyshard
