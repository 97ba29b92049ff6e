// What torch.distributed holds of a call that it has made.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "autograd/link.h"

namespace anyshard::backend {

// How torch and its profiler know a call.
struct Kind {
  c10d::OpType type;
  const char* title;
};

class Work : public c10d::Work {
 public:
  Work(const GroupPtr& group, Kind kind, const Tensors& inputs, Tensors outputs);

  // Without a timeout, a collective that is next in turn runs on the thread that waits for it.
  bool wait(std::chrono::milliseconds timeout) override;
  bool isCompleted() override;
  Tensors result() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

  // The future's callbacks run in here.
  void end(const std::exception_ptr& error);

 protected:
  // A weak reference, since the group's own threads hold works, and dropping one there must not
  // destroy the group.
  std::weak_ptr<Group> group_;

 private:
  void complete(c10::ivalue::Future& future) const;

  Tensors outputs_;
  bool has_ended_ = false;
  std::exception_ptr error_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;  // made only if it is asked for
};

// `error`, in a form that keeps its Python class on the way through torch.
std::exception_ptr for_torch(const std::exception_ptr& error);

}  // namespace anyshard::backend
