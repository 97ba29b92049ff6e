// One send or receive between two ranks.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace anyshard::pairs {

constexpr int64_t kAnyRank = -1;

// A receive gets the earliest message from its rank that has its tag.
class Transfer {
 public:
  Transfer(int64_t peer, int64_t tag) : peer(peer), tag(tag) {}
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  virtual ~Transfer() = default;

  // For a receive, once `peer` and `header` are the message's: where its payload goes. If this
  // throws, the payload is dropped and the receive ends with that error. It runs under a lock.
  virtual std::byte* place(int64_t /*bytes*/) { return nullptr; }
  // Called once, under no lock, on whichever thread ended the transfer. It must not throw.
  virtual void on_end() {}

  [[nodiscard]] bool has_ended() const { return ended_; }

  int64_t peer;
  int64_t tag;
  std::vector<std::byte> header;
  std::span<const std::byte> payload;  // of a send
  // Such a send lasts until a receive has taken it, and is a MismatchError if `place` threw there.
  // Any other lasts until its bytes are on their way.
  bool awaits_reply = false;
  std::exception_ptr error;  // once it has ended

 private:
  friend class Channel;
  friend class Pairs;

  int parts_left_ = 1;  // the payload, and the reply if there is one
  std::atomic<bool> ended_ = false;
};

using TransferPtr = std::shared_ptr<Transfer>;

}  // namespace anyshard::pairs
