// The transport that works everywhere. It has a Gloo communicator of its own, because a background
// thread on the user's would interleave with the user's calls.
#pragma once

#include "comm/c10d/movement.h"

namespace anyshard {

class GlooTransport final : public Transport {
 public:
  GlooTransport(c10::intrusive_ptr<c10d::Backend> backend, Patience patience);
  ~GlooTransport() override;

  [[nodiscard]] const char* name() const override { return "c10d"; }
  void greet(std::span<const std::byte> header, const Send& send) override;
  [[nodiscard]] std::span<const std::byte> header_of(int64_t rank) const override;
  void deliver(const Send& send, const Receive& receive) override;
  void abandon() override;

 private:
  // What starts each slot of the first exchange. The header follows, then a payload that fits.
  struct Prefix {
    int64_t header_bytes;
    int64_t payload_bytes;  // or kSentLater
  };
  static constexpr int64_t kSentLater = -1;

  void wait(c10d::Work& work) const;
  [[nodiscard]] bool a_rank_has_died() const;
  [[nodiscard]] Prefix prefix_of(int64_t rank) const;

  c10::intrusive_ptr<c10d::Backend> backend_;
  Patience patience_;
  int64_t slot_bytes_;
  at::Tensor outbox_;
  at::Tensor inbox_;
  // A byte from each rank that has left in good order, maybe while this one ends their last call.
  at::Tensor goodbyes_;
  std::vector<c10::intrusive_ptr<c10d::Work>> listening_;
  bool all_fit_ = false;
  bool abandoned_ = false;
};

// Whether the connection to `rank` is known to be closed. Never waits.
bool has_lost(c10d::Backend& gloo, int64_t rank);

}  // namespace anyshard
