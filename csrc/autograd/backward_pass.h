// Autograd sees only pieces, so origins cannot follow single gradients. One backward pass has one
// for each mesh instead, with all that has entered it: the origins of the tensors that it starts
// from, and the gradients that come back from plain code. The pass's collectives compare that.
#pragma once

#include <mutex>

#include "autograd/link.h"

namespace anyshard {

class BackwardPass {
 public:
  // Null outside a backward pass, and in a pass that has met no ShardedTensor yet.
  static std::shared_ptr<BackwardPass> current();

  // Adds `origin` to what the running backward pass must compare, if one is running.
  static void enter(const Origin& origin);

  // Called if a pass ends with claims that no collective has checked, with the leaves whose `grad`
  // it changed. Those inherit the claims. The bindings set it.
  static inline void (*at_open_end)(const BackwardPass& pass, const Tensors& leaves) = nullptr;

  [[nodiscard]] std::vector<Origin> origins() const;
  [[nodiscard]] Lineage lineage_on(const MeshGroups& mesh) const;

 private:
  void end() const;

  mutable std::mutex mutex_;
  std::vector<Origin> origins_;
};

// When backward reaches `x`, adds `origin` to the pass, with the claim that the gradient of `x` is
// equal along the mesh dimensions `dims`. Given a `group`, the ranks check that claim at once.
void watch_gradient(const at::Tensor& x, const Origin& origin, MeshDims dims,
                    const std::string* operation, const GroupPtr& group = nullptr);

}  // namespace anyshard
