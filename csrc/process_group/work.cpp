#include "process_group/work.h"

namespace anyshard::backend {

std::exception_ptr for_torch(const std::exception_ptr& error) {
  if (!error) return nullptr;
  try {
    try {
      std::rethrow_exception(error);
    } catch (...) {
      rethrow_for_torch();
      throw;
    }
  } catch (...) {
    return std::current_exception();
  }
}

Work::Work(const GroupPtr& group, Kind kind, const Tensors& inputs, Tensors outputs)
    : c10d::Work(static_cast<int>(group->rank()), kind.type,
                 at::hasCallbacks() ? kind.title : nullptr,
                 at::hasCallbacks() ? std::optional(inputs) : std::nullopt),
      group_(group),
      outputs_(std::move(outputs)) {}

bool Work::wait(std::chrono::milliseconds timeout) {
  const bool is_limited = timeout > kNoTimeout;
  const auto start = is_limited ? shm::Clock::now() : shm::Clock::time_point();
  std::unique_lock lock(mutex_);
  while (!completed_) {
    lock.unlock();
    if (const GroupPtr group = group_.lock(); group && !is_limited) group->help(this);
    lock.lock();
    const auto slice =
        is_limited ? std::min(timeout, Patience::kCheckEvery) : Patience::kCheckEvery;
    if (cv_.wait_for(lock, slice, [&] { return completed_; })) break;
    TORCH_CHECK(!is_limited || shm::Clock::now() - start < timeout, "Operation timed out!");
    lock.unlock();
    check_interrupt();
    lock.lock();
  }
  if (exception_) std::rethrow_exception(exception_);
  return true;
}

// The future is completed before this work is, and its callbacks may still be running.
bool Work::isCompleted() {
  const std::scoped_lock lock(mutex_);
  return completed_ || (future_ && future_->completed());
}

Tensors Work::result() {
  TORCH_CHECK(isCompleted(), "Work needs to be completed before calling result(). Call wait().");
  return outputs_;
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  const std::scoped_lock lock(mutex_);
  if (!future_) {
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    if (has_ended_) complete(*future_);
  }
  return future_;
}

void Work::complete(c10::ivalue::Future& future) const {
  if (error_) {
    future.setError(error_);
  } else {
    future.markCompleted(c10::IValue(outputs_));
  }
}

void Work::end(const std::exception_ptr& error) {
  error_ = for_torch(error);
  std::unique_lock lock(mutex_);
  has_ended_ = true;
  const auto future = future_;
  lock.unlock();
  try {
    if (future) complete(*future);
  } catch (const std::exception& thrown) {
    TORCH_WARN("anyshard: a future's callback raised: ", thrown.what());
  }
  finish(error_);
}

}  // namespace anyshard::backend
