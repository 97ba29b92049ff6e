// Differentiable collectives, each with its one adjoint.
#pragma once

#include <future>

#include "autograd/collective_operators.h"

namespace anyshard {

// Under a tracer it calls the operator, and the result has only its tensor.
Result collective(const GroupPtr& group, Call call);

at::Tensor all_reduce(const Link& link, const at::Tensor& x, Op op, Grad grad);

// Exchanges only the call's header, and returns the `tally` field of each rank's. anyshard.trace()
// does not list it.
Sizes compare(const GroupPtr& group, Call call);
// Checks the claims of `origin` between the ranks along the mesh dimensions `dims`, but not its
// digest.
void compare_origin(const GroupPtr& group, const Origin& origin, MeshDims dims,
                    const std::string& caller);

// Attaches to an operator's result the same autograd node that an eager `collective` would.
void record_collective(const Link& link, const SymCall& call, const at::Tensor& result);

[[noreturn]] void throw_unsaid_gradient(Collective forward);

// An asynchronous collective.
class Pending {
 public:
  // `uses_accelerator` tells a rank that passes no tensor that the others' may be on a GPU.
  Pending(GroupPtr group, Call call, bool uses_accelerator);

  [[nodiscard]] bool is_completed() const;
  // Gives the result or throws the call's error, each time it is called. The current stream waits
  // for the call's work on a device, and the host does not.
  const Result& wait();

 private:
  GroupPtr group_;
  std::shared_ptr<const Call> call_;
  CallId id_ = 0;
  uint64_t sequence_;
  std::shared_future<Result> future_;
  std::mutex mutex_;
  std::optional<Result> result_;
};

}  // namespace anyshard
