// Differentiable collectives, each with its one adjoint.
#pragma once

#include <future>

#include "autograd/collective_operators.h"

namespace anyshard {

Result collective(const GroupPtr& group, Call call);

// Gives the result of a collective's operator the history that `collective` gives its own.
void record_collective(const Link& link, const SymCall& call, const at::Tensor& result);

[[noreturn]] void throw_unsaid_gradient(Collective forward);

// A collective that runs on the group's worker.
class Pending {
 public:
  Pending(GroupPtr group, Call call);

  [[nodiscard]] bool is_completed() const;
  // Gives the result or throws the call's error, each time it is called.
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
