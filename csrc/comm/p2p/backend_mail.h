// Payloads between two ranks that go through a device's backend, such as NCCL.
//
// Each direction has a **lane**: a backend of two ranks, of the kind that the group has. NCCL runs
// a pair's messages in one order, in which two ranks that both send first would wait for ever.
//
// NCCL's first send holds the host until its receive is launched. So a thread at each end connects
// the lane, and until they have, payloads go through the host.
//
// NCCL has no tags: the receiver must launch its receives in the order of the sends, whatever order
// it waits in. So the sender numbers its payloads and announces each on the channel, and a receiver
// that wants one first launches all that were announced before it.
#pragma once

#include <deque>
#include <future>
#include <map>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/handshake/header.h"

namespace anyshard {

class Group;

class BackendMail {
 public:
  using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

  // Connects this end of the lane called `name`, once the other end is ready. Returns null if the
  // other rank has left first. A sender calls `gives_up` while it waits.
  using Open = std::function<BackendPtr(const BackendPtr& like, uint64_t name, bool sends,
                                        const std::function<bool()>& gives_up)>;

  struct Payload {
    at::Tensor tensor;
    c10::intrusive_ptr<c10d::Work> work;  // to wait for it holds only the current stream
  };

  // Whether the group has a backend that can send from such a device.
  static bool serves(const Group& group, at::DeviceType device);

  // Sends a copy of `x`, so that the caller need not wait for the receiver, and stores the
  // payload's number in `header.tally`. If the lane is not connected yet, it sends nothing and
  // stores the lane's name in `header.checksum`.
  std::optional<Payload> send(Group& group, const at::Tensor& x, int64_t peer, Header& header);

  // Receives the payload of the message with this header, onto `device` or else onto the device
  // that the lane first used.
  std::optional<Payload> receive(Group& group, int64_t peer, const Header& header,
                                 at::Device device);

  // Waits for the sends that are under way, as long as their receivers are there.
  void close(const Group& group, bool has_failed, std::chrono::steady_clock::time_point deadline);

 private:
  struct Connection {
    BackendPtr backend;
    at::Tensor first_payload;
  };

  struct Lane {
    uint64_t name = 0;
    at::Device device = at::kCPU;
    std::shared_future<Connection> connection;
    uint64_t launched = 0;
    std::deque<Payload> under_way;          // at the sender
    std::map<uint64_t, Payload> unclaimed;  // at the receiver
  };

  void connect(Group& group, Lane& lane, bool sends);

  std::mutex mutex_;
  std::map<std::pair<int64_t, int64_t>, Lane> lanes_;  // by source and target
  std::shared_ptr<std::atomic<bool>> is_closing_ = std::make_shared<std::atomic<bool>>(false);
};

// The tags of a channel. Those of torch.distributed have 32 bits.
namespace tags {
constexpr int64_t kSend = int64_t{1} << 40;
constexpr int64_t kShift = kSend + 1;
constexpr int64_t kAnnouncement = kSend + 2;
constexpr int64_t kGradientOf = int64_t{1} << 41;  // plus the message's number
}  // namespace tags

}  // namespace anyshard
