// Where an asynchronous call does its work on a device, so that the caller's stream goes on.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace anyshard {

class SideStream {
 public:
  // Starts `stream` after what is on its device's current stream.
  explicit SideStream(c10::Stream stream)
      : streams_(stream.device_type()), stream_(stream), end_(stream.device_type()) {
    c10::Event start(stream.device_type());
    start.record(streams_.getStream(stream.device()));
    start.block(stream_);
  }

  [[nodiscard]] c10::Stream stream() const { return stream_; }

  // Keeps the allocator from reusing a tensor of the caller's stream before this one is done.
  void use(const at::Tensor& tensor) const {
    if (tensor.defined() && tensor.device() == stream_.device()) {
      streams_.recordDataPtrOnStream(tensor.storage().data_ptr(), stream_);
    }
  }

  void mark_end() { end_.record(stream_); }
  [[nodiscard]] bool has_ended() const { return end_.query(); }
  // Makes the current stream wait for the end. The host does not wait.
  void join() const { end_.block(streams_.getStream(stream_.device())); }

 private:
  c10::impl::VirtualGuardImpl streams_;
  c10::Stream stream_;
  c10::Event end_;
};

}  // namespace anyshard
