// Differentiable collectives.
#pragma once

#include <future>

#include "comm/call.h"
#include "comm/group.h"

namespace anyshard {

using GroupPtr = std::shared_ptr<Group>;

Result collective(const GroupPtr& group, Call call);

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
