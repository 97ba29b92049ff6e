// Differentiable collectives, each with its one adjoint.
#pragma once

#include <future>

#include "autograd/collective_operators.h"

namespace anyshard {

Result collective(const GroupPtr& group, Call call);

at::Tensor all_reduce(const Link& link, const at::Tensor& x, Op op, Grad grad);

// Exchanges only the call's header, and gives each rank's tally. Traces do not list it.
Sizes compare(const GroupPtr& group, Call call);
// The same, for the claims of `origin` along `dims`, and not for its digest.
void compare_origin(const GroupPtr& group, const Origin& origin, MeshDims dims,
                    const std::string& caller);

// Gives the result of a collective's operator the history that `collective` gives its own.
void record_collective(const Link& link, const SymCall& call, const at::Tensor& result);

[[noreturn]] void throw_unsaid_gradient(Collective forward);

// An asynchronous collective.
class Pending {
 public:
  // With `uses_accelerator`, a rank with nothing expects that the others' pieces may be on one.
  Pending(GroupPtr group, Call call, bool uses_accelerator);

  [[nodiscard]] bool is_completed() const;
  // Gives the result or throws the call's error, each time it is called. The current stream waits
  // for the call's work on a device, and the host does not.
  const Result& wait();

 private:
  GroupPtr group_;
  std::shared_ptr<const Call> call_;
  CallId id_;
  uint64_t sequence_;
  std::shared_future<Result> future_;
  std::mutex mutex_;
  std::optional<Result> result_;
};

}  // namespace anyshard
