// Payloads between two ranks that go through the group's own backend, as CUDA tensors do.
//
// NCCL has no tags: the receiver must launch its receives in the order of the sends, whatever order
// it waits in. So the sender numbers its payloads and announces each on the channel, and a receiver
// that wants one first launches all that were announced before it. Shifts are launched as batches,
// which NCCL may put on another communicator, and so are numbered apart.
#pragma once

#include <future>
#include <map>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "comm/header.h"

namespace anyshard {

class Group;

class BackendMail {
 public:
  // Sends and receives that the backend has been given.
  class Launch {
   public:
    Launch(std::vector<c10::intrusive_ptr<c10d::Work>> works, std::vector<at::Tensor> tensors,
           bool blocks_host);
    [[nodiscard]] bool has_ended() const;
    // On NCCL, only the current stream waits.
    void wait(Group& group) const;

   private:
    std::vector<c10::intrusive_ptr<c10d::Work>> works_;
    std::vector<at::Tensor> tensors_;
    std::shared_future<void> on_host_;
  };

  struct Payload {
    int64_t peer = 0;
    uint64_t number = 0;
    at::Tensor tensor;
    std::shared_ptr<Launch> launch;
  };

  // Gives `header` its number, as its `tally`.
  void announce(Group& group, Header& header, int64_t peer, bool batched);

  // Either may be null. Both get their `launch`, and `received` its tensor: on `device`, if that is
  // of the kind that it was sent from.
  void launch(Group& group, Payload* sent, Payload* received, std::optional<at::Device> device,
              bool batched);

  void clear();

 private:
  struct Lane {
    uint64_t announced = 0;
    uint64_t launched = 0;
    std::map<uint64_t, Payload> unclaimed;
  };

  std::mutex mutex_;
  std::map<std::pair<int64_t, bool>, Lane> lanes_;
};

// The tags of a channel. Those of torch.distributed have 32 bits.
namespace tags {
constexpr int64_t kSend = int64_t{1} << 40;
constexpr int64_t kShift = kSend + 1;
constexpr int64_t kAnnouncement = kSend + 2;       // and the next, for a batch
constexpr int64_t kGradientOf = int64_t{1} << 41;  // plus the message's number
}  // namespace tags

}  // namespace anyshard
