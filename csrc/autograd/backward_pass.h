// Autograd sees only pieces, so origins cannot follow single gradients. One backward pass has one
// for each mesh instead, with all that has entered it: the origins of the tensors that it starts
// from, and the gradients that come back from plain code. The pass's collectives compare that.
#pragma once

#include <mutex>

#include "autograd/link.h"

namespace anyshard {

class BackwardPass {
 public:
  // Null outside a backward, and in one that no origin has entered.
  static std::shared_ptr<BackwardPass> current();

  // Adds to the running pass, if there is one.
  static void enter(const Origin& origin);

  // Gets the leaves whose `grad` a pass has added to, if it ends with claims that are still open.
  // The bindings set it.
  static inline void (*at_open_end)(const BackwardPass& pass, const Tensors& leaves) = nullptr;

  [[nodiscard]] std::vector<Origin> origins() const;
  [[nodiscard]] Lineage lineage_on(const MeshGroups& mesh) const;

 private:
  void end() const;

  mutable std::mutex mutex_;
  std::vector<Origin> origins_;
};

// When backward reaches `x`, `origin` enters the pass, with a claim of the gradient along `dims`.
// If there is a `group`, the ranks then compare that at once.
void watch_gradient(const at::Tensor& x, const Origin& origin, MeshDims dims,
                    const std::string* operation, const GroupPtr& group = nullptr);

}  // namespace anyshard
