// One call's payload on the group's own backend: NCCL for CUDA tensors, as a rule.
//
// The backend is given work only from the caller's thread, so that all ranks order anyshard's calls
// and the user's own alike.
#pragma once

#include "comm/device/movement.h"
#include "comm/device/side_stream.h"
#include "comm/group.h"

namespace anyshard {

// True for Gloo, whose work the host must wait for. NCCL only adds to a stream.
bool backend_blocks_host(const Group& group, at::Device device);

class BackendRoute {
 public:
  // `input` may be undefined.
  BackendRoute(Group& group, const at::Tensor& input, const at::Tensor& result, bool async);

  // Each of these first finishes the transfer that was launched before it.
  void deliver(const Send& send, const Receive& receive);
  void all_reduce(const Region& x, const Region& result, Op op);

  // Whether `land` makes the host wait.
  [[nodiscard]] bool blocks_host() const { return blocks_host_; }
  // Waits for the backend, and puts what has arrived in its place.
  void land();

  // For an asynchronous call, after `land`: `has_ended` tells whether the GPU has finished, and
  // `join` makes the current stream wait for that.
  [[nodiscard]] bool has_ended() const { return !side_ || side_->has_ended(); }
  void join() const {
    if (side_) side_->join();
  }

 private:
  [[nodiscard]] std::optional<c10::Stream> stream() const;
  void wait(c10d::Work& work) const;

  Group& group_;
  c10::intrusive_ptr<c10d::Backend> backend_;  // null in a group of one
  bool blocks_host_;
  std::optional<SideStream> side_;
  std::optional<Flight> flight_;
};

}  // namespace anyshard
