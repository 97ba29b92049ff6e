// shift, send and recv below autograd: a tensor of any shape to one rank, one from another, or
// both.
#pragma once

#include "comm/call.h"
#include "comm/group.h"

namespace anyshard {

constexpr int64_t kNobody = -1;

struct SwapCall : Call {
  int64_t to = kNobody;
  int64_t from = kNobody;
  std::optional<at::Device> result_device;
  // In a backward: the numbers of the messages whose gradients are sent, and received.
  CallId answers = 0;
  CallId awaits = 0;
  // The sent tensor has a derivative, but nothing on this rank could receive its gradient.
  bool is_final = false;
};

// A send, a receive or both. It starts in the constructor, and goes on in the background.
class Swap {
 public:
  Swap(Group& group, SwapCall call);

  [[nodiscard]] const SwapCall& call() const { return call_; }
  // The number of the message that this rank sends, by which its gradient is later matched.
  [[nodiscard]] CallId number() const { return number_; }
  [[nodiscard]] bool sends_with_gradient() const;

  [[nodiscard]] bool has_ended_on_host();
  [[nodiscard]] bool has_ended();
  // Returns the received tensor, or an undefined one if this is only a send. An error in either
  // rank's arguments is thrown only after the message has arrived, so that the two stay in step.
  const at::Tensor& await_arrival();
  [[nodiscard]] const Header& arrived_header() const;
  void await_departure();

 private:
  class Incoming;

  void post();
  [[nodiscard]] int64_t tag(CallId gradient_of) const;
  void take_mail();

  Group& group_;
  SwapCall call_;
  CallId number_ = 0;
  std::shared_ptr<pairs::Transfer> outgoing_;
  std::shared_ptr<Incoming> incoming_;
  // The payloads that go through a device's backend.
  std::optional<BackendMail::Payload> sent_;
  std::optional<BackendMail::Payload> received_;
  bool has_taken_mail_ = false;
  at::Tensor arrived_;
};

}  // namespace anyshard
